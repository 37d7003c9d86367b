"""Launching kernels, and compiling them without running them."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@cache
def is_hopper() -> bool:
    """Whether kernels may use dependent launch and bulk prefetch."""
    if INTERPRETED:
        return False
    from triton.runtime import driver

    return driver.active.get_current_target().arch >= 90


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel. On Hopper it starts while its predecessor drains; see `pdl_wait`."""
    hopper = is_hopper()
    compiled = _compiled.get()
    result = kernel.run(
        *args, grid=grid, warmup=compiled is not None, HOPPER=hopper, launch_pdl=hopper, **options
    )
    if compiled is not None:
        compiled.append(result)


@cache
def arrival_counters(device: torch.device) -> torch.Tensor:
    """Counters by which the last of several programs learns that it must merge. It zeroes them again."""
    return torch.zeros(1 << 16, dtype=torch.int32, device=device)


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Compile the kernels launched inside, and run none. Yields what was compiled."""
    compiled: list[Any] = []
    token = _compiled.set(compiled)
    try:
        yield compiled
    finally:
        _compiled.reset(token)


@contextmanager
def compile_in_background() -> Iterator[None]:
    """Like `compile_only`, on several threads. The kernels are loaded and ready on leaving."""
    from triton import AsyncCompileMode
    from triton.runtime import driver

    device = torch.cuda.current_device()
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as threads:
        with AsyncCompileMode(threads), compile_only() as compiled:
            yield
        kernels = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in compiled}
        # Triton 3.6 builds each launcher with the C compiler, and keeps it on disk. It imports them all
        # under one module name, so one that was imported beside another may be that other: drop these.
        list(threads.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        _ = kernel.run  # reading it loads the kernel and its launcher


def pretend_gpu(architecture: int) -> None:
    """Make this process compile for a GPU that it does not have, such as 90 for an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    class AbsentGpu:
        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", architecture, 32)

        def get_current_device(self) -> int:
            return architecture  # Triton keeps one cache a device

        def get_current_stream(self, device: int) -> int:
            return 0

    driver.set_active(AbsentGpu())
    is_hopper.cache_clear()
