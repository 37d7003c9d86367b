"""Several workers against one. With a GPU they share it, over gloo."""

import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from llguidance import LLMatcher
from scripted import EOS, write_tokenizer
from tiny_adapters import write_adapter
from tiny_models import greedy, reference_logprobs, run
from transformers import AutoModelForCausalLM

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.messages import Grammar, LogitsProcessors, Request, Sampling
from paceline.worker.distributed.executor import WorkerLostError

QUANTIZED = Path(__file__).parents[1] / "quantized"
TENSOR, PIPELINE = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2)
EXPERT = TENSOR | dict(enable_expert_parallel=True)
LAYOUTS = dict(tensor=TENSOR, pipeline=PIPELINE, expert=EXPERT, both=TENSOR | PIPELINE)
slow = pytest.mark.slow


def start(model, **settings):
    defaults = dict(dtype="float32", block_size=16, max_num_seqs=8, max_num_batched_tokens=48)
    defaults |= dict(num_gpu_blocks_override=64, distributed_backend="gloo", enforce_eager=True)
    return start_engine(EngineConfig(model=str(model), **defaults | settings))


def prompts(*lengths, vocab=512):
    return [random.Random(length).choices(range(vocab), k=length) for length in lengths]


def scores(reply):
    entries = [*(reply["started"].prompt_logprobs or []), *reply["logprobs"]]
    return [value for entry in entries for value in (entry.logprob, *entry.top_logprobs)]


def assert_same_as_one_worker(model, layout, requests, tolerance=2e-4, **settings):
    loop = start(model, **layout, **settings)
    for actual, expected in zip(run(loop, requests), run(start(model, **settings), requests), strict=True):
        assert actual["tokens"] == expected["tokens"]
        assert scores(actual) == pytest.approx(scores(expected), abs=tolerance)
    return loop


def letters_grammar(folder):
    write_tokenizer(folder)
    return Grammar(
        LLMatcher.grammar_from_lark("start: /([a-f]{3},){9}/"), str(folder / "tokenizer.json"), 512, (EOS,)
    )


def workers():
    return [psutil.Process(child.pid) for child in multiprocessing.active_children()]


@slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_request_under_preemption(tiny_model, tmp_path, layout):
    folder = shutil.copytree(tiny_model("qwen3-moe"), tmp_path / "model")
    grammar = letters_grammar(folder)
    sent = prompts(1, 7, 33, 64, 90, 41)
    requests = [
        *greedy(sent[:3], 16, logprobs=2, prompt_logprobs=1),
        Request(3, sent[3], 20, Sampling(temperature=0.9, top_p=0.9, seed=3)),
        Request(
            4, sent[4], 20, logits_processors=LogitsProcessors(repetition_penalty=1.5, logit_bias={300: 1.0})
        ),
        Request(5, sent[5], 20, logits_processors=LogitsProcessors(grammar=grammar)),
    ]
    loop = assert_same_as_one_worker(folder, LAYOUTS[layout], requests, num_gpu_blocks_override=9)
    assert loop.stats().preemptions > 0


@slow
@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        ("llama", "tensor", dict(vocab_size=513, num_key_value_heads=1)),
        ("phi4-mini", "tensor", {}),
        ("granite-moe", "tensor", {}),
        ("gpt-oss", "tensor", {}),
        ("gpt-oss", "expert", {}),
        ("deepseek-v3", "tensor", {}),
        ("deepseek-v2-lite", "expert", {}),
    ],
)
def test_families(tiny_model, family, layout, changes):
    requests = greedy([*prompts(5, 60), [511, 256, 257, 255, 0]], 4, logprobs=2, prompt_logprobs=0)
    assert_same_as_one_worker(tiny_model(family, **changes), LAYOUTS[layout], requests)


@slow
def test_stages_with_unlike_layers_offload_their_blocks(tiny_model):
    requests = greedy(prompts(60, 61, 62), 4, logprobs=0)
    layout = LAYOUTS["both"] | dict(kv_offloading_size=2**-7)
    loop = assert_same_as_one_worker(tiny_model("gemma3"), layout, requests, num_gpu_blocks_override=16)
    (loaded,), (computed,) = (run(each, requests[:1]) for each in (loop, start(tiny_model("gemma3"))))
    assert loop.stats().external_hit_tokens > 0
    assert scores(loaded) == pytest.approx(scores(computed), abs=2e-4)


@slow
@pytest.mark.parametrize("name", ["gptq-act-order", "awq-experts"])
def test_quantised_checkpoints(name):
    requests = greedy(prompts(5, 30, vocab=32), 4, logprobs=2)
    assert_same_as_one_worker(QUANTIZED / name, TENSOR, requests, 2e-3)


