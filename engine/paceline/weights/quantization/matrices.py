"""Making, joining and keeping quantised matrices."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from paceline_kernels.quant.layout import Quantized, Weight, dequantize, quantize

PIECE_VALUES = 1 << 25  # converted at a time, which bounds the float32 temporaries
CPU_PIECE_VALUES = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Reordered(Quantized):
    """Its columns were sorted into groups, so it multiplies `x[:, order]`."""

    order: Tensor


@dataclass(frozen=True)
class Rounding:
    """How to quantise a matrix as it loads."""

    levels: Literal["fp8", "int8", "int4"]
    group: int | None = None  # the most inputs that share a scale
    rounds_inputs: bool = False
    only_experts: bool = False

    def __call__(self, values: Tensor) -> Weight:
        if values.shape[-1] % (32 if self.levels == "int4" else 16):  # the GPU's kernels read whole 16 bytes
            return values
        group = self.group
        while group and group > 32 and values.shape[-1] % group:
            group //= 2
        pieces = values.flatten(0, -2).split(_piece_rows(values))
        rows = combine([quantize(piece, self.levels, group) for piece in pieces], torch.cat)
        weight = rows.map(lambda part: part.unflatten(0, values.shape[:-1]))
        return replace(weight, rounds_inputs=self.rounds_inputs)


def alike(parts: Sequence[Weight]) -> bool:
    """Whether they can be rows of one matrix."""

    def layout(part: Weight) -> object:
        if isinstance(part, Tensor):
            return None
        order = part.order.tolist() if isinstance(part, Reordered) else None
        return part.levels, part.group, part.offsets is None, part.rounds_inputs, order

    first = layout(parts[0])
    return all(layout(part) == first for part in parts[1:])


def combine(parts: Sequence[Quantized], join: Callable[[list[Tensor]], Tensor]) -> Quantized:
    first, offsets = parts[0], [part.offsets for part in parts if part.offsets is not None]
    codes = join([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
    scales = join([part.scales for part in parts])
    return replace(first, codes=codes, scales=scales, offsets=join(offsets) if offsets else None)


def joined(parts: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """Join parts that are `alike`."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    return combine(quantized, join) if quantized else join([p for p in parts if isinstance(p, Tensor)])


def alternate(parts: list[Tensor]) -> Tensor:
    """Interleave the rows of matrices, or the elements of vectors."""
    rows = max(parts[0].ndim - 2, 0)
    return torch.stack(parts, rows + 1).flatten(rows, rows + 1)


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values of a matrix, with its columns in the model's order."""
    if isinstance(weight, Tensor):
        return weight
    values, step = weight.codes.new_empty(weight.shape, dtype=dtype), _piece_rows(weight.codes)
    columns = weight.order if isinstance(weight, Reordered) else slice(None)
    for start in range(0, len(values), step):
        values[start : start + step, columns] = dequantize(weight[start : start + step], dtype)
    return values


def kept(weight: Weight) -> Weight:
    """Copy a quantised weight away from the temporaries that made it, so that they can be released."""
    if isinstance(weight, Tensor):
        return weight

    def copy(part: Tensor) -> Tensor:
        # PyTorch gives each stream its own blocks. No work ever runs on this one.
        with torch.cuda.stream(_weights_stream()) if part.is_cuda else nullcontext():
            home = torch.empty(part.shape, dtype=part.dtype, device=part.device)
        return home.copy_(part)

    return weight.map(copy)


@cache
def _weights_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _piece_rows(matrix: Tensor) -> int:
    values = matrix.numel() if matrix.is_meta else CPU_PIECE_VALUES if matrix.is_cpu else PIECE_VALUES
    return max(values // matrix.shape[-1], 1)
