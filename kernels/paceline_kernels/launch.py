"""Launch Triton kernels, or compile them without running them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from paceline_kernels.gpu import is_hopper

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], *, pdl: bool = True, **arguments: Any) -> None:
    """Run a Triton kernel, with its arguments and Triton's launch options given by keyword.

    On Hopper it uses programmatic dependent launch (PDL), so it may start while earlier kernels still run:
    see `pdl_wait`. With `pdl=False` it is an ordinary launch, and so a full barrier: neither this kernel nor
    any later one starts until every earlier kernel has finished.
    """
    hopper = is_hopper()
    compiled = _compiled.get()
    result = kernel.run(
        grid=grid, warmup=compiled is not None, HOPPER=hopper, launch_pdl=hopper and pdl, **arguments
    )
    if compiled is not None:
        compiled.append(result)


def is_compile_only() -> bool:
    return _compiled.get() is not None


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Compile the kernels launched inside, and run none. Yields a list that gathers the compiled kernels."""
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
        # Triton 3.6 builds each launcher with the C compiler and caches it on disk, so do that in parallel.
        # It imports them all under one module name, so these may be mixed up: they are loaded again below.
        list(threads.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        _ = kernel.run  # reading it loads the kernel and its launcher
