"""The layout that every quantised format unpacks into: a weight is a level times a scale, plus an offset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

# The data type of the codes. A code's level is its value before scaling.
Levels = Literal["fp8", "int8", "int4", "fp4", "nf4"]

FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The quantiles of a normal distribution that QLoRA defines.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
# The sixteen levels of each 4-bit type.
NIBBLE_LEVELS: dict[Levels, tuple[float, ...]] = {
    "int4": tuple(map(float, range(-8, 8))),
    "fp4": (*FP4, *(-level for level in FP4)),
    "nf4": NF4,
}
# The dtype and the largest level of each 8-bit type.
BYTE_TYPES: dict[Levels, tuple[torch.dtype, float]] = {
    "fp8": (torch.float8_e4m3fn, 448),
    "int8": (torch.int8, 127),
}


@dataclass(frozen=True)
class Quantized:
    """A quantised matrix [outputs, inputs], or a stack of them. Every tensor is contiguous."""

    levels: Levels
    # Of the type in BYTE_TYPES, or uint8 pairs of indices into NIBBLE_LEVELS, the even input lower.
    codes: Tensor
    scales: Tensor  # [..., outputs, groups], of any float type
    group: int  # inputs that share a scale: all of them, or a power of two from 16. The last may be short
    offsets: Tensor | None = None  # like `scales`
    quantize_activations: bool = False  # W8A8: a GEMM may quantise each token's input to the same 8-bit type
    # [..., outputs, 1] in float32: NVFP4's second level of scales. `scales` are FP8 if and only if it is set.
    row_scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, width = self.codes.shape
        return (*leading, 2 * width if self.levels in NIBBLE_LEVELS else width)

    def map(self, change: Callable[[Tensor], Tensor]) -> Quantized:
        """Apply `change` to the codes, scales and offsets. It must leave their last dimension alone."""
        return replace(
            self,
            codes=change(self.codes),
            scales=change(self.scales),
            offsets=None if self.offsets is None else change(self.offsets),
            row_scales=None if self.row_scales is None else change(self.row_scales),
        )

    def with_single_scales(self) -> Quantized:
        """Return the same weights, with any `row_scales` multiplied into float32 `scales`."""
        if self.row_scales is None:
            return self
        return replace(self, scales=self.scales.float() * self.row_scales, row_scales=None)

    def __getitem__(self, index: int | slice | Tensor) -> Quantized:
        return self.map(lambda part: part[index])


Weight = Tensor | Quantized


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the weight as a plain tensor. This is the reference for every kernel that reads `Quantized`."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    weight = weight.with_single_scales()
    codes = weight.codes
    if weight.levels in NIBBLE_LEVELS:
        table = torch.tensor(NIBBLE_LEVELS[weight.levels], device=codes.device)
        codes = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]

    def per_column(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(weight.group, -1)[..., : codes.shape[-1]]

    values = codes.float() * per_column(weight.scales).float()
    return (values if weight.offsets is None else values + per_column(weight.offsets)).to(dtype)


def pack_nibbles(indices: Tensor) -> Tensor:
    """Pack 4-bit indices two to a byte, the even column in the lower half."""
    indices = indices.to(torch.uint8)
    return indices[..., 0::2] | indices[..., 1::2] << 4


def quantize(values: Tensor, levels: Literal["fp8", "int8", "int4"], group: int | None = None) -> Quantized:
    """Quantise to the nearest level. With no `group`, each row has one scale, and 8 bits are W8A8."""
    width = values.shape[-1]
    size = min(group or width, width)
    groups = F.pad(values.float(), (0, -width % size)).unflatten(-1, (-1, size))
    if levels == "int4":  # the largest magnitude takes the level -8, so that all sixteen are of use
        scales = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8).to(values.dtype)
        indices = (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7) + 8
        return Quantized(levels, pack_nibbles(indices.flatten(-2)[..., :width]), scales[..., 0], size)
    dtype, largest = BYTE_TYPES[levels]
    scales = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-12) / largest
    scaled = (groups / scales).flatten(-2)[..., :width].clamp(-largest, largest)
    codes = (scaled.round_() if levels == "int8" else scaled).to(dtype)
    return Quantized(levels, codes, scales[..., 0], size, quantize_activations=group is None)
