import multiprocessing
from collections import Counter

import pytest
from msgspec.structs import replace

from paceline.config import ConfigError, EngineConfig
from paceline.messages import Media, Request
from paceline.server.processes import devices
from paceline.server.processes.router import CHUNK, PrefixCacheEstimate, Router, prefix_keys

BOTH = [0, 1]


def request(prefix, own=0, chunks=4):
    return Request(0, [prefix] * chunks * CHUNK + [own], 1)


def new_router(round_robin=False):
    return Router([2**16] * 2, 2, round_robin)


@pytest.mark.parametrize(("round_robin", "homes"), [(False, 1), (True, 2)])
def test_a_prefix_keeps_its_replica(round_robin, homes):
    router = new_router(round_robin)
    chosen = [[router.choose(request(prefix, own), BOTH) for prefix in range(5)] for own in range(4)]
    assert [len(set(column)) for column in zip(*chosen, strict=True)] == [homes] * 5
    assert set(chosen[0]) == {0, 1}


def test_a_popular_prefix_spreads():
    router = new_router()
    for own in range(100):
        router.open.add(router.choose(request(1, own), BOTH), own % 2, 1)
    assert (router.open[0], router.open[1]) == (50, 50)


def test_load_decides_without_a_prefix_and_the_dead_get_nothing():
    router = new_router()
    router.open.add(0, 1, 1)
    assert Counter(router.choose(request(prefix), BOTH) for prefix in range(4)) == {1: 4}
    assert router.choose(request(0), [0]) == 0


def test_front_ends_share_what_they_know():
    router = new_router()

    def other_front_end():
        router.choose(request(1), [1])
        router.open.add(1, 1, 1)

    process = multiprocessing.get_context("fork").Process(target=other_front_end)
    process.start()
    process.join()
    assert [router.choose(request(prefix), BOTH) for prefix in (1, 1, 2, 3)] == [1, 1, 0, 0]


def test_keys_part_where_the_input_does():
    def shared(one, other):
        return len(set(prefix_keys(one)) & set(prefix_keys(other)))

    plain = request(1)
    red, blue = (replace(plain, media=(Media(key, 2 * CHUNK + 1, 4, (), b""),)) for key in (b"r", b"b"))
    assert shared(plain, request(1, 9, chunks=3)) == 3
    assert shared(plain, replace(plain, prompt=[2, *plain.prompt[1:]])) == 0
    assert shared(plain, replace(plain, cache_salt="mine")) == 0
    assert shared(plain, replace(plain, adapter="mine")) == 0
    assert (shared(red, red), shared(red, blue)) == (4, 2)


def test_prefixes_are_forgotten_as_a_cache_would():
    held, (old, used, other, new) = PrefixCacheEstimate(4 * CHUNK), ([1, 2], [3, 4], [5, 6], [7, 8])
    for keys in (old, used, other, used, new):
        held.add(keys)
    assert [held.count(keys) for keys in (old, used, new, [7, 9])] == [0, 2, 2, 1]
    held.clear()
    assert held.count(new) == 0


def test_each_replica_gets_its_own_devices(monkeypatch):
    def environments(gpus, **options):
        monkeypatch.setattr(devices, "count_gpus", lambda: gpus)
        return devices.replica_environments(EngineConfig(model="m", data_parallel_size=2, **options))

    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert environments(0) == environments(8, device="cpu") == [{"OMP_NUM_THREADS": "3"}] * 2
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments(8)] == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments(4, tensor_parallel_size=2)] == [
        "7,5",
        "3,1",
    ]
    assert environments(0, device="cuda", distributed_executor_backend="ray") == [{}, {}]
    with pytest.raises(ConfigError, match="needs 8 GPUs, 4 for each replica, but PyTorch finds 4"):
        environments(4, tensor_parallel_size=2, pipeline_parallel_size=2)
    with pytest.raises(ConfigError, match="needs 2 GPUs"):
        environments(0, device="cuda")
