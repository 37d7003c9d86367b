import json
import os
import subprocess
import sys

import numpy as np
import pytest
from made_runs import MadeRun, requests

import paceline_bench
from paceline_bench.report import roofline
from paceline_bench.report.element_sizes import ElementSizes, element_sizes
from paceline_bench.report.findings import timings_table
from paceline_bench.report.model_cost import ModelCost
from paceline_bench.results.ceilings import Ceilings
from paceline_bench.results.records import ServerFacts
from paceline_bench.runner import ceilings

LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"},
}
H100 = Ceilings("H100", 3e12, 7e14, 2)
STEP_BYTES = 2 * (8_030_261_248 - 128256 * 4096)  # its published size, less the embedding table
TOKEN_BYTES = 131072


def least(sent, fresh=True):
    return roofline.least_seconds(
        sent, ModelCost.from_config(LLAMA_8B), H100, ElementSizes(2, 2, 2, 2), fresh
    )


def test_requests_share_a_step_only_when_they_overlap():
    cache = TOKEN_BYTES * sum(range(101, 300))
    assert least(requests(count=8, output=200)) == pytest.approx(
        8 * (200 * STEP_BYTES + cache) / 3e12, rel=1e-4
    )
    assert least(requests(count=8, output=200, at_once=4)) == pytest.approx(
        (400 * STEP_BYTES + 8 * cache) / 3e12, rel=1e-4
    )


@pytest.mark.parametrize(("column", "fresh"), [("cached_tokens", True), ("reusable_tokens", False)])
@pytest.mark.parametrize("at_once", [1, 8])
def test_a_cached_prefix_is_read_once_for_the_requests_that_overlap(column, fresh, at_once):
    sent = requests(count=8, prompt=12_100, output=200, at_once=at_once)
    getattr(sent, column)[:] = 12_000
    one_request = 200 * STEP_BYTES + TOKEN_BYTES * sum(range(12_101, 12_300))
    assert least(sent, fresh) == pytest.approx(8 / at_once * one_request / 3e12, rel=1e-4)


def test_what_prompts_do_not_share_must_be_computed():
    sent = requests(count=500, prompt=1024, output=1, at_once=500)
    unrecorded = least(sent, fresh=False)
    sent.reusable_tokens[1:], sent.reusable_tokens[0] = 512, 0
    assert least(sent, fresh=False) == pytest.approx(501 * 512 * 2 * 6.98e9 / 7e14, rel=0.03)
    assert unrecorded < least(sent, fresh=False) / 100


def test_prefill_is_bound_by_arithmetic():
    flops = 500 * 512 * 2 * 6.98e9
    assert least(requests(count=500, prompt=512, output=1, at_once=500)) == pytest.approx(
        flops / 7e14, rel=0.03
    )


def test_idle_time_is_not_counted():
    sent = requests(count=3, ttft=1, output=1)
    sent.sent, sent.end = np.array([0, 0.5, 10]), np.array([2, 1, 11])
    assert roofline.busy_seconds(sent) == 3


def test_a_window_caps_the_keys():
    cost = ModelCost.from_config(
        LLAMA_8B | {"sliding_window": 4, "layer_types": ["sliding_attention", "full"] * 16}
    )
    assert cost.keys_seen(np.array(6)) == 16 * (1 + 2 + 3 + 4 + 4 + 4) + 16 * 21


def test_a_step_reads_the_experts_that_its_batch_is_routed_to():
    cost = ModelCost.from_config(LLAMA_8B | {"num_local_experts": 16, "num_experts_per_tok": 2})
    rng = np.random.default_rng(0)
    for batch in (1, 4, 32):
        routed = rng.random((2000, batch, 16)).argsort()[..., :2]
        experts = np.mean([len(np.unique(step)) for step in routed])
        assert cost.mlp_weights_read(batch) == pytest.approx(experts * 32 * 3 * 4096 * 14336, rel=0.01)


def test_dense_layers_between_moe_layers_have_no_experts():
    maverick = {
        **{"model_type": "llama4_text", "hidden_size": 5120, "num_hidden_layers": 48, "vocab_size": 202048},
        **{"num_attention_heads": 40, "num_key_value_heads": 8, "interleave_moe_layer_step": 2},
        **{"intermediate_size": 8192, "intermediate_size_mlp": 16384},
        **{"num_local_experts": 128, "num_experts_per_tok": 1},
    }
    cost = ModelCost.from_config(maverick)
    always = cost.attention_weights + 2 * cost.lm_head_weights
    sizes = [always + cost.mlp_weights_read(batch) for batch in (1, 10**6)]
    assert sizes == pytest.approx([17e9, 400e9], rel=0.02)  # as published


W4A8 = {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}


def quantised(method, **settings):
    return {"quantization_config": {"quant_method": method} | settings}


