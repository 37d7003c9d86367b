"""Settings that the engine chooses, and each limit on one, just past its value."""

import psutil
import pytest
import torch
from transformers import Gemma2Config, LlamaConfig

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.host import available_memory
from paceline.worker import defaults, memory
from paceline.worker.defaults import choose_dtype, choose_limits


@pytest.mark.parametrize(
    ("name", "most", "past"),
    [
        ("tensor_parallel_size", 256, 257),
        ("pipeline_parallel_size", 256, 257),
        ("data_parallel_size", 64, 65),
        ("block_size", 4096, 8192),
        ("queue_depth", 256, 257),
        ("max_loras", 256, 257),
        ("max_lora_rank", 512, 513),
    ],
)
def test_counts(name, most, past):
    EngineConfig(model="m", **{name: most})
    with pytest.raises(ConfigError, match=f"{name} must be at most {most}, not {past}"):
        EngineConfig(model="m", **{name: past})


def test_every_replica_offloads_to_the_same_memory():
    over_half = 0.51 * available_memory() / 2**30
    EngineConfig(model="m", kv_offloading_size=over_half)
    with pytest.raises(ConfigError, match="once for each replica"):
        EngineConfig(model="m", kv_offloading_size=over_half, data_parallel_size=2)


def test_slots_that_memory_cannot_hold():
    config, cpu = EngineConfig(model="m", max_num_seqs=512), torch.device("cpu")
    longest = available_memory() // 2 // 4 // 512
    assert choose_limits(config, longest, cpu).max_num_seqs == 512
    with pytest.raises(ConfigError, match="max_num_seqs 512 times max_model_len"):
        choose_limits(config, longest + 1, cpu)


@pytest.mark.parametrize(("kind", "dtype"), [(LlamaConfig, torch.float16), (Gemma2Config, torch.bfloat16)])
def test_a_gpu_keeps_float16_unless_the_model_overflows_in_it(kind, dtype):
    assert choose_dtype(EngineConfig(model="m"), kind(dtype="float16"), torch.device("cuda")) == dtype


def test_a_model_that_overflows_in_float16_refuses_it():
    with pytest.raises(ConfigError, match="gemma2 overflows in float16"):
        choose_dtype(EngineConfig(model="m", dtype="float16"), Gemma2Config(), torch.device("cpu"))


def test_a_cache_that_memory_cannot_hold(tiny_model):
    with pytest.raises(ConfigError, match="does not fit"):
        start_engine(EngineConfig(model=tiny_model(), num_gpu_blocks_override=2**32))


def test_threads_and_the_cpu_cache_fit_a_containers_limits(tiny_model, monkeypatch):
    limit = psutil.Process().memory_info().rss + (1 << 30)
    monkeypatch.setattr(memory, "available_memory", lambda: limit)
    monkeypatch.setattr(defaults, "available_cores", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (threads := []).append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    folder = tiny_model(max_position_embeddings=1 << 17)
    engine = start_engine(EngineConfig(model=folder, device="cpu"))
    assert threads == [3]
    assert 1 << 27 < engine.stats().total_blocks * engine._executor._caches[0].block_bytes <= 1 << 29
