"""RMSNorm: alone, or before a residual addition, as Gemma's sandwich norm."""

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


def rms_norm_reference(x: Tensor, norm: Norm) -> Tensor:
    """Normalise the last dimension."""
    x32 = x.float()
    return (x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).to(x.dtype)


@jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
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
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps) * gamma, mask)


def rms_norm_triton(x: Tensor, norm: Norm) -> Tensor:
    num_tokens, hidden_size = x.shape
    out, block_n = torch.empty_like(x), power_of_two(hidden_size)
    launch(
        _rms_norm,
        (num_tokens,),
        x=x,
        out=out,
        weight=norm.weight,
        eps=norm.eps,
        HIDDEN_SIZE=hidden_size,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 8),
    )
    return out


class ParallelBranch(NamedTuple):
    """A second layer's output beside `x`. Each has its own norm, and their sum takes the place of `x`."""

    output: Tensor
    norm: Norm
    x_norm: Norm


def sandwich_norm_reference(
    x: Tensor,
    norm: Norm,
    residual: Tensor,
    scale: Tensor | None = None,
    branch: ParallelBranch | None = None,
    next_norm: Norm | None = None,
) -> Tensor:
    """Set `residual` to `(residual + norm(x)) * scale`. Return it, or `next_norm` of it if that is given.

    `scale` has one element. All the norms have the same epsilon.
    """
    x = x.float()
    if branch:
        x = rms_norm_reference(x, branch.x_norm) + rms_norm_reference(branch.output.float(), branch.norm)
    total = residual + rms_norm_reference(x, norm)
    residual.copy_(total if scale is None else total * scale)
    return rms_norm_reference(residual, next_norm) if next_norm else residual


@jit
def _normalized(values: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / SIZE + eps)


@jit
def _sandwich_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    branch: tl.tensor,
    branch_weight: tl.tensor,
    x_weight: tl.tensor,
    next_weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program takes one token through every norm, holding it whole in registers."""
    n = tl.arange(0, BLOCK_N)
    mask = n < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + n
    gamma = tl.load(weight + n, mask, 0.0)
    if branch is not None:
        branch_gamma, x_gamma = tl.load(branch_weight + n, mask, 0.0), tl.load(x_weight + n, mask, 0.0)
    if next_weight is not None:
        next_gamma = tl.load(next_weight + n, mask, 0.0)
    if scale is not None:
        factor = tl.load(scale)
    pdl_wait(HOPPER)
    values, stream = tl.load(x + offsets, mask, 0.0), tl.load(residual + offsets, mask, 0.0)
    if branch is not None:
        beside = _normalized(tl.load(branch + offsets, mask, 0.0), eps, HIDDEN_SIZE) * branch_gamma
        values = _normalized(values, eps, HIDDEN_SIZE) * x_gamma + beside
    total = stream + _normalized(values, eps, HIDDEN_SIZE) * gamma
    if scale is not None:
        total *= factor
    stream = total.to(stream.dtype)
    tl.store(residual + offsets, stream, mask)
    if next_weight is not None:
        tl.store(out + offsets, _normalized(stream, eps, HIDDEN_SIZE) * next_gamma, mask)


def sandwich_norm_triton(
    x: Tensor,
    norm: Norm,
    residual: Tensor,
    scale: Tensor | None = None,
    branch: ParallelBranch | None = None,
    next_norm: Norm | None = None,
) -> Tensor:
    num_tokens, hidden_size = x.shape
    out, block_n = torch.empty_like(x) if next_norm else None, power_of_two(hidden_size)
    launch(
        _sandwich_norm,
        (num_tokens,),
        # Inputs and outputs.
        x=x,
        branch=branch and branch.output,
        residual=residual,
        out=out,
        # Weights.
        weight=norm.weight,
        branch_weight=branch and branch.norm.weight,
        x_weight=branch and branch.x_norm.weight,
        next_weight=next_norm and next_norm.weight,
        scale=scale,
        eps=norm.eps,
        # Shape and tiling.
        HIDDEN_SIZE=hidden_size,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 16),
    )
    return residual if out is None else out
