"""Which GPUs a row is charged for, against a simulated NVML."""

import itertools
from types import SimpleNamespace

import pynvml
import pytest
from answering_server import invoke

from paceline_bench.engines import gpus

MIG = "MIG-11111111-2222-3333-4444-555555555555"


@pytest.fixture
def nvml(monkeypatch, unruly):
    """Four GPUs and a MIG instance. While the server lives, it computes on those in `in_use`."""
    state = SimpleNamespace(in_use=set(), shows_processes=True)
    energy = {handle: itertools.count(0, 100_000) for handle in (0, 1, 2, 3, MIG)}

    def pids(handle):
        return list(map(int, unruly.alive())) if handle in state.in_use else []

    def processes(handle):
        # From inside a container, NVML gives the ids that the processes have on the host.
        return [SimpleNamespace(pid=pid if state.shows_processes else -pid) for pid in pids(handle)]

    functions = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "1.0",
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetUUID": lambda handle: handle if handle == MIG else f"GPU-{handle}",
        "nvmlDeviceGetName": lambda handle: "Simulated",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(
            total=8 << 30, used=bool(pids(handle)) << 30
        ),
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=50),
        "nvmlDeviceGetTotalEnergyConsumption": lambda handle: next(energy[handle]),
        "nvmlDeviceGetComputeRunningProcesses": processes,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus._all_gpus.cache_clear()
    yield state
    gpus._all_gpus.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(("in_use", "shows_processes"), [({0, 1, 2, 3}, True), ({1, 3}, False)])
def test_energy_is_that_of_the_gpus_that_the_server_uses(nvml, unruly, run_rows, in_use, shows_processes):
    nvml.in_use, nvml.shows_processes = in_use, shows_processes
    (row,) = run_rows({"a": unruly()}, {"workload": {"output_len": 110}})
    assert (row.server.gpus, row.metrics["energy_j"]) == (len(in_use), 100 * len(in_use))
    assert row.metrics["peak_gpu_memory_mib"] == 1024 * len(in_use)


def test_a_mig_instance_is_a_gpu(nvml, unruly, run_rows):
    nvml.in_use = {MIG}
    (row,) = run_rows({"a": unruly(env={"CUDA_VISIBLE_DEVICES": MIG})})
    assert (row.server.gpus, row.metrics.get("peak_gpu_memory_mib")) == (1, 1024)


def test_a_server_that_stays_on_the_cpu_is_charged_for_no_gpu(nvml, unruly, run_rows):
    (row,) = run_rows({"a": unruly()})
    assert (row.server.gpus, "peak_gpu_memory_mib" in row.metrics) == (0, False)


@pytest.mark.parametrize(
    ("engine", "needed"),
    [
        ({"kind": "sglang", "program": "true", "args": {"tp_size": 4, "pp_size": 2}}, 8),
        ({"kind": "sglang", "program": "true", "args": {"tp": 8, "dp": 8, "enable_dp_attention": True}}, 8),
        ({"kind": "tgi", "program": "true", "args": {"num_shard": 16}}, 16),
        ({"kind": "openai", "command": ["true", "{port}", "-tp", "4", "--data-parallel-size=3"]}, 12),
    ],
)
def test_every_kinds_parallel_flags_count(nvml, write_suite, engine, needed):
    assert (
        f"needs {needed} GPUs, and this machine has 4" in invoke("check", write_suite({"e": engine})).stdout
    )
