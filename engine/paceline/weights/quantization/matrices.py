"""Operations on weight matrices that may be quantised: fusing several into one, and dequantisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline_kernels.quant.layout import Quantized, Weight, dequantize

# How many values are converted at a time, which bounds the float32 temporaries.
GPU_CHUNK_VALUES = 1 << 25
CPU_CHUNK_VALUES = 1 << 19

Join = Callable[[list[Tensor]], Tensor]  # torch.cat, torch.stack or interleave_rows


@dataclass(frozen=True, kw_only=True)
class ActOrderWeight(Quantized):
    """A GPTQ act-order matrix, with its columns sorted by group. It multiplies `x[:, order]`, not `x`."""

    order: Tensor


def have_same_layout(weights: Sequence[Weight]) -> bool:
    """Return whether the weights are quantised alike, so that they can be rows of one matrix."""

    def layout(weight: Weight) -> object:
        if isinstance(weight, Tensor):
            return None
        order = weight.order.tolist() if isinstance(weight, ActOrderWeight) else None
        absent = weight.offsets is None, weight.row_scales is None
        return weight.levels, weight.group, absent, weight.quantize_activations, order

    first = layout(weights[0])
    return all(layout(weight) == first for weight in weights[1:])


def join_quantized(weights: Sequence[Quantized], join: Join) -> Quantized:
    """Apply `join` to each of the tensors of weights that have the same layout."""

    def join_field(name: str) -> Any:
        tensors = [getattr(weight, name) for weight in weights]
        if tensors[0] is None:
            return None
        if tensors[0].itemsize == 1:  # not every operation is implemented for FP8
            return join([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)
        return join(tensors)

    return replace(
        weights[0], **{name: join_field(name) for name in ("codes", "scales", "offsets", "row_scales")}
    )


def join_weights(weights: Sequence[Weight], join: Join) -> Weight:
    """Join weights that have the same layout, whether that is quantised or not."""
    if quantized := [weight for weight in weights if isinstance(weight, Quantized)]:
        return join_quantized(quantized, join)
    return join([weight for weight in weights if isinstance(weight, Tensor)])


def interleave_rows(tensors: list[Tensor]) -> Tensor:
    """Interleave the rows of matrices or of stacks of matrices, or the elements of vectors."""
    row_axis = max(tensors[0].ndim - 2, 0)
    return torch.stack(tensors, row_axis + 1).flatten(row_axis, row_axis + 1)


def dequantize_weight(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return a matrix's values, with any act-order undone. An unquantised matrix is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    values = weight.codes.new_empty(weight.shape, dtype=dtype)
    columns = weight.order if isinstance(weight, ActOrderWeight) else slice(None)
    step = rows_per_chunk(weight.codes)
    for start in range(0, len(values), step):
        values[start : start + step, columns] = dequantize(weight[start : start + step], dtype)
    return values


def rows_per_chunk(matrix: Tensor) -> int:
    if matrix.is_meta:  # it takes no memory, so one chunk will do
        return matrix.numel() // matrix.shape[-1]
    values = CPU_CHUNK_VALUES if matrix.is_cpu else GPU_CHUNK_VALUES
    return max(values // matrix.shape[-1], 1)
