"""An MLP's activations. Gate and up columns alternate, so a GEMM's tile holds whole pairs."""

from __future__ import annotations

from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

# "clamped_silu" is gpt-oss's: a steeper SiLU, with the gate and the up value clamped.
GatedActivation = Literal["silu", "gelu_tanh", "clamped_silu"]
Activation = Literal[GatedActivation, "relu2"]


def activation_id(activation: Activation | None) -> int:
    """Return the number by which the C and CUDA kernels know an activation."""
    return (None, *get_args(Activation)).index(activation)


def activated_width(width: int, activation: Activation | None) -> int:
    """Return how many of `width` columns the activation leaves: half of them, if it is gated."""
    return width if activation in (None, "relu2") else width // 2


def activation_reference(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu2":
        return x.float().relu().square().to(x.dtype)
    gate, up = x[:, 0::2].float(), x[:, 1::2].float()
    if activation == "clamped_silu":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return (gate * (1.702 * gate).sigmoid() * up).to(x.dtype)
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(x.dtype)


@jit
def _gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return activation(gate) * up. Each kind is x * sigmoid(f(x))."""
    if ACTIVATION == "silu":
        logit = gate
    elif ACTIVATION == "gelu_tanh":
        logit = 1.5957691216 * gate * (1 + 0.044715 * gate * gate)
    else:
        gate, up = tl.minimum(gate, 7.0), tl.clamp(up, -7.0, 7.0) + 1
        logit = 1.702 * gate
    return gate * tl.sigmoid(logit) * up


@jit
def activate(tile: tl.tensor, first_column: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Apply the activation, if any, to a float32 tile. Return the result, and its columns in the output."""
    BLOCK_N: tl.constexpr = tile.shape[1]
    if ACTIVATION is None or ACTIVATION == "relu2":
        result = tile if ACTIVATION is None else tl.maximum(tile, 0.0) * tile
        columns = first_column + tl.arange(0, BLOCK_N)
    else:
        gate, up = tl.split(tile.reshape(tile.shape[0], BLOCK_N // 2, 2))
        result = _gate(gate, up, ACTIVATION)
        columns = tl.multiple_of(first_column // 2, BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    return result, columns[None, :]


@jit
def _activation(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program takes BLOCK_N columns of one token. It follows a GEMM that cuBLAS ran."""
    token, n_start = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N
    n = n_start + tl.arange(0, BLOCK_N)[None, :]
    pdl_wait(HOPPER)
    values = tl.load(x + token * width + n, n < width, eviction_policy="evict_first")
    result, columns = activate(values.to(tl.float32), n_start, ACTIVATION)
    tl.store(out + token * out_width + columns, result, columns < out_width)


def activation_triton(x: Tensor, activation: Activation) -> Tensor:
    (num_tokens, width), block_n = x.shape, 2048
    out = x.new_empty(num_tokens, activated_width(width, activation))
    launch(
        _activation,
        (ceil_div(width, block_n), num_tokens),
        x=x,
        out=out,
        width=width,
        out_width=out.shape[1],
        ACTIVATION=activation,
        BLOCK_N=block_n,
    )
    return out
