"""RMSNorm, after an optional residual addition."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def rms_norm_reference(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """Normalise the last dimension. With `residual`, add `x` to it in place and normalise the sum."""
    if residual is not None:
        x = residual.add_(x)
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).to(x.dtype)


@jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside).to(tl.float32)
    pdl_wait(HOPPER)
    values = tl.load(x + at, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0)
        tl.store(residual + at, values, inside)
    values = values.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, inside)


def rms_norm_triton(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    out, block = torch.empty_like(x), power_of_two(width)
    warps = min(max(block // 512, 1), 8)
    launch(_rms_norm, (rows,), x, norm.weight, residual, out, norm.eps, width, block, num_warps=warps)
    return out
