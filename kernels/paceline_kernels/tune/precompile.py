"""Compiling takes most of a tuning run, so fill Triton's cache on every core first."""

import multiprocessing
from collections.abc import Callable

from paceline_kernels.gpu import Gpu, pretend_gpu
from paceline_kernels.launch import compile_only


def _compile(launch: Callable[[], None]) -> None:
    with compile_only():
        launch()


def precompile(launches: list[Callable[[], None]], gpu: Gpu) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(initializer=pretend_gpu, initargs=(gpu,)) as pool:
        pool.map(_compile, launches, chunksize=1)
