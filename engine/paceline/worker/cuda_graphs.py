"""CUDA graphs, and the sizes that steps are padded to."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")

# A larger step keeps the device busy for longer than the host needs to launch its kernels.
MOST_GRAPH_TOKENS = 2048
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


def graph_sizes(most: int) -> list[int]:
    most = min(most, MOST_GRAPH_TOKENS)
    return [*(size for size in SIZES if size < most), most]


class GraphRecorder:
    """Its graphs share their working memory, so a result lasts only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, work: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronise and empty the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            result = work()
            graph.capture_end()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
