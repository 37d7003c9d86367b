"""The convolution of Gated DeltaNet's chunked form, which makes its queries, keys and values."""

from __future__ import annotations

from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.recurrent.gates import load_taps, silu, unit
from paceline_kernels.recurrent.pages import Layout, find_ring, ring_parts, step_arguments
from paceline_kernels.recurrent.state import RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import DeltaNetTiles


@jit
def _tap(taps: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Return one column of `taps` as a row."""
    return tl.sum(tl.where(tl.arange(0, taps.shape[1])[None, :] == INDEX, taps, 0.0), 1)[None, :]


@jit(do_not_specialize=["num_seqs", "first_ring"])
def _delta_net_conv(
    qkv: tl.tensor,
    mixed: tl.tensor,
    conv_weight: tl.tensor,
    rings: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    num_seqs: tl.tensor,
    first_ring: tl.tensor,
    BLOCK_T: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The causal convolution, SiLU and the L2 norms. One program takes BLOCK_T tokens of one head of `qkv`.

    Each tap is a load of the same tile, shifted. Taps that reach before a run read the state's history.
    """
    KEY_WIDTH: tl.constexpr = L.key_heads * L.key_size
    CONV_WIDTH: tl.constexpr = L.conv_width
    BLOCK_D: tl.constexpr = max(L.block_k, L.block_v)
    head = tl.program_id(0)
    part = tl.minimum(head // L.key_heads, 2)  # query, key or value
    value_head = tl.where(
        part == 2, head - 2 * L.key_heads, head % L.key_heads * (L.value_heads // L.key_heads)
    )
    first_column = tl.where(part == 2, 2 * KEY_WIDTH + value_head * L.value_size, head * L.key_size)
    size, channel = tl.where(part == 2, L.value_size, L.key_size), tl.arange(0, BLOCK_D)[None, :]
    column, in_head = first_column + channel, channel < size
    taps = load_taps(conv_weight, first_column, size, BLOCK_D, L)
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    real = token < tl.load(query_start_loc + num_seqs)
    slot = tl.load(request_slots + token, real, 0)
    pdl_wait(HOPPER)

    total = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    for back in tl.static_range(CONV_WIDTH):
        in_run = tl.load(request_slots + token - back, real & (token >= back), -1) == slot
        inputs = tl.load(qkv + (token - back).to(tl.int64) * L.qkv_stride + column, in_run & in_head, 0.0)
        total += inputs.to(tl.float32) * _tap(taps, CONV_WIDTH - 1 - back)
    if tl.max((real & ~in_run).to(tl.int32)) > 0:
        ring = find_ring(rings, block_table + slot * L.slot_stride, first_ring + value_head, L)
        history = ring_parts(ring, qkv.dtype.element_ty, L)[4] + part * L.key_size + channel
        position = tl.load(positions + token, real, 0)
        for back in tl.static_range(1, CONV_WIDTH):
            before_run = tl.load(request_slots + token - back, real & (token >= back), -1) != slot
            row = (position - back) % L.history_len * L.head_channels
            inputs = tl.load(history + row, before_run & (position >= back) & in_head, 0.0)
            total += inputs.to(tl.float32) * _tap(taps, CONV_WIDTH - 1 - back)

    total = silu(total)
    if part < 2:
        total = unit(total) * tl.where(part == 0, L.key_size**-0.5, 1.0)
    row_start = token.to(tl.int64) * (2 * KEY_WIDTH + L.value_heads * L.value_size)
    tl.store(mixed + row_start + column, total, real & in_head)


def convolve_prefill(
    qkv: Tensor,
    conv_weight: Tensor,
    layout: Layout,
    pages: StatePages,
    batch: RecurrentBatch,
    tiles: DeltaNetTiles,
) -> Tensor:
    mixed = qkv.new_empty(qkv.shape)
    launch(
        _delta_net_conv,
        (2 * layout.key_heads + layout.value_heads, ceil_div(len(qkv), tiles.conv_tokens)),
        qkv=qkv,
        mixed=mixed,
        conv_weight=conv_weight,
        **step_arguments(batch),
        block_table=batch.block_table,
        rings=pages.rings.pages,
        first_ring=pages.rings.first,
        BLOCK_T=tiles.conv_tokens,
        L=layout,
        num_warps=tiles.conv_warps,
    )
    return mixed
