"""The properties of the GPU that decide which instructions and tiles the kernels use."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Gpu(NamedTuple):
    architecture: int  # the compute capability without its dot: 80 for an A100, 90 for an H100 or H200
    num_sms: int
    shared_memory: int  # the most bytes that one program may use
    name: str = ""  # the card's, such as "NVIDIA H200"


A100 = Gpu(architecture=80, num_sms=108, shared_memory=163 << 10)
L4 = Gpu(architecture=89, num_sms=58, shared_memory=99 << 10)
H100 = Gpu(architecture=90, num_sms=132, shared_memory=227 << 10)

_pretended: Gpu | None = None


@cache
def current_gpu() -> Gpu:
    """Describe this process's GPU. Triton's interpreter, and a machine with no GPU, count as an A100."""
    if _pretended:
        return _pretended
    if INTERPRETED or not torch.cuda.is_available():
        return A100
    device: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(
        architecture=10 * device.major + device.minor,
        num_sms=device.multi_processor_count,
        shared_memory=device.shared_memory_per_block_optin,
        name=device.name,
    )


def is_hopper() -> bool:
    """Return whether kernels may use programmatic dependent launch and bulk prefetch: Hopper or later."""
    return current_gpu().architecture >= 90


def pretend_gpu(gpu: Gpu) -> None:
    """Make this process choose tiles and compile for a GPU that it does not have. Call it before either."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    class AbsentDriver:
        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", gpu.architecture, 32)

        def get_current_device(self) -> int:
            return gpu.architecture  # Triton keeps one cache of kernels for each device

        def get_current_stream(self, device: int) -> int:
            return 0

    global _pretended
    _pretended = gpu
    current_gpu.cache_clear()
    driver.set_active(AbsentDriver())
