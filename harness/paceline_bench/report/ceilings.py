"""What this machine allows: how fast its memory is read, and how fast it multiplies matrices."""

import json
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from paceline_bench.runner.provenance import usable_cores

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Ceilings:
    name: str
    bytes_per_s: float  # a read-only stream, as weights are read; a copy is slower
    flops_per_s: float
    matmul_bytes: int  # the width of the numbers that were multiplied
    disturbed: bool = False  # other programs held the cores, so the true ceilings are higher


def measure_ceilings(device: Device) -> Ceilings:
    """Measures in this process: a second or two on a CPU, without torch; a few seconds on a GPU."""
    return _measure_gpu() if device == "cuda" else _measure_cpu()


def measure_in_subprocess(device: Device) -> Ceilings:
    """Leaves no CUDA context in the caller."""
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
    """With threads of our own and with those of the BLAS, since either may be held back."""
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

    from paceline_bench.report.read_stream import read_stream

    def best_seconds(work: Callable[[], object], calls: int = 4) -> float:
        def burst() -> None:
            for _ in range(calls):
                work()
            torch.cuda.synchronize()

        return _best_seconds(burst, 6) / calls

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
