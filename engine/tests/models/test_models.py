"""The forward pass against transformers, on tiny random models. With a GPU, these run on it."""

import json
from pathlib import Path

import pytest
import torch
from tiny_checkpoints import case, rewritten
from tiny_engines import CRAMPED, TOLERANCE, prompts, start, worst_error
from tiny_models import FAMILIES, MINISTRAL3, greedy, reference_logprobs, run
from transformers import AutoConfig, AutoModelForCausalLM

from paceline.messages import Request, Sampling

# Dense; MoE, sinks and windows; MLA; heads of two sizes.
GPU_CASES = {"qwen3-ample", "gpt-oss-cramped", "deepseek-v3-ample", "gemma4-moe-ample"}
# Mistral 3, Qwen3-VL, Gemma 3 and the small Gemma 4 run on a GPU with images, in test_media_models.py.
GPU_CASES |= {f"{family}-cramped" for family in ("gemma4", "llama4", "glm4-moe", "minimax-m2")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cramped"),
    [
        case(family, cramped, id=f"{family}-{name}", on_gpu=f"{family}-{name}" in GPU_CASES)
        for family in FAMILIES
        for name, cramped in {"ample": False, "cramped": True}.items()
    ],
)
def test_matches_transformers(tiny_model, family, cramped):
    folder, sent = tiny_model(family), prompts(1, 7, 33, 64, 90, 41, 70)
    groups = 3 if len(set(getattr(AutoConfig.from_pretrained(folder), "layer_types", None) or [])) > 1 else 1
    blocks = 8 * groups if family != "llama4" else 18  # its chunked layers free their blocks early
    loop = start(folder, **CRAMPED, num_gpu_blocks_override=blocks) if cramped else start(folder)
    replies = run(loop, greedy(sent, 30, logprobs=0))
    assert worst_error(folder, sent, replies) < TOLERANCE
    # Every layer of this Mistral has a short window, which frees blocks as fast as they are needed.
    assert (loop.stats().preemptions > 0) == (cramped and family != "mistral")
    assert loop.stats().used_blocks == 0

    # Without log-probabilities a GPU samples in a graph; with room, these are also prefix hits.
    again = run(loop, greedy(sent, 30))
    assert [reply["tokens"] for reply in again] == [reply["tokens"] for reply in replies]
    if not cramped:
        assert [reply["started"].cached_tokens for reply in again] == [0, 0, 32, 48, 80, 32, 64]

    _, hit = (run(loop, greedy(sent[2:3], 3, logprobs=0)) for _ in range(2))
    assert hit[0]["started"].cached_tokens == 32 and worst_error(folder, sent[2:3], hit) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has a tile for long steps")
def test_a_long_prompt_in_one_step(tiny_model):
    folder, sent = tiny_model(head_dim=128, max_position_embeddings=8192), prompts(5000, 30)
    loop = start(folder, dtype="float16", block_size=64, max_num_batched_tokens=8192)
    assert worst_error(folder, sent, run(loop, greedy(sent, 8, logprobs=0))) < 0.03


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU's prefill depends on the head size")
@pytest.mark.parametrize(
    ("family", "sizes", "tolerance"),
    [
        ("llama", dict(head_dim=64), 0.03),
        ("llama", dict(head_dim=128), 0.03),
        ("gemma4", dict(head_dim=256, global_head_dim=512, sliding_window=200), 0.1),
    ],
)
def test_chunks_in_graphs_and_a_short_one_after_a_long_prefix(tiny_model, family, sizes, tolerance):
    folder, sent = tiny_model(family, **sizes, max_position_embeddings=4096), prompts(2600, 30, 333)
    loop = start(folder, dtype="float16", block_size=64, max_num_batched_tokens=1024)
    replies = run(loop, greedy(sent, 4, logprobs=0))
    later = [sent[0] + sent[1]]
    hit = run(loop, greedy(later, 4, logprobs=0))
    assert hit[0]["started"].cached_tokens == 2560
    assert worst_error(folder, sent + later, replies + hit) < tolerance


def test_minimax_m2_may_give_its_rotary_dim_and_no_factor(tiny_model, tmp_path):
    folder, sent = tiny_model("minimax-m2"), prompts(40)
    config = json.loads(Path(folder, "config.json").read_text())
    del config["rope_parameters"]
    published = rewritten(folder, tmp_path, dict)
    (published / "config.json").write_text(json.dumps(config | dict(rotary_dim=16, rope_theta=1e4)))
    assert worst_error(folder, sent, run(start(str(published)), greedy(sent, 4, logprobs=0))) < TOLERANCE


FAULTS = {
    "qwen2": {"rope_theta": 2e4},
    "gemma4-moe": {"sliding_window": 25},
    "gemma4-small": {"sliding_window": 23},
    "ministral3": {"rope_parameters": MINISTRAL3["rope_parameters"] | {"llama_4_scaling_beta": 0}},
    "llama4": {"floor_scale": 21},
    "glm4-moe": {"routed_scaling_factor": 1.4},
    "minimax-m2": {"num_experts_per_tok": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAULTS)
def test_a_planted_fault_is_noticed(tiny_model, family):
    folder, sent = tiny_model(family), prompts(40)
    replies = run(start(folder, hf_overrides=FAULTS[family]), greedy(sent, 8, logprobs=0))
    assert worst_error(folder, sent, replies) > 20 * TOLERANCE


@pytest.mark.parametrize("step_tokens", [16, 128])
def test_prompt_logprobs_survive_chunking_and_the_prefix_cache(tiny_model, step_tokens):
    folder, sent = tiny_model(), prompts(40, 32, 1, 17)
    loop = start(folder, max_num_batched_tokens=step_tokens)
    run(loop, greedy(sent, 2))
    model = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, reply in zip(sent, run(loop, greedy(sent, 2, prompt_logprobs=3)), strict=True):
        scores = reply["started"].prompt_logprobs
        for token, score, expected in zip(
            prompt[1:], scores, reference_logprobs(model, prompt)[:-1], strict=True
        ):
            assert score.logprob == pytest.approx(expected[token].item(), abs=TOLERANCE)
            assert score.top_ids == expected.topk(3).indices.tolist()
            assert abs(score.rank - 1 - (expected > expected[token]).sum()) <= 1


def test_seeded_sampling_ignores_batching_and_preemption(tiny_model):
    requests = [
        Request(index, prompt, 48, Sampling(temperature=0.9, top_p=0.9, top_k=index * 20, seed=index))
        for index, prompt in enumerate(prompts(*range(50, 58)))
    ]
    roomy, cramped = start(tiny_model()), start(tiny_model(), **CRAMPED, num_gpu_blocks_override=24)
    alone = [run(roomy, [request])[0]["tokens"] for request in requests]
    assert [reply["tokens"] for reply in run(cramped, requests)] == alone
    assert cramped.stats().preemptions > 0
    assert len({token for tokens in alone for token in tokens}) > 100


def test_a_request_may_fill_the_context(tiny_model):
    folder, sent = tiny_model(), prompts(60, 64)
    loop = start(folder, max_model_len=64, num_gpu_blocks_override=4)
    replies = run(
        loop, [Request(0, sent[0], 5, Sampling(logprobs=0)), Request(1, sent[1], 1, Sampling(logprobs=0))]
    )
    assert [len(reply["tokens"]) for reply in replies] == [5, 1]
    assert worst_error(folder, sent, replies) < TOLERANCE