@pytest.mark.parametrize(
    ("server", "config", "sizes"),
    [
        ({"dtype": "float32"}, {}, (2, 2, 2, 4)),
        ({"dtype": "float32"}, {"torch_dtype": "float32"}, (4, 4, 4, 4)),
        ({"quantization": "int8"}, {}, (1, 1, 2, 2)),
        ({"quantization": "int8", "kind": "paceline", "device": "cpu"}, {}, (1, 1, 1, 2)),
        ({"command": ["serve", "--kv-cache-dtype", "fp8_e4m3"]}, {}, (2, 2, 2, 1)),
        ({"command": ["serve", "--kv-cache-dtype=auto"]}, {}, (2, 2, 2, 2)),
        ({"command": ["llama-server", "--cache-type-k", "q4_0"]}, {}, (2, 2, 2, 0.5)),
        ({"env": {"OLLAMA_KV_CACHE_TYPE": "q8_0"}}, {}, (2, 2, 2, 1)),
        ({"dtype": "q8_0"}, {}, (1, 1, 1, 2)),
        ({"dtype": "iq4_xs"}, {}, (0.5, 0.5, 0.5, 2)),
        ({"quantization": "Q4_K_M"}, {}, (0.5, 0.5, 0.5, 2)),
        ({"quantization": "gguf", "command": ["serve", "llama-Q6_K.gguf"]}, {}, (0.75, 0.75, 0.75, 2)),
        ({"quantization": "compressed-tensors"}, {}, None),
        ({}, quantised("gptq", bits=3), (0.375, 0.375, 2, 2)),
        ({}, quantised("gptq", bits=4, lm_head=True), (0.5, 0.5, 0.5, 2)),
        ({}, quantised("compressed-tensors", config_groups={"group_0": W4A8}), (0.5, 0.5, 2, 2)),
        ({}, quantised("mxfp4", modules_to_not_convert=["model.layers.*.self_attn"]), (2, 0.5, 2, 2)),
    ],
)
def test_the_bytes_of_attention_mlp_head_and_cache(server, config, sizes):
    assert element_sizes(ServerFacts(**server), LLAMA_8B | config) == sizes


@pytest.mark.parametrize(
    ("model", "published_active", "embedding_is_counted"),
    [
        ("Qwen3-0.6B", 0.596e9, False),
        ("Qwen3-30B-A3B", 3.3e9, True),
        ("Mixtral-8x7B-v0.1", 12.9e9, True),
        ("DeepSeek-V3", 37e9, False),
        ("gpt-oss-20b", 3.6e9, False),
        ("gemma-3-1b-it", 1e9, False),
        ("phi-4", 14.7e9, True),
        ("Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", 17e9, True),
    ],
)
def test_weights_match_the_published_sizes(public_data, model, published_active, embedding_is_counted):
    path = public_data / "model-configs" / model / "config.json"
    cost = ModelCost.from_config(json.loads(path.read_text()))
    assert cost.active_weights + cost.lm_head_weights * (1 + embedding_is_counted) == pytest.approx(
        published_active, rel=0.02
    )


def test_every_valid_row_gets_its_share_from_the_folder(tmp_path, monkeypatch):
    made = MadeRun(tmp_path, model_configs={"m": LLAMA_8B})
    made.timed("a", tpots=[0.01] * 3, ttft=0.01).timed("b", failed=1)
    made.timed("c", measured={"accepted_tokens": 9}).write()
    monkeypatch.setattr(ceilings, "measure_ceilings", lambda device: H100)
    ceilings.record_ceilings(tmp_path)
    share, *others = paceline_bench.load(tmp_path).rows.roofline_share
    assert share == pytest.approx(STEP_BYTES / 3e12 / 0.01, rel=0.002) and np.isnan(others).tolist() == [
        True,
        True,
    ]


@pytest.mark.parametrize(("tpot", "shown"), [(0.01, "50.1%"), (0.004, "≤125.2%")])
def test_a_row_above_the_ceilings_shows_that_they_read_low(tmp_path, monkeypatch, tpot, shown):
    MadeRun(tmp_path, model_configs={"m": LLAMA_8B}).timed("a", tpots=[tpot] * 3, ttft=tpot).write()
    monkeypatch.setattr(ceilings, "measure_ceilings", lambda device: H100)
    ceilings.record_ceilings(tmp_path)
    assert shown in timings_table(paceline_bench.load(tmp_path)).lines[0]


@pytest.mark.slow
def test_this_cpu_is_measured():
    found = ceilings.measure_ceilings("cpu")
    assert 1e8 < found.bytes_per_s < 1e13 and 1e8 < found.flops_per_s < 1e14


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_the_gpu_read_kernel_reads_every_value():
    code = """
import torch
from paceline_bench.runner.read_stream import BLOCK, read_stream
values = torch.randn(3 * BLOCK)
torch.testing.assert_close(read_stream(values), values.view(3, -1).sum(1), atol=1e-3, rtol=0)
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
