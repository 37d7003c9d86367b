"""Measures the two ceilings of the roofline on this machine: memory bandwidth and GEMM rate."""

import json
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np

from paceline_bench.results.ceilings import Ceilings, Device, StoredCeilings, device_of, write_ceilings
from paceline_bench.results.records import read_records
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.provenance import usable_cores

CALLS_IN_A_BURST = 4
"""A GPU is timed over several calls, so that the wait at their end counts for less."""


def record_ceilings(folder: Path) -> None:
    """Measure each device that a timed row of the run used, and store it. No server may be running."""
    timed = [record.info for record in read_records(folder) if record.requests is not None]
    if not timed or any(info.server.node for info in timed):  # A cluster's nodes are other machines.
        return
    stored, run = StoredCeilings(), read_summary(folder).run
    devices = {device_of(info.server, run) for info in timed if info.cell.model in run.model_configs}
    for device in filter(None, devices):
        try:
            measure = measure_ceilings if device == "cpu" else measure_in_subprocess
            stored.devices[device] = measure(device)
        except (RuntimeError, MemoryError, subprocess.SubprocessError) as error:
            stored.failures[device] = str(error)
    write_ceilings(folder, stored)


def measure_ceilings(device: Device) -> Ceilings:
    """Measure in this process. It takes a second or two on a CPU, without torch, and a few on a GPU."""
    return _measure_gpu() if device == "cuda" else _measure_cpu()


def measure_in_subprocess(device: Device) -> Ceilings:
    """Measure in a child process, so that the caller is left with no CUDA context."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, device], capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return Ceilings(**json.loads(done.stdout.splitlines()[-1]))


def _best_seconds(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(rounds))


def _measure_cpu() -> Ceilings:
    """Take the better of our own threads and the BLAS library's, since either may be limited."""
    cores = usable_cores()
    weights = np.ones((32768 + 1024 * cores, 4096), np.float32)  # well past any cache
    parts, small = np.array_split(weights, cores), np.ones((768, 768), np.float32)
    with ThreadPoolExecutor(cores) as pool:
        began, used = time.perf_counter(), time.process_time()
        read = _best_seconds(lambda: list(pool.map(np.max, parts)), 6)
        cores_had = (time.process_time() - used) / (time.perf_counter() - began)
        apart = cores * 2 * 768**3 / _best_seconds(lambda: list(pool.map(np.dot, *[[small] * cores] * 2)), 16)
    read = min(read, _best_seconds(lambda: weights @ weights[0], 4))
    large = np.ones((1024 + 32 * cores,) * 2, np.float32)
    together = 2 * len(large) ** 3 / _best_seconds(lambda: large @ large, 24)
    name, disturbed = f"{cores} {platform.machine()} cores", cores_had < 0.7 * min(cores, 16)
    return Ceilings(name, weights.nbytes / read, max(apart, together), matmul_bytes=4, disturbed=disturbed)


def _measure_gpu() -> Ceilings:
    import torch

    from paceline_bench.runner.read_stream import read_stream

    def best_seconds(work: Callable[[], object]) -> float:
        def burst() -> None:
            for _ in range(CALLS_IN_A_BURST):
                work()
            torch.cuda.synchronize()

        return _best_seconds(burst, 6) / CALLS_IN_A_BURST

    # Random values, since a GPU multiplies zeros faster than it does weights.
    weights = torch.randn(min(2**30, torch.cuda.mem_get_info()[0] // 2**23 * 2**20), device="cuda")
    read = min(best_seconds(weights.sum), best_seconds(lambda: read_stream(weights)))
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    multiply = best_seconds(lambda: square @ square.T)
    return Ceilings(
        torch.cuda.get_device_name(), weights.nbytes / read, 2 * 8192**3 / multiply, matmul_bytes=2
    )


if __name__ == "__main__":
    print(json.dumps(asdict(measure_ceilings("cuda" if sys.argv[1] == "cuda" else "cpu"))))