@slow
@pytest.mark.parametrize(("family", "layout"), [("qwen3", "both"), ("phi4-mini", "tensor")])
def test_an_adapter_equals_merging_it(tiny_model, tmp_path, family, layout):
    folder, (prompt,) = tiny_model(family), prompts(60)
    base = AutoModelForCausalLM.from_pretrained(folder)
    targets = sorted({name.split(".")[-1] for name, _ in base.named_modules() if name.endswith("_proj")})
    merged = write_adapter(tmp_path, base, 4, targets)
    loop = start(folder, **LAYOUTS[layout], enable_lora=True, lora_modules=[f"one={tmp_path}"])
    keys = "", loop.info.adapters["one"][0]
    replies = run(
        loop, [Request(at, prompt, 6, Sampling(logprobs=0), adapter=key) for at, key in enumerate(keys)]
    )
    for model, reply in zip((base, merged), replies, strict=True):
        expected = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 : -1]
        assert scores(reply) == pytest.approx(expected.max(1).values.tolist(), abs=3e-4)
    assert replies[0]["tokens"] != replies[1]["tokens"]


@slow
def test_an_interrupted_wait_does_not_shift_later_results(tiny_model, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    loop, requests = start(tiny_model(), **TENSOR), greedy(prompts(5), 8)
    expected = run(loop, requests)[0]["tokens"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._executor, "_receive", interrupt)
        run(loop, requests)
    loop.abort(0)
    assert run(loop, requests)[0]["tokens"] == expected


@slow
def test_ngram_drafts(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    drafts = dict(model="ngram", num_speculative_tokens=3, adaptive=False)
    requests = greedy([[1, 2, 3] * 5, [7] * 9], 40, logprobs=0)
    requests.append(
        Request(2, [7] * 9, 30, logits_processors=LogitsProcessors(grammar=letters_grammar(folder)))
    )
    loop = assert_same_as_one_worker(folder, TENSOR | dict(speculative_config=drafts), requests)
    assert sum(loop.stats().accepted_drafts) > 0


@slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_pipeline_keeps_its_stages_busy_until_a_worker_dies(tiny_model, tmp_path):
    before = workers()
    loop = start(tiny_model(), **PIPELINE, num_gpu_blocks_override=None, kv_cache_memory_bytes=1 << 17)
    # A block of one layer is 4 KiB, the first stage has two of the three layers, and one block is scratch.
    assert loop.stats().total_blocks == 15
    own = [worker for worker in workers() if worker not in before]
    for request in greedy(prompts(3, 4, 5, 6), 200):
        loop.add(request)
    loop.start_profile()
    turns = [loop.step().ids for _ in range(5)]
    loop.stop_profile(tmp_path / "trace.json")
    assert turns == [[0, 1, 2, 3], [0, 1], [2, 3], [0, 1], [2, 3]]
    assert len(loop._in_flight) == 1
    assert "traceEvents" in (tmp_path / "trace.json").read_text()
    listening = [each for worker in own for each in worker.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    os.kill(own[0].pid, signal.SIGKILL)
    with pytest.raises(WorkerLostError, match=r"worker \d exited"):
        while loop.busy:
            loop.step()
    assert not psutil.wait_procs(own, 10)[1]
    loop._executor.close()


@slow
def test_a_workers_reason_for_not_starting_is_the_error(tiny_model):
    with pytest.raises(ConfigError, match=r"has shape \[160, 96\], but the config implies \[128, 96\]"):
        start(tiny_model(), **TENSOR, hf_overrides=dict(intermediate_size=128))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", dict(tensor_parallel_size=4), "tensor_parallel_size 4 does not divide .*; these do: 1, 2$"),
        ("granite-moe", EXPERT, "these do: 1$"),
        ("llama", dict(pipeline_parallel_size=4), "has 3 layers"),
        ("llama", EXPERT, "needs an MoE model"),
        ("mixtral", dict(enable_expert_parallel=True), "tensor_parallel_size over 1"),
        ("gpt2", TENSOR, "GPT2LMHeadModel runs on one device only"),
        ("llama", TENSOR | dict(runner="pooling"), "a pooling model"),
        (
            "llama",
            PIPELINE | dict(speculative_config=dict(method="ngram", num_speculative_tokens=2)),
            "no pipeline",
        ),
    ],
)
def test_a_layout_is_refused_from_the_config_alone(tiny_model, tmp_path, family, settings, message):
    shutil.copy(Path(tiny_model(family)) / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=message):
        start(tmp_path, **settings)


@slow
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_nccl_runs_inside_the_graphs(tiny_model, family):
    """NCCL refuses two ranks on one GPU, but a lone worker makes every call too."""
    sent = prompts(1, 7, 33, 64)
    requests = [*greedy(sent, 24), Request(4, sent[1], 4, Sampling(logprobs=2))]
    lone = dict(distributed_executor_backend="mp")
    assert_same_as_one_worker(
        tiny_model(family), lone, requests, distributed_backend="nccl", enforce_eager=False
    )
