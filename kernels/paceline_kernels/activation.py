"""Gated activation. Gate and up columns alternate, so that any tile of a product holds whole pairs."""

from __future__ import annotations

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

# The last is gpt-oss's: a steeper SiLU, with both halves clamped.
Activation = Literal["silu", "gelu_tanh", "clamped_silu"]


def gated_activation_reference(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x[:, 0::2].float(), x[:, 1::2].float()
    if activation == "clamped_silu":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return (gate * (1.702 * gate).sigmoid() * up).to(x.dtype)
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(x.dtype)


@jit
def gate_pairs(pairs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Reduce a last dimension of (gate, up) in float32."""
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
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, start = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK
    source, target = 2 * start + tl.arange(0, 2 * BLOCK), start + tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    pairs = tl.load(x + row * 2 * width + source, source < 2 * width, eviction_policy="evict_first")
    gated = gate_pairs(pairs.to(tl.float32).reshape(BLOCK, 2), ACTIVATION)
    tl.store(out + row * width + target, gated, target < width)


def gated_activation_triton(x: Tensor, activation: Activation) -> Tensor:
    rows, width, block = x.shape[0], x.shape[1] // 2, 1024
    out = x.new_empty(rows, width)
    launch(_gated_activation, (ceil_div(width, block), rows), x, out, width, activation, block)
    return out
