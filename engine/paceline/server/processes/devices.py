"""Shares the machine among replicas, through variables that PyTorch reads as it starts."""

import os
import subprocess
import sys

import psutil

from paceline.config import ConfigError, EngineConfig
from paceline.host import available_cores


def replica_environments(config: EngineConfig) -> list[dict[str, str]]:
    replicas, each = config.data_parallel_size, config.world_size
    if replicas == 1 or config.distributed_executor_backend == "ray":  # Ray hands out devices itself
        return [{}] * replicas
    threads = {"OMP_NUM_THREADS": str(max(_count_threads() // replicas, 1))}
    present = 0 if config.device == "cpu" else count_gpus()
    if not present and config.device != "cuda":
        return [threads] * replicas
    if present < replicas * each:
        raise ConfigError(
            f"data_parallel_size {replicas} needs {replicas * each} GPUs, {each} for each replica, "
            f"but PyTorch finds {present}"
        )
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(present)))).split(",")
    return [
        threads | {"CUDA_VISIBLE_DEVICES": ",".join(names[first : first + each])}
        for first in range(0, replicas * each, each)
    ]


def count_gpus() -> int:
    """Asks another process, as one that has touched CUDA can neither fork nor choose its devices."""
    asking = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(asking).split()[-1])


def _count_threads() -> int:
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(given)
    usable = available_cores()
    return min(usable, psutil.cpu_count(logical=False) or usable)
