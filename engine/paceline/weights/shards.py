"""Which part of a model one worker holds under tensor, expert and pipeline parallelism.

A layer calls `shard.split(size)` for each dimension that the tensor-parallel ranks divide, and asks its
`Source` for tensors of that shape. The stored tensor is checked against the full shape, and only this
rank's slice of it is loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

# Under tensor parallelism, a rank's part of a quantisation group must be a multiple of this many inputs.
MIN_GROUP_SIZE = 16


@dataclass(frozen=True)
class ShardedDim:
    """A dimension of a stored tensor, of which this rank holds only some index ranges."""

    full_size: int
    ranges: tuple[range, ...]  # more than one in a fused tensor, such as queries, keys and values

    def __mul__(self, factor: int) -> "ShardedDim":
        """Replace each index by `factor` consecutive ones, as from heads to their rows."""
        ranges = tuple(range(part.start * factor, part.stop * factor) for part in self.ranges)
        return ShardedDim(self.full_size * factor, ranges)

    def __floordiv__(self, per_element: int) -> "Dim":
        """Return the dimension of a tensor that packs `per_element` indices into each element.

        If a range would begin or end inside an element, the result is the whole, unsharded dimension.
        """
        edges = [self.full_size, *(edge for part in self.ranges for edge in (part.start, part.stop))]
        if any(edge % per_element for edge in edges):
            return -(-self.full_size // per_element)
        ranges = tuple(range(part.start // per_element, part.stop // per_element) for part in self.ranges)
        return ShardedDim(self.full_size // per_element, ranges)


Dim: TypeAlias = int | ShardedDim  # an int is a dimension that every rank holds whole


@dataclass(frozen=True)
class Shard:
    """One worker's place among the tensor-parallel (tp) ranks and the pipeline-parallel (pp) stages."""

    tp_rank: int = 0
    tp_size: int = 1
    tp_group: Any = None  # the ranks' process group. If it is None, no layer is split
    expert_parallel: bool = False  # each rank holds some whole experts, not a slice of every expert
    pp_rank: int = 0
    pp_size: int = 1

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def split(self, size: int) -> Dim:
        """Return this rank's equal part of a dimension.

        If there are fewer indices than ranks, as with KV heads, neighbouring ranks hold the same one.
        """
        if self.tp_group is None:
            return size
        start = size * self.tp_rank // self.tp_size
        return ShardedDim(size, (range(start, start + max(size // self.tp_size, 1)),))

    def split_with_overlap(self, size: int) -> Dim:
        """Split a dimension that the ranks need not divide, such as the vocabulary, into parts of one size.

        The last parts overlap those before them, so nothing needs padding.
        """
        if self.tp_group is None:
            return size
        part = -(-size // self.tp_size)
        start = min(part * self.tp_rank, size - part)
        return ShardedDim(size, (range(start, start + part),))

    def split_experts(self, num_experts: int, intermediate_size: int) -> tuple[Dim, Dim]:
        """Return the experts that this rank holds, and its part of each one's intermediate dimension."""
        if self.expert_parallel:
            return self.split(num_experts), intermediate_size
        return num_experts, self.split(intermediate_size)

    def stage_layers(self, num_layers: int) -> range:
        """Return this stage's layers. The last stage also computes logits, so it gets the fewest."""
        start, stop = (-(-num_layers * stage // self.pp_size) for stage in (self.pp_rank, self.pp_rank + 1))
        return range(start, stop)


def full_size(dim: Dim) -> int:
    """Return the dimension's size in the checkpoint."""
    return dim.full_size if isinstance(dim, ShardedDim) else dim


def local_size(dim: Dim) -> int:
    """Return the dimension's size on this rank."""
    return sum(map(len, _ranges(dim)))


def local_range(dim: Dim) -> range:
    """Return the indices that this rank holds, which must be consecutive."""
    (indices,) = _ranges(dim)
    return indices


def local_slice(dim: Dim) -> slice:
    indices = local_range(dim)
    return slice(indices.start, indices.stop)


def local_indices(dim: Dim) -> slice | Tensor:
    """Return what selects this rank's part of a dimension, which may be that of a fused tensor."""
    return local_slice(dim) if len(_ranges(dim)) == 1 else shard_tensor(torch.arange(full_size(dim)), [dim])


def concatenated(*dims: Dim) -> Dim:
    """Return the dimension of a fused tensor that stores `dims` one after another."""
    ranges: list[range] = []
    offset = 0
    for dim in dims:
        ranges += [range(offset + part.start, offset + part.stop) for part in _ranges(dim)]
        offset += full_size(dim)
    return ShardedDim(offset, tuple(ranges)) if any(isinstance(dim, ShardedDim) for dim in dims) else offset


def shard_tensor(stored: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Return this rank's part of a whole tensor. `shape` may leave out the last dimensions."""
    for axis, dim in enumerate(shape):
        if isinstance(dim, ShardedDim):
            parts = [stored.narrow(axis, part.start, len(part)) for part in dim.ranges]
            stored = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return stored


def _ranges(dim: Dim) -> tuple[range, ...]:
    return dim.ranges if isinstance(dim, ShardedDim) else (range(dim),)
