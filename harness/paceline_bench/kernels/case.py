"""What a case of `bench kernels` consists of."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from paceline_bench.comparisons.rankings import REFERENCE

OURS = "paceline"
BARE_GEMM = "BLAS, GEMM alone"  # cuBLAS on a GPU; without the norm, activation, residual or quantisation


class Microbenchmark(NamedTuple):
    """One case's data, and the implementations that are timed on it."""

    implementations: dict[str, Callable[[int], Tensor]]  # each takes the index of a copy of the data
    num_copies: int  # enough that no cache can hold them all
    min_bytes: int  # what any implementation must read and write
    flops: int = 0
    overwritten: Tensor | None = None  # an input that the implementations change in place
    # Against the reference, which rounds to bfloat16 too.
    max_relative_error: float = 0.03
    # A reference that loops over experts or tokens in Python is run once, as the check, and is not timed.
    times_reference: bool = True
    checked_rows: slice = slice(None)  # those of the result that the reference computes


class Case(NamedTuple):
    kernel: str
    shape: str
    build: Callable[[], Microbenchmark]  # allocates the data, so only one case holds memory at a time

    @property
    def name(self) -> str:
        return f"{self.kernel}/{self.shape}"


def ours_and_reference(
    run: Callable[[Callable[..., Tensor], int], Tensor],
    ours: Callable[..., Tensor],
    reference: Callable[..., Tensor],
) -> dict[str, Callable[[int], Tensor]]:
    """Return both implementations of an operation. `run(operation, copy)` calls one on a copy of the data."""
    return {OURS: partial(run, ours), REFERENCE: partial(run, reference)}
