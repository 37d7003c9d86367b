"""A GPU kernel that only reads, which is all that bounds a step at batch 1."""

import torch
import triton
import triton.language as tl

BLOCK = 8192


@triton.jit
def _sum_blocks(values: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(values + block * BLOCK + tl.arange(0, BLOCK))))


def read_stream(values: torch.Tensor) -> torch.Tensor:
    """The sum of each whole block of `values`."""
    sums = values.new_empty(len(values) // BLOCK)
    _sum_blocks[(len(sums),)](values, sums, BLOCK, num_warps=8)
    return sums
