"""Divides the GPUs and cores among data-parallel replicas, through variables that PyTorch reads at start."""

import os
import subprocess
import sys

import psutil

from paceline.config import ConfigError, EngineConfig
from paceline.host import available_cores


def replica_environments(config: EngineConfig) -> list[dict[str, str]]:
    """Return the environment variables to set in each replica's process."""
    replicas, world_size = config.data_parallel_size, config.world_size
    if replicas == 1 or config.distributed_executor_backend == "ray":  # Ray hands out devices itself
        return [{}] * replicas
    threads = {"OMP_NUM_THREADS": str(max(_count_threads() // replicas, 1))}
    num_gpus = 0 if config.device == "cpu" else count_gpus()
    if not num_gpus and config.device != "cuda":
        return [threads] * replicas
    if num_gpus < replicas * world_size:
        raise ConfigError(
            f"data_parallel_size {replicas} needs {replicas * world_size} GPUs, "
            f"{world_size} for each replica, but PyTorch finds {num_gpus}"
        )
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(num_gpus)))).split(",")
    return [
        threads | {"CUDA_VISIBLE_DEVICES": ",".join(names[first : first + world_size])}
        for first in range(0, replicas * world_size, world_size)
    ]


def count_gpus() -> int:
    """Count the GPUs in a subprocess: one that has used CUDA can neither fork nor choose its devices."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command).split()[-1])


def _count_threads() -> int:
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(given)
    usable = available_cores()
    return min(usable, psutil.cpu_count(logical=False) or usable)
