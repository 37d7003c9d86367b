"""Between 16 bits and fewer: round a product's input to 8, or widen its weights for a library."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.gpu import INTERPRETED, is_hopper
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.dequantize import Scaling, kernel_operands, weights_of
from paceline_kernels.quant.layout import BYTES, Quantized, Weight


def rounds_inputs(weight: Weight) -> bool:
    if isinstance(weight, Tensor) or not weight.rounds_inputs or weight.offsets is not None:
        return False
    wide_groups = weight.group >= min(128, weight.shape[-1])
    return wide_groups and (weight.levels == "int8" or INTERPRETED or is_hopper())


@jit
def _round_rows(
    x: tl.tensor,
    gain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, factor = column < WIDTH, 1.0
    if gain is not None:
        gains = tl.load(gain + column, inside, 0.0).to(tl.float32)
    pdl_wait(HOPPER)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        values *= gains
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / LARGEST
    values *= 1 / scale
    if codes.dtype.element_ty.is_int():
        values = tl.floor(values + 0.5)
    tl.store(codes + row * WIDTH + column, values, inside)
    tl.store(scales + row, scale * factor)


def product_input(x: Tensor, norm: Norm | None, weight: Weight) -> tuple[Tensor, Tensor | None]:
    """norm(x) as the product with `weight` takes it, and each row's scale if it was rounded."""
    if isinstance(weight, Tensor) or not rounds_inputs(weight):
        return rms_norm_triton(x, norm) if norm else x, None
    (rows, width), (dtype, largest) = x.shape, BYTES[weight.levels]
    codes, scales = torch.empty_like(x, dtype=dtype), x.new_empty(rows, 1, dtype=torch.float32)
    (gain, eps), block = norm or (None, 0.0), power_of_two(width)
    warps = min(max(block // 512, 1), 16)
    launch(_round_rows, (rows,), x, gain, codes, scales, eps, width, largest, block, num_warps=warps)
    return codes, scales


@jit
def _dequantize(
    codes: tl.tensor,
    scaling: Scaling,
    out: tl.tensor,
    K: tl.constexpr,
    BK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    n, k = tl.program_id(0) * 16, tl.program_id(1) * BK
    row = (n + tl.arange(0, 16))[:, None].to(tl.int64)
    packed, column = (
        k // scaling.PACK + tl.arange(0, BK // scaling.PACK)[None, :],
        k + tl.arange(0, BK)[None, :],
    )
    inside = row <= scaling.last_row
    tile = tl.load(codes + row * (K // scaling.PACK) + packed, inside & (packed < K // scaling.PACK))
    pdl_wait(HOPPER)
    tl.store(
        out + row * K + column,
        weights_of(tile, scaling, n, k, out.dtype.element_ty, HOPPER),
        inside & (column < K),
    )


def dequantize_triton(weight: Quantized, dtype: torch.dtype) -> Tensor:
    (n, k), depth = weight.shape, 256
    out = weight.codes.new_empty(n, k, dtype=dtype)
    launch(_dequantize, (ceil_div(n, 16), ceil_div(k, depth)), *kernel_operands(weight), out, k, depth)
    return out
