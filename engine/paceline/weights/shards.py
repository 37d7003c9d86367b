"""Which part of a model one worker holds.

A layer asks for `shard.share(heads)` heads. The answer is a plain size to the layer, but a tensor that is
asked for in that size is cut from the stored one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.matrices import Reordered
from paceline_kernels.quant.layout import NIBBLES, Quantized

LEAST_GROUP = 16


class Share(int):
    """The size of some `runs` of a stored dimension. Products scale them, and a sum joins two."""

    runs: tuple[range, ...]
    whole: int

    def __new__(cls, whole: int, *runs: range) -> "Share":
        share = super().__new__(cls, sum(map(len, runs)))
        share.whole, share.runs = whole, runs
        return share

    def __mul__(self, factor: int) -> "Share":
        return Share(
            self.whole * factor, *(range(run.start * factor, run.stop * factor) for run in self.runs)
        )

    __rmul__ = __mul__

    def __floordiv__(self, packed: int) -> int:
        """Where a run would end inside an element, the whole dimension."""
        if any(edge % packed for run in self.runs for edge in (run.start, run.stop, self.whole)):
            return -(-self.whole // packed)
        return Share(self.whole // packed, *(range(r.start // packed, r.stop // packed) for r in self.runs))

    def __add__(self, other: int) -> int:
        if not isinstance(other, Share):
            return int(self) + other
        later = (range(self.whole + run.start, self.whole + run.stop) for run in other.runs)
        return Share(self.whole + other.whole, *self.runs, *later)


@dataclass(frozen=True)
class Shard:
    rank: int = 0  # among the workers that split each layer
    ranks: int = 1
    group: Any = None  # their process group; without one, no layer is split
    whole_experts: bool = False
    stage: int = 0
    stages: int = 1

    def share(self, size: int) -> int:
        """An equal part of `size`. Where that is less than the ranks, neighbours hold the same one."""
        if self.group is None:
            return size
        start = size * self.rank // self.ranks
        return Share(size, range(start, start + max(size // self.ranks, 1)))

    def covering(self, size: int) -> int:
        """Parts of one size, whatever `size` is: the last ones overlap those before them."""
        if self.group is None:
            return size
        part = -(-size // self.ranks)
        start = min(part * self.rank, size - part)
        return Share(size, range(start, start + part))

    def experts(self, count: int, inner: int) -> tuple[int, int]:
        """How many experts this worker holds, and how wide."""
        return (self.share(count), inner) if self.whole_experts else (count, self.share(inner))

    def layers(self, count: int) -> range:
        """The last stage also computes the logits, so it is the first to get a layer fewer."""
        return range(-(-count * self.stage // self.stages), -(-count * (self.stage + 1) // self.stages))

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1


@dataclass(frozen=True, kw_only=True)
class Scattered(Reordered):
    """Some of the sorted columns of a matrix. Their `order` points into the inputs of every rank."""


def whole(size: int) -> int:
    return size.whole if isinstance(size, Share) else size


def held_range(size: int) -> range:
    (run,) = size.runs if isinstance(size, Share) else [range(size)]
    return run


def held_slice(size: int) -> slice:
    run = held_range(size)
    return slice(run.start, run.stop)


def cut(stored: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if isinstance(size, Share):
            parts = [stored.narrow(dim, run.start, len(run)) for run in size.runs]
            stored = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
    return stored


def cut_quantized(stored: Quantized, shape: Sequence[int], name: str) -> Quantized:
    """Cut whatever the format has left whole."""
    *rows, inputs = shape

    def cut_rows(part: Tensor) -> Tensor:
        left = [
            size if found == whole(size) else found for size, found in zip(rows, part.shape, strict=False)
        ]
        return cut(part, left).contiguous()

    weight = stored.map(cut_rows)
    if not isinstance(inputs, Share):
        return weight
    run, one_group = held_range(inputs), weight.group >= inputs.whole
    # A group that two ranks share becomes smaller ones with the same scale.
    group = len(run) if one_group else gcd(weight.group, len(run))
    if group % LEAST_GROUP:
        raise ConfigError(
            f"{name} is quantised, so each rank needs a multiple of {LEAST_GROUP} of its {inputs.whole} "
            f"inputs, not {len(run)}; lower tensor_parallel_size"
        )
    groups = torch.arange(run.start, run.stop, group, device=weight.codes.device) // weight.group
    width = inputs // (2 if weight.levels in NIBBLES else 1)
    codes = weight.codes if weight.codes.shape[-1] == width else weight.codes[..., held_slice(width)]
    weight = replace(
        weight,
        codes=codes.contiguous(),
        scales=weight.scales[..., groups],
        offsets=None if weight.offsets is None else weight.offsets[..., groups],
        group=group,
    )
    if isinstance(weight, Reordered):
        return Scattered(**vars(replace(weight, order=weight.order[run.start : run.stop].clone())))
    return weight
