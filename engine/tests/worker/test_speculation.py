"""Speculation changes how many steps an output takes, and nothing else."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from scipy.stats import chisquare
from tiny_checkpoints import case
from tiny_dflash import write_dflash
from tiny_eagle import HIDDEN, VOCAB, write_head
from tiny_models import SMOLLM, greedy, reference_logprobs, run, write_tiny_model
from tiny_mtp import write_with_mtp
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.messages import LogitsProcessors, Request, Sampling

DRAFTERS = ["ngram", "suffix", "draft_model", "eagle3", "dflash"]
LAYERS = 6
SETTINGS = dict(dtype="float32", max_num_seqs=6, max_num_batched_tokens=48, block_size=16, max_model_len=128)
SETTINGS["kv_cache_memory_bytes"] = 1 << 26


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With so few tokens, even a random drafter is often right. The draft model is the target, disturbed."""
    sizes = dict(vocab_size=VOCAB, num_hidden_layers=LAYERS)
    target = write_tiny_model(tmp_path_factory.mktemp("target"), "qwen2-window", **sizes)
    draft, model = tmp_path_factory.mktemp("draft"), AutoModelForCausalLM.from_pretrained(target)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.01
    model.save_pretrained(draft)
    heads = dict(eagle3=write_head(tmp_path_factory.mktemp("eagle3")))
    heads["dflash"] = write_dflash(tmp_path_factory.mktemp("dflash"), block_size=5)
    return dict(target=target, draft_model=str(draft), **heads)


def engine(models, method=None, settings=SETTINGS, **how):
    how = dict(method=method, model=models.get(method), num_speculative_tokens=4, adaptive=False) | how
    return start_engine(
        EngineConfig(model=models["target"], speculative_config=how if method else {}, **settings)
    )


def varied_requests():
    choose, requests = random.Random(0), []
    shared = choose.choices(range(VOCAB), k=35)
    logits_processors = [
        None,
        LogitsProcessors(frequency_penalty=0.05, presence_penalty=0.1, repetition_penalty=1.02),
        LogitsProcessors(
            min_tokens=12, bad_words=[[token, token, token] for token in range(VOCAB)], logit_bias={3: 0.5}
        ),
    ]
    for index in range(12):
        prompt = shared[: choose.choice([0, 35])] + choose.choices(range(VOCAB), k=choose.randint(1, 30))
        scores = dict(logprobs=choose.choice([None, 2]), prompt_logprobs=0 if index == 5 else None)
        sampling = Sampling(temperature=0.7 * (index % 2), top_p=0.9, seed=index, **scores)
        stops = frozenset([index] if index % 4 == 0 else [])
        length = 128 - len(prompt) if index == 7 else choose.randint(1, 40)  # one runs to the context's edge
        requests.append(
            Request(index, prompt, length, sampling, stops, logits_processors=logits_processors[index % 3])
        )
    return requests


@pytest.fixture(scope="module")
def targets(models, tmp_path_factory):
    """Return a function of a family, which gives its model and that model's replies without drafts."""

    @cache
    def target(family):
        folder = models["target"]
        if family != "dense":
            sizes = dict(vocab_size=VOCAB, hidden_size=HIDDEN)
            folder = write_with_mtp(tmp_path_factory.mktemp(family), family, **sizes)
        return folder, run(
            engine(dict(target=folder), settings=SETTINGS | dict(speculation=False)), varied_requests()
        )

    return target


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "depth", "adaptive"),
    [
        *(case("dense", method, 2, False, on_gpu=True) for method in DRAFTERS),
        ("dense", "draft_model", 1, True),
        ("glm4-moe", "mtp", 2, False),
        pytest.param("deepseek-v3", "mtp", 1, True, marks=pytest.mark.nightly),
        *(
            case("qwen3.5", method, 2, False, on_gpu=method in ("mtp", "dflash"))
            for method in ("mtp", *DRAFTERS)
        ),
    ],
)
def test_output_is_unchanged_under_batching_and_preemption(models, targets, family, method, depth, adaptive):
    folder, plain_replies = targets(family)
    num_blocks = {"dense": 56, "qwen3.5": 28 if method == "mtp" else 40}.get(family, 11)
    settings = SETTINGS | dict(num_gpu_blocks_override=num_blocks, queue_depth=depth)
    loop = engine(models | dict(target=folder), method, settings, adaptive=adaptive)
    for reply, plain in zip(run(loop, varied_requests()), plain_replies, strict=True):
        assert (reply["tokens"], reply["finish"]) == (plain["tokens"], plain["finish"])
        scores, expected = (
            [each.logprob for each in [*(of["started"].prompt_logprobs or ()), *of["logprobs"]]]
            for of in (reply, plain)
        )
        assert scores == pytest.approx(expected, abs=1e-4)
    # So small a cache has room for a hybrid's snapshots only when few requests run.
    hits = loop.stats().prefix_hit_tokens
    again = varied_requests()[1]
    loop.reset_prefix_cache()
    run(loop, greedy([again.prompt], 1))
    assert run(loop, [again])[0]["tokens"] == plain_replies[again.id]["tokens"]
    stats = loop.stats()
    assert stats.prefix_hit_tokens > hits and not stats.used_blocks
    if not adaptive:  # which drafts by the clock
        assert stats.preemptions and 0 < sum(stats.accepted_drafts) < stats.draft_tokens


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1, 2])
def test_a_model_that_drafts_for_itself_is_always_right(models, depth):
    """So the drafter's cache has no gap, though the prompts are long, cached, and not drafted for at once."""
    loop = engine(models, "draft_model", SETTINGS | dict(queue_depth=depth), model=models["target"])
    prompts = [random.Random(0).choices(range(VOCAB), k=length) for length in (100, 70, 1)]
    requests = greedy(prompts, 20, temperature=1.0, seed=5)
    assert [reply["tokens"] for reply in run(loop, requests)] == [
        reply["tokens"] for reply in run(loop, requests)
    ]
    stats = loop.stats()
    assert sum(stats.accepted_drafts) == stats.draft_tokens > 80


