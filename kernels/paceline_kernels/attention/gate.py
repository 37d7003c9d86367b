"""Gate attention's output, as Qwen3.5 does before its output projection."""

from __future__ import annotations

from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

BLOCK_N = 1024


def sigmoid_gate_reference(x: Tensor, gate: Tensor) -> Tensor:
    """Multiply `x`, [tokens, heads * head size], by the sigmoid of `gate`, [tokens, heads, head size].

    `x` is contiguous and may be overwritten. Only the last dimension of `gate` must be contiguous.
    """
    # In float32, PyTorch rounds the last few elements otherwise than the rest, which breaks batch invariance.
    return (x * gate.double().sigmoid().float().flatten(1)).to(x.dtype)


@jit
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program gates BLOCK_N elements of one token, in place."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(HOPPER)
    logits = tl.load(
        gate + token * token_stride + n // HEAD_SIZE * head_stride + n % HEAD_SIZE, n < WIDTH, 0.0
    )
    values = x + token * WIDTH + n
    tl.store(values, tl.load(values, n < WIDTH, 0.0) * tl.sigmoid(logits.to(tl.float32)), n < WIDTH)


def sigmoid_gate_triton(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, width = x.shape
    launch(
        _sigmoid_gate,
        (num_tokens, ceil_div(width, BLOCK_N)),
        x=x,
        gate=gate,
        token_stride=gate.stride(0),
        head_stride=gate.stride(1),
        WIDTH=width,
        HEAD_SIZE=gate.shape[2],
        BLOCK_N=BLOCK_N,
    )
    return x
