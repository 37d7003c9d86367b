"""Mamba-2's gated RMSNorm, which normalises each group of heads apart."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.gates import silu


def gated_group_norm_reference(y: Tensor, z: Tensor, norm: Norm, group_size: int) -> Tensor:
    """Return the RMSNorm of y * silu(z) within each group of columns. It may overwrite `y`."""
    # In float64, so that the result does not depend on how PyTorch divides the batch.
    groups = (y * torch.nn.functional.silu(z.double())).unflatten(1, (-1, group_size))
    normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.eps)
    return (normed.flatten(1) * norm.weight).to(y.dtype)


@jit
def _gated_group_norm(
    y: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    Z_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program normalises one group of one token, in place."""
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    column, mask = tl.program_id(1) * GROUP_SIZE + n, n < GROUP_SIZE
    gamma = tl.load(norm_weight + column, mask, 0.0).to(tl.float32)
    pdl_wait(HOPPER)
    gate = tl.load(z + token * Z_STRIDE + column, mask, 0.0).to(tl.float32)
    gated = tl.load(y + token * WIDTH + column, mask, 0.0).to(tl.float32) * silu(gate)
    tl.store(
        y + token * WIDTH + column, gated * tl.rsqrt(tl.sum(gated * gated) / GROUP_SIZE + eps) * gamma, mask
    )


def gated_group_norm_triton(y: Tensor, z: Tensor, norm: Norm, group_size: int) -> Tensor:
    (num_tokens, width), block_n = y.shape, power_of_two(group_size)
    launch(
        _gated_group_norm,
        (num_tokens, width // group_size),
        y=y,
        z=z,
        Z_STRIDE=z.stride(0),
        norm_weight=norm.weight,
        eps=norm.eps,
        WIDTH=width,
        GROUP_SIZE=group_size,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 8),
    )
    return y
