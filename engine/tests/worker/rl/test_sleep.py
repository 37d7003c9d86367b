"""Sleep frees memory and changes no answer, and neither does offloading. With a GPU, this runs on it."""

import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
from tiny_engines import prompts, start
from tiny_models import run, write_tiny_model

from paceline.config import ConfigError
from paceline.core.control import EngineControl, EngineStateError
from paceline.messages import Request, Sampling

# Large enough for the matrices to be freed or offloaded, which the smallest are not.
WIDE = dict(
    hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=2, vocab_size=4096
)
SETTINGS = dict(dtype="auto", max_num_seqs=2, max_num_batched_tokens=32, num_gpu_blocks_override=2048)
ON_GPU = torch.cuda.is_available()
ids = count()


def answer(control):
    (reply,) = run(control, [Request(next(ids), prompts(40)[0], 6, Sampling(logprobs=0))])
    return reply["finish"], reply["tokens"], [entry.logprob for entry in reply["logprobs"]]


def held_bytes(engine):
    return engine._executor.placement.mapped_bytes() if ON_GPU else psutil.Process().memory_info().rss


def check_sleep(folder, **settings):
    engine = start(folder, enable_sleep_mode=True, **SETTINGS | settings)
    control, (pool,) = EngineControl(engine), (cache.pool for cache in engine._executor._caches)
    before = answer(control)
    for _ in range(2):
        with torch.inference_mode():
            pool.fill_(1)  # so that a CPU holds all its pages
        awake = held_bytes(engine)
        control.sleep(1).result()
        assert awake - held_bytes(engine) > 0.9 * pool.nbytes
        assert answer(control)[0] == "error"
        assert control.wake_up().result()
        assert answer(control) == before

    control.sleep(2).result()
    assert not ON_GPU or held_bytes(engine) == 0
    with pytest.raises(EngineStateError, match="the weights are asleep"):
        control.update_from_checkpoint(None).result()
    assert not control.wake_up(["weights"]).result()
    largest = max(engine._executor.control._updater._plan.replaceable_tensors(), key=torch.Tensor.numel)
    assert largest.count_nonzero() < largest.numel() / 100
    control.update_from_checkpoint(None).result()
    assert answer(control)[0] == "error"
    assert control.wake_up(["kv_cache"]).result()
    assert answer(control) == before


def check_offload(folder, **settings):
    plain = start(folder, **SETTINGS | settings)
    expected = answer(plain)
    del plain
    engine = start(folder, cpu_offload_gb=0.008, **SETTINGS | settings)
    assert engine._executor.placement._offload_bytes <= 0
    control = EngineControl(engine)
    assert answer(control) == expected
    control.update_from_checkpoint(None).result()
    assert answer(control) == expected


def check_all(name, folder):
    dense = write_tiny_model(Path(folder, "dense"), "llama", **WIDE)
    if name == "sleep":
        check_sleep(dense)
        check_sleep(dense, quantization="int8")
    else:
        check_offload(dense)
        check_offload(write_tiny_model(Path(folder, "experts"), "mixtral", **WIDE))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sleep", "offload"])
def test_memory_moves_and_answers_stay(name, tmp_path):
    if not ON_GPU:
        if name != "sleep":
            pytest.skip("needs a GPU")
        check_all(name, tmp_path)
        return
    # In a process of its own, since a kernel that touched unmapped memory would fail every later test.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, name, tmp_path], check=True, timeout=200, env=environment)


def test_sleep_needs_its_flag_and_known_arguments(tiny_model):
    control = EngineControl(start(tiny_model()))
    with pytest.raises(ConfigError, match="needs enable_sleep_mode"):
        control.sleep(1)
    with pytest.raises(ConfigError, match="must be 0, 1 or 2"):
        control.sleep(3)
    with pytest.raises(ConfigError, match="not 'weight'"):
        control.wake_up(["weight"])
    assert answer(control)[0] == "length"


if __name__ == "__main__":
    check_all(*sys.argv[1:])
