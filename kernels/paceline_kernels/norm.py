"""RMSNorm, after an optional residual addition."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two


class Norm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


def rms_norm_reference(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """Normalise the last dimension. With `residual`, add `x` to it in place and normalise the sum."""
    if residual is not None:
        x = residual.add_(x)
    x32 = x.float()
    return (x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).to(x.dtype)


@jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program normalises one token, which it holds whole in registers."""
    n = tl.arange(0, BLOCK_N)
    mask = n < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + n
    gamma = tl.load(weight + n, mask).to(tl.float32)
    pdl_wait(HOPPER)
    values = tl.load(x + offsets, mask, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0)
        tl.store(residual + offsets, values, mask)
    values = values.to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps) * gamma, mask)


def rms_norm_triton(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    num_tokens, hidden_size = x.shape
    out, block_n = torch.empty_like(x), power_of_two(hidden_size)
    launch(
        _rms_norm,
        (num_tokens,),
        x=x,
        residual=residual,
        out=out,
        weight=norm.weight,
        eps=norm.eps,
        HIDDEN_SIZE=hidden_size,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 8),
    )
    return out
