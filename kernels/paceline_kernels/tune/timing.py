"""Time work on a GPU without the host's launch costs."""

import statistics
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch


@cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """Return a stream to capture on, and a graph that keeps one memory pool alive for all the others."""
    stream, pool_owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(pool_owner, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, pool_owner


def graph_seconds(work: Callable[[], object], for_seconds: float = 0.004) -> float:
    """Return the median time of `work` as a CUDA graph, replayed back to back for about `for_seconds`."""
    work()
    graph, (stream, pool_owner) = torch.cuda.CUDAGraph(), _capture_context()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool_owner.pool(), capture_error_mode="relaxed")
        try:
            work()
        finally:
            graph.capture_end()

    def replay(times: int) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1e3

    return replay(min(max(round(for_seconds / replay(1)), 3), 200))
