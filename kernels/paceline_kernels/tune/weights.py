"""Random weights in any format that the kernels read, to time them on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.launch import ceil_div
from paceline_kernels.quant.layout import BYTE_TYPES, NIBBLE_LEVELS, Levels, Quantized, Weight
from paceline_kernels.quant.repack import TILE, Repacked, repack, should_repack

WEIGHT_STD = 0.02
_BYTE_STD = 32  # of the levels of 8-bit codes


def normal(*shape: int, device: torch.device, std: float = 1.0) -> Tensor:
    """Return random values in the device's usual type. Not zeros, which a GPU multiplies faster."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    values = torch.empty(shape, dtype=dtype, device=device)
    return values if values.is_meta else values.normal_(std=std)


class WeightFormat(NamedTuple):
    """All that decides how fast a weight of a given shape is multiplied. The fields are `Quantized`'s."""

    levels: Levels | None = None  # None is 16-bit floats
    group: int | None = None  # None gives each output one scale
    scale_dtype: torch.dtype = torch.bfloat16
    has_offsets: bool = False
    quantize_activations: bool = False
    may_repack: bool = True  # an offloaded weight, for one, stays as it was unpacked

    @classmethod
    def of(cls, weight: Weight | Repacked) -> "WeightFormat":
        if isinstance(weight, Tensor):
            return cls()
        if isinstance(weight, Repacked):
            return cls(weight.levels, TILE // weight.groups_per_tile, has_offsets=weight.has_offsets)
        has_offsets = weight.offsets is not None
        w8a8 = weight.quantize_activations
        return cls(weight.levels, weight.group, weight.scales.dtype, has_offsets, w8a8, may_repack=False)

    def num_bytes(self, *shape: int) -> int:
        """Return the size of the codes alone."""
        bits = 16 if self.levels is None else 4 if self.levels in NIBBLE_LEVELS else 8
        return math.prod(shape) * bits // 8

    def random(self, *shape: int, device: torch.device) -> Weight:
        """Return a matrix or a stack of them, as a checkpoint's is unpacked."""
        if self.levels is None:
            return normal(*shape, device=device, std=WEIGHT_STD)
        *rows, k = shape
        if self.levels in NIBBLE_LEVELS:
            codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
            level_std = math.hypot(*NIBBLE_LEVELS[self.levels]) / 4
        else:
            dtype, largest = BYTE_TYPES[self.levels]
            codes = normal(*shape, device=device, std=_BYTE_STD).clamp_(-largest, largest).to(dtype)
            level_std = _BYTE_STD
        group = self.group or k
        scales, row_scales = torch.rand(*rows, ceil_div(k, group), device=device) + 0.5, None
        if self.scale_dtype.itemsize == 1:  # NVFP4's two levels
            row_scales = torch.full((*rows, 1), WEIGHT_STD / level_std, device=device)
        else:
            scales *= WEIGHT_STD / level_std
        scales = scales.to(self.scale_dtype)
        offsets = scales / 2 if self.has_offsets else None
        return Quantized(self.levels, codes, scales, group, offsets, self.quantize_activations, row_scales)

    def as_served(self, weight: Weight) -> Weight | Repacked:
        """Return a weight as the engine holds it here: on Hopper, 4 bits and FP8 experts are repacked."""
        if self.may_repack and isinstance(weight, Quantized) and should_repack(weight, torch.bfloat16):
            return repack(weight, torch.bfloat16)
        return weight


PLAIN = WeightFormat()
FP8 = WeightFormat("fp8", scale_dtype=torch.float32, quantize_activations=True)
BLOCK_FP8 = FP8._replace(group=128)
INT4 = WeightFormat("int4", group=128)
MXFP4 = WeightFormat("fp4", group=32)
