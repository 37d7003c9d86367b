"""LoRA expand: add B @ shrunk to an output tile that a kernel already holds, or to a stored output.

Tokens are not sorted by adapter. Instead the B matrices of all slots are treated as one matrix, whose columns
are (slot, rank) pairs, and a token's shrunk vector is zero under every slot but its own. A tile walks only
the columns from its lowest slot to its highest, BLOCK_R at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.gemm.epilogue import gemm_epilogue
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch


class ExpandArgs(NamedTuple):
    """What a kernel needs for the expand."""

    shrunk: Any  # [tokens, slices, rank]: each token times its own adapter's A
    lora_slots: Any  # [tokens]
    lora_b: Any
    output_slices: Any
    RANK: Any
    NUM_SLICES: Any
    BLOCK_R: Any  # (slot, rank) pairs in one step


@jit
def _load_b(lora: ExpandArgs, slots: tl.tensor, n: tl.tensor, step: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Load one step of B, [outputs, (slot, rank)], reading only the slots that one of the tokens uses."""
    r = step * lora.BLOCK_R + tl.arange(0, lora.BLOCK_R)[None, :]
    used = tl.max((slots[:, None] == r // lora.RANK).to(tl.int32), 0, keep_dims=True) > 0
    pointers = lora.lora_b + ((r // lora.RANK).to(tl.int64) * N + n[:, None]) * lora.RANK + r % lora.RANK
    return tl.load(pointers, tl.max_constancy(used, (1, 16)) & (n < N)[:, None], 0.0)


@jit
def preload_expand(lora: ExpandArgs, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tuple:
    """Load what `expand_into` needs that may be read before `pdl_wait`, for tokens `m` and outputs `n`."""
    slots = tl.load(lora.lora_slots + m, m < M, -1)
    first_step = tl.min(tl.where(slots < 0, 1 << 16, slots)) * lora.RANK // lora.BLOCK_R
    end_step = tl.cdiv((tl.max(slots) + 1) * lora.RANK, lora.BLOCK_R)
    slices = tl.load(lora.output_slices + n, n < N, -1)
    return slots, slices, first_step, end_step, _load_b(lora, slots, n, first_step, N)


@jit
def _expand_step(
    acc: tl.tensor,
    lora: ExpandArgs,
    slots: tl.tensor,
    slices: tl.tensor,
    b: tl.tensor,
    m: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    r = step * lora.BLOCK_R + tl.arange(0, lora.BLOCK_R)[None, :]
    is_own_slot = slots[:, None] == r // lora.RANK
    for index in tl.static_range(lora.NUM_SLICES):
        pointers = lora.shrunk + (m[:, None] * lora.NUM_SLICES + index) * lora.RANK + r % lora.RANK
        shrunk = tl.load(pointers, is_own_slot, 0.0)
        slice_b = tl.where((slices == index)[:, None], b, 0.0) if lora.NUM_SLICES > 1 else b
        acc = tl.dot(shrunk, slice_b.to(shrunk.dtype).T, acc, input_precision="ieee")
    return acc


@jit
def expand_into(
    acc: tl.tensor, lora: ExpandArgs, preloaded: tl.tuple, m: tl.tensor, n: tl.tensor, N: tl.tensor
) -> tl.tensor:
    """Return the tile `acc` plus each of its tokens' LoRA output."""
    slots, slices, first_step, end_step, first_b = preloaded
    acc = _expand_step(acc, lora, slots, slices, first_b, m, first_step)
    for step in tl.range(first_step + 1, end_step, num_stages=1):
        acc = _expand_step(acc, lora, slots, slices, _load_b(lora, slots, n, step, N), m, step)
    return acc


@jit(do_not_specialize=["M"])
def _lora_expand(
    y: tl.tensor,
    lora: ExpandArgs,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program loads a [BLOCK_M, BLOCK_N] tile of `y`, adds the expand, and applies any activation."""
    m_start, n_start = tl.program_id(1) * BLOCK_M, tl.program_id(0) * BLOCK_N
    m, n = m_start + tl.arange(0, BLOCK_M), n_start + tl.arange(0, BLOCK_N)
    preloaded = preload_expand(lora, m, n, M, N)
    pdl_wait(HOPPER)
    base = tl.load(y + m[:, None].to(tl.int64) * N + n[None, :], (m < M)[:, None] & (n < N)[None, :])
    acc = expand_into(base.to(tl.float32), lora, preloaded, m, n, N)
    gemm_epilogue(acc, None, None, out, m_start, n_start, M, N, out_width, ACTIVATION)


def lora_expand_triton(y: Tensor, lora: ExpandArgs, activation: Activation | None) -> Tensor:
    """Return activation(y + the expand). With no activation, `y` is changed in place."""
    m, n = y.shape
    block_m, block_n = 32, 64
    out = y.new_empty(m, activated_width(n, activation)) if activation else y
    launch(
        _lora_expand,
        (ceil_div(n, block_n), ceil_div(m, block_m)),
        y=y,
        lora=lora,
        out=out,
        out_width=out.shape[1],
        ACTIVATION=activation,
        M=m,
        N=n,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return out
