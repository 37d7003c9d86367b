"""Run tuning jobs: compile all their candidates on every core, and then time them one job after another."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress

from paceline_kernels.gpu import Gpu, pretend_gpu
from paceline_kernels.launch import compile_only
from paceline_kernels.tile_cache import Sections
from paceline_kernels.tune.search import UNUSABLE_TILE, TuningJob

MAX_COMPILERS = 32  # each is a process that imports torch


def run_jobs(jobs: list[TuningJob], gpu: Gpu, store: Callable[[Sections], None]) -> None:
    """Each job's tiles are stored as it ends, so an interrupted run keeps them."""
    precompile([launch for job in jobs for launch in job.launches], gpu)
    for number, job in enumerate(jobs, 1):
        print(f"\n[{number}/{len(jobs)}] {job.title}", flush=True)
        store(job.tune())


def precompile(launches: list[Callable[[], None]], gpu: Gpu) -> None:
    """Fill Triton's cache. Compiling takes most of a tuning run."""
    num_processes = min(len(os.sched_getaffinity(0)), MAX_COMPILERS)
    print(f"Compiling {len(launches)} candidates in {num_processes} processes", flush=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(num_processes, initializer=pretend_gpu, initargs=(gpu,)) as pool:
        pool.map(_compile, launches, chunksize=1)
        pool.close()
        pool.join()  # CUDA kernels compile on threads, which a process waits for as it ends


def _compile(launch: Callable[[], None]) -> None:
    with suppress(*UNUSABLE_TILE), compile_only():
        launch()
