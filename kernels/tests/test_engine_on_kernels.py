"""The engine's GPU path without a GPU: Triton kernels, attention jobs and steps padded to a graph's shape."""

import random

import pytest
import torch
from kernel_cases import ON_GPU, needs_triton
from tiny_engines import TOLERANCE, Rerun, start, worst_error
from tiny_models import greedy, run, write_tiny_model
from transformers import AutoModelForCausalLM, GenerationConfig

from paceline.config import EngineConfig
from paceline.engine import start_engine
from paceline.worker import shared_prefixes
from paceline_kernels import ops
from paceline_kernels.attention import mla_jobs, paged
from paceline_kernels.attention.shared_prefix import attend_to_prefixes
from paceline_kernels.gpu import INTERPRETED

PUBLISHED_MLA = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)


@pytest.mark.slow
@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding holds NaN
def test_padded_steps_match_transformers(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen2-window", num_hidden_layers=2)
    prompts = [random.Random(length).choices(range(512), k=length) for length in (1, 40, 9)]
    settings = dict(dtype="float32", max_num_seqs=4, max_num_batched_tokens=32, queue_depth=2)
    loop, graphs = start_engine(EngineConfig(model=folder, **settings)), Rerun()
    loop._executor.capture_graphs(graphs)
    model, search = (
        AutoModelForCausalLM.from_pretrained(folder),
        GenerationConfig(max_new_tokens=3, min_new_tokens=3),
    )
    for prompt, reply in zip(prompts, run(loop, greedy(prompts, 3)), strict=True):
        assert reply["tokens"] == model.generate(torch.tensor([prompt]), search)[0, -3:].tolist()
    assert graphs.replays == 2 * loop.stats().steps


@pytest.mark.slow
@pytest.mark.gpu
@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("drafts", [{}, *[{"method": "ngram", "num_speculative_tokens": 2}] * ON_GPU])
def test_requests_that_share_a_prefix_match_transformers(tmp_path, monkeypatch, drafts):
    """The model's windowed layer reads the same blocks, and must not attend to the whole prefix."""
    monkeypatch.setattr(shared_prefixes, "MIN_PREFIX_TOKENS", 16)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_TOKENS", 16)
    launches = []
    monkeypatch.setattr(
        paged, "attend_to_prefixes", lambda *args: launches.append(1) or attend_to_prefixes(*args)
    )
    folder, count = write_tiny_model(tmp_path, "qwen2-window", num_hidden_layers=2), 12 if ON_GPU else 2
    common = random.Random(0).choices(range(512), k=35)
    prompts = [[*common, 7], [5, 6], [*common, 8, 9, 8]]
    settings = dict(dtype="float32", max_num_seqs=4, max_num_batched_tokens=64, block_size=16)
    settings["num_gpu_blocks_override"] = 256  # or the cache would fill a card that other tests share
    loop = start_engine(EngineConfig(model=folder, speculative_config=drafts, **settings))
    if not ON_GPU:
        loop._executor.capture_graphs(Rerun())
    launches.clear()
    model = AutoModelForCausalLM.from_pretrained(folder)
    search = GenerationConfig(max_new_tokens=count, min_new_tokens=count)
    for prompt, reply in zip(prompts, run(loop, greedy(prompts, count)), strict=True):
        assert reply["tokens"] == model.generate(torch.tensor([prompt]), search)[0, -count:].tolist()
    assert launches


@pytest.mark.slow
@pytest.mark.gpu
@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "changes", "dtype", "tolerance"),
    [
        pytest.param("deepseek-v3", {}, "float32", TOLERANCE, marks=pytest.mark.nightly),
        *[("deepseek-v2-lite", PUBLISHED_MLA, "float16", 0.05)] * ON_GPU,
    ],
)
def test_mla_mixes_its_two_forms(tmp_path, monkeypatch, family, changes, dtype, tolerance):
    """The steps: a short and a long chunk; a decode and a long chunk; a prefix hit too long for a graph."""
    monkeypatch.setattr(mla_jobs, "MAX_GRAPH_KEYS", 256)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16 if ON_GPU else 2)
    dense = dict(num_hidden_layers=2, first_k_dense_replace=2, max_position_embeddings=512)
    folder = write_tiny_model(tmp_path, family, **heads | dense | changes)
    loop = start(folder, dtype=dtype, max_num_batched_tokens=96, target_step_ms=0)
    if not ON_GPU:
        loop._executor.capture_graphs(Rerun())
    text = random.Random(0).choices(range(512), k=260)
    sent = [text[-5:], text[:180]]
    assert worst_error(folder, sent, run(loop, greedy(sent, 2, logprobs=0))) < tolerance
    expansions, attend = [], ops.expanded_attention
    monkeypatch.setattr(ops, "expanded_attention", lambda *args: expansions.append(args[-1]) or attend(*args))
    replies = run(loop, greedy([text], 1, logprobs=0))
    assert worst_error(folder, [text], replies) < tolerance
    assert replies[0]["started"].cached_tokens == 176 and [len(jobs.keys) for jobs in expansions] == [3, 3]
