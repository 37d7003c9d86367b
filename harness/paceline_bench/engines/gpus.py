"""Reads NVIDIA GPUs through NVML, which takes none of their memory."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml


@dataclass(frozen=True)
class Device:
    """A GPU, or a MIG instance of one. A counter that it lacks reads NaN."""

    index: int | None
    """None for a MIG instance."""
    uuid: str
    name: str
    handle: Any

    def _read(self, query: Callable[[Any], float]) -> float:
        try:
            return query(self.handle)
        except pynvml.NVMLError:
            return float("nan")

    def total_mib(self) -> float:
        return self._read(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**20)

    def used_mib(self) -> float:
        return self._read(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**20)

    def utilization(self) -> float:
        return self._read(lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)

    def joules(self) -> float:
        return self._read(lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    def process_ids(self) -> set[int]:
        """Return the processes that compute on it, by their ids in the host's PID namespace."""
        try:
            return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)}
        except pynvml.NVMLError:
            return set()


def _device(index: int | None, handle: Any) -> Device:
    return Device(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), handle)


@cache
def _all_gpus() -> list[Device]:
    try:
        pynvml.nvmlInit()
        indices = range(pynvml.nvmlDeviceGetCount())
        return [_device(index, pynvml.nvmlDeviceGetHandleByIndex(index)) for index in indices]
    except pynvml.NVMLError:
        return []


def _devices_named(name: str) -> list[Device]:
    """Return the devices that one entry of CUDA_VISIBLE_DEVICES stands for."""
    if not (name.startswith("MIG-") and _all_gpus()):
        return [gpu for gpu in _all_gpus() if name == str(gpu.index) or gpu.uuid.startswith(name)]
    try:
        return [_device(None, pynvml.nvmlDeviceGetHandleByUUID(name))]
    except pynvml.NVMLError:
        return []


def visible_gpus(env: Mapping[str, str] | None = None) -> list[Device]:
    """Return the GPUs that a process would see with `env` added to this environment."""
    chosen = {**os.environ, **(env or {})}.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return _all_gpus()
    names = filter(None, map(str.strip, chosen.split(",")))
    return [gpu for name in names for gpu in _devices_named(name)]


def driver_version() -> str | None:
    return pynvml.nvmlSystemGetDriverVersion() if _all_gpus() else None
