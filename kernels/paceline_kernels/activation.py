"""Gated activations (SwiGLU, GeGLU). Gate and up columns alternate, so a GEMM's tile holds whole pairs."""

from __future__ import annotations

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

# "clamped_silu" is gpt-oss's: a steeper SiLU, with the gate and the up value clamped.
Activation = Literal["silu", "gelu_tanh", "clamped_silu"]


def gated_activation_reference(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x[:, 0::2].float(), x[:, 1::2].float()
    if activation == "clamped_silu":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return (gate * (1.702 * gate).sigmoid() * up).to(x.dtype)
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(x.dtype)


@jit
def gate_pairs(pairs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return activation(gate) * up for a last dimension of (gate, up). Each kind is x * sigmoid(f(x))."""
    gate, up = tl.split(pairs)
    if ACTIVATION == "silu":
        logit = gate
    elif ACTIVATION == "gelu_tanh":
        logit = 1.5957691216 * gate * (1 + 0.044715 * gate * gate)
    else:
        gate, up = tl.minimum(gate, 7.0), tl.clamp(up, -7.0, 7.0) + 1
        logit = 1.702 * gate
    return gate * tl.sigmoid(logit) * up


@jit
def _gated_activation(
    x: tl.tensor,
    out: tl.tensor,
    out_width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program turns 2 * BLOCK_N columns of one token into BLOCK_N. It follows a GEMM that cuBLAS ran."""
    token, n_start = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N
    source, target = 2 * n_start + tl.arange(0, 2 * BLOCK_N), n_start + tl.arange(0, BLOCK_N)
    pdl_wait(HOPPER)
    pairs = tl.load(x + token * 2 * out_width + source, source < 2 * out_width, eviction_policy="evict_first")
    gated = gate_pairs(pairs.to(tl.float32).reshape(BLOCK_N, 2), ACTIVATION)
    tl.store(out + token * out_width + target, gated, target < out_width)


def gated_activation_triton(x: Tensor, activation: Activation) -> Tensor:
    num_tokens, out_width, block_n = x.shape[0], x.shape[1] // 2, 1024
    out = x.new_empty(num_tokens, out_width)
    grid = ceil_div(out_width, block_n), num_tokens
    launch(_gated_activation, grid, x=x, out=out, out_width=out_width, ACTIVATION=activation, BLOCK_N=block_n)
    return out