@pytest.mark.slow
def test_sampling_keeps_the_target_distribution(models):
    """Of the second and third tokens together, which are the ones that drafts decide."""
    prompt, draws = [3, 1, 4, 1, 5], 1200
    loop = engine(models, "draft_model", SETTINGS | dict(max_num_seqs=60, max_num_batched_tokens=512))
    requests = [
        Request(seed, prompt, 4, Sampling(temperature=0.8, top_k=3, seed=seed)) for seed in range(draws)
    ]
    seen = Counter(tuple(reply["tokens"][:3]) for reply in run(loop, requests))
    model, chances = AutoModelForCausalLM.from_pretrained(models["target"]), {(): 1.0}
    for _ in range(3):
        tops = {path: (reference_logprobs(model, [*prompt, *path])[-1] / 0.8).topk(3) for path in chances}
        chances = {
            (*path, token): chances[path] * share
            for path, top in tops.items()
            for token, share in zip(
                top.indices.tolist(), top.values.double().softmax(0).tolist(), strict=True
            )
        }
    assert seen.keys() <= chances.keys()
    assert (
        chisquare([seen[path] for path in chances], [draws * each for each in chances.values()]).pvalue > 0.01
    )
    stats = loop.stats()
    assert 0.3 < sum(stats.accepted_drafts) / stats.draft_tokens < 0.95


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (dict(method="medusa"), "medusa"),
        (dict(num_speculative_tokens=0), "num_speculative_tokens"),
        (dict(tree_size=3), "tree_size"),
        (dict(model=None), "takes a model"),
        (dict(method="eagle3"), "not an EAGLE-3 head"),
    ],
)
def test_bad_settings_are_refused_by_name(models, how, cause):
    config = EngineConfig(model=models["target"], **SETTINGS)
    how = dict(method="draft_model", model=models["draft_model"], num_speculative_tokens=2) | how
    with pytest.raises(ConfigError, match=cause):
        start_engine(replace(config, speculative_config=how))


def test_a_draft_model_with_another_vocabulary_is_refused(models, tmp_path):
    with pytest.raises(ConfigError, match="has 512 tokens, and the served one 24"):
        engine(models, "draft_model", model=write_tiny_model(tmp_path, "llama"))


@pytest.mark.slow
@pytest.mark.nightly
def test_a_small_model_drafts_for_a_larger_one():
    larger, tokenizer = SMOLLM.replace("135M", "360M"), AutoTokenizer.from_pretrained(SMOLLM)
    questions = "What is the capital of France?", "Write a Python function that adds two numbers."
    chats = [[{"role": "user", "content": question}] for question in questions]
    requests = greedy(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], 32)
    loop = engine(dict(target=larger, draft_model=SMOLLM), "draft_model", num_speculative_tokens=3)
    replies, stats = run(loop, requests), loop.stats()
    del loop
    model = AutoModelForCausalLM.from_pretrained(larger, dtype=torch.float32)
    for request, reply in zip(requests, replies, strict=True):
        expected = reference_logprobs(model, request.prompt + reply["tokens"]).argmax(1)
        assert reply["tokens"] == expected[len(request.prompt) - 1 : -1].tolist()
    assert sum(stats.accepted_drafts) / stats.draft_tokens > 0.4


@pytest.mark.nightly
@pytest.mark.parametrize("method", ["suffix", "draft_model"])
def test_output_is_unchanged_under_tensor_parallelism(models, targets, method):
    """test_trained_heads.py has the heads."""
    ranks = dict(tensor_parallel_size=2, distributed_backend="gloo", enforce_eager=True, queue_depth=2)
    loop = engine(models, method, SETTINGS | ranks)
    replies = run(loop, varied_requests())
    assert [reply["tokens"] for reply in replies] == [reply["tokens"] for reply in targets("dense")[1]]
    assert sum(loop.stats().accepted_drafts)
    loop._executor.close()
