"""Capturing CUDA graphs, and the sizes that steps are padded to."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

# A larger step keeps the device busy for longer than the host needs to launch its kernels.
MAX_GRAPH_TOKENS = 2048
SIZES = (
    1,
    2,
    4,
    8,
    *range(16, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2049, 128),
)


def graph_sizes(largest: int) -> list[int]:
    largest = min(largest, MAX_GRAPH_TOKENS)
    return [*(size for size in SIZES if size < largest), largest]


class GraphCapturer:
    """Its graphs share one memory pool, so a result lasts only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Return a function that replays `work`."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronise and empty the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                result = work()
            finally:  # or a start that ran out of memory would leave the process unable to try again
                graph.capture_end()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


class PaddedGraphs(Generic[Result]):
    """A function of a batch size. Once captured, it replays the graph of the next size up."""

    def __init__(self, work: Callable[[int], Result]) -> None:
        self._work = work
        self._sizes: list[int] = []
        self._graphs: list[Callable[[], Result]] = []

    def capture(self, capturer: GraphCapturer, largest: int) -> None:
        self._sizes = graph_sizes(largest)
        # Largest first, so that the others fit in the memory that it frees.
        self._graphs = [capturer.capture(partial(self._work, size)) for size in reversed(self._sizes)][::-1]

    def __call__(self, size: int) -> Result:
        index = bisect_left(self._sizes, size)
        return self._graphs[index]() if index < len(self._graphs) else self._work(size)
