"""Mamba-2 after its convolution: the selective scan.

The scan is the delta rule without its correction, and keeps the same pages. C is the query, B the key and x
the value, and a group is a key head. For each head, with a state S of [head size, state size]:

    dt = clamp(softplus(dt + dt_bias))
    S = exp(-exp(A_log) * dt) * S + outer(dt * x, B)
    y = S C + D * x
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch
from paceline_kernels.recurrent.gates import softplus
from paceline_kernels.recurrent.pages import (
    Layout,
    advance,
    clear_padding,
    find_checkpoint,
    find_ring,
    load_snapshot_positions,
    replay,
    ring_parts,
    state_index_at,
    step_arguments,
    store_checkpoint,
)
from paceline_kernels.recurrent.reference import StateViews, add_token
from paceline_kernels.recurrent.state import DeltaNetShape, RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import parallel_seqs


class ScanWeights(NamedTuple):
    """Each tensor is [heads], contiguous, and of any float type."""

    a_log: Tensor
    dt_bias: Tensor
    d: Tensor
    dt_limits: tuple[float, float] = (0.0, float("inf"))


def scan_shape(
    num_groups: int, num_heads: int, state_size: int, head_size: int, max_decode_len: int
) -> DeltaNetShape:
    """Its rings hold no history: the convolution has pages of its own."""
    return DeltaNetShape(
        num_groups, num_heads, state_size, head_size, conv_width=0, max_decode_len=max_decode_len
    )


def selective_scan_reference(
    xbc: Tensor,
    dt: Tensor,
    weights: ScanWeights,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
) -> Tensor:
    """Advance each sequence's state, and return y, [tokens, heads * head size]. Padding tokens get zeros.

    `xbc` is the convolution's output, and `dt` is [tokens, heads]. `invariant` is as in Gated DeltaNet.
    """
    heads, group_width = shape.num_value_heads, shape.num_key_heads * shape.key_size
    values, keys, queries = xbc.split([heads * shape.value_size, group_width, group_width], dim=1)
    out, values = values.new_zeros(values.shape), values.unflatten(1, (heads, -1)).float()
    keys, queries = (
        each.unflatten(1, (-1, shape.key_size)).repeat_interleave(heads // shape.num_key_heads, dim=1)
        for each in (keys, queries)
    )
    for start, stop in pairwise(batch.query_start_loc.tolist()):
        if start == stop:
            continue
        slot, first = int(batch.request_slots[start]), int(batch.positions[start])
        live_blocks, *snapshots = batch.block_table[slot]
        snapshot_at = dict(zip(batch.snapshot_positions[slot].tolist(), snapshots, strict=True))
        live, end = StateViews(pages, shape, xbc.dtype, live_blocks), first + stop - start
        state, cursor = live.replay(first)
        tail = max(first, end - shape.max_decode_len)
        moves_cursor = tail > first or end - cursor > shape.ring_len

        for position, token in enumerate(range(start, stop), first):
            if position == tail and moves_cursor:
                cursor = tail
                live.store_checkpoint(state, cursor)
            step = torch.nn.functional.softplus(dt[token].float() + weights.dt_bias).clamp(*weights.dt_limits)
            log_decay, delta = (
                -weights.a_log.float().exp() * step,
                (step[:, None] * values[token]).to(xbc.dtype),
            )
            state = add_token(state, log_decay, keys[token], delta)
            out[token] = (
                (state * queries[token, :, None]).sum(-1) + weights.d[:, None] * values[token]
            ).flatten()
            if position >= tail:
                live.append(cursor, position, log_decay, keys[token], delta)
            if position + 1 in snapshot_at:
                StateViews(pages, shape, xbc.dtype, snapshot_at[position + 1]).store_checkpoint(
                    state, position + 1
                )
    return out


@jit(do_not_specialize=["num_seqs", "num_tokens", "first_checkpoint", "first_ring"])
def _selective_scan(
    xbc: tl.tensor,
    dt: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    d_weight: tl.tensor,
    checkpoints: tl.tensor,
    rings: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    snapshot_positions: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    first_checkpoint: tl.tensor,
    first_ring: tl.tensor,
    MIN_DT: tl.constexpr,
    MAX_DT: tl.constexpr,
    CHUNK: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program holds one head's state in registers, for one sequence at a time.

    It replays the ring before `pdl_wait`, and then takes CHUNK tokens at a time, as masked linear attention
    on tensor cores. No chunk crosses the start of the tail or a snapshot. A CHUNK of 1 is the plain
    recurrence, which is batch-invariant.
    """
    DTYPE: tl.constexpr = xbc.dtype.element_ty
    VALUE_WIDTH: tl.constexpr = L.value_heads * L.value_size
    head, seq = tl.program_id(0), tl.program_id(1)
    i, k, v = tl.arange(0, CHUNK), tl.arange(0, L.block_k)[None, :], tl.arange(0, L.block_v)
    key_column = VALUE_WIDTH + head // (L.value_heads // L.key_heads) * L.key_size + k
    value_column = head * L.value_size + v[None, :]
    decay_rate, bias = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    skip = tl.load(d_weight + head).to(tl.float32)
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)

    while start < stop:  # only padding sequences are empty, and they come last
        slot, first = tl.load(request_slots + start), tl.load(positions + start)
        blocks = block_table + slot * L.slot_stride
        checkpoint = find_checkpoint(checkpoints, blocks, first_checkpoint + head, L)
        ring = find_ring(rings, blocks, first_ring + head, L)
        stored_cursor, ring_decays, ring_keys, ring_deltas, _ = ring_parts(ring, DTYPE, L)
        snapshots = load_snapshot_positions(snapshot_positions, slot, L)
        cursor = tl.load(stored_cursor, first > 0, 0)
        state = replay(checkpoint, ring, cursor, first, v, DTYPE, CHUNK == 1, L)
        end = first + stop - start
        tail = tl.maximum(first, end - L.max_decode_len)
        moves_cursor = (tail > first) | (end - cursor > L.ring_len)
        cursor = tl.where(moves_cursor, tail, cursor)
        pdl_wait(HOPPER)
        tl.debug_barrier()  # every thread has read the pages that are overwritten below

        begin = first
        while begin < end:
            if moves_cursor & (begin == tail):
                store_checkpoint(checkpoint, state, v, L)
            limit = tl.where(begin < tail, tail, end)
            limit = tl.minimum(limit, tl.min(tl.where(snapshots > begin, snapshots, end)))
            for chunk_start in range(begin, limit, CHUNK):
                position = chunk_start + i
                token, inside = (start + position - first).to(tl.int64), position < limit
                key_mask = inside[:, None] & (k < L.key_size)
                value_mask = inside[:, None] & (v[None, :] < L.value_size)
                row = xbc + token[:, None] * L.qkv_stride
                keys = tl.load(row + key_column, key_mask, 0.0)
                queries = tl.load(row + key_column + L.key_heads * L.key_size, key_mask, 0.0)
                values = tl.load(row + value_column, value_mask, 0.0).to(tl.float32)
                step = softplus(tl.load(dt + token * L.a_stride + head, inside, 0.0).to(tl.float32) + bias)
                step = tl.where(inside, tl.minimum(tl.maximum(step, MIN_DT), MAX_DT), 0.0)
                log_decays, deltas = decay_rate * step, (step[:, None] * values).to(DTYPE)
                if CHUNK == 1:
                    decay = tl.exp(tl.sum(log_decays))
                    state = advance(state, decay, keys.reshape(L.block_k), deltas.reshape(L.block_v))
                    results = tl.sum(state * queries.to(tl.float32), 1)[None, :]
                else:
                    summed, total = tl.cumsum(log_decays, 0)[:, None], tl.sum(log_decays)
                    decays = tl.exp(tl.where(i[:, None] >= i[None, :], summed - summed.T, -float("inf")))
                    scores = (tl.dot(queries, keys.T, input_precision="ieee") * decays).to(DTYPE)
                    results = tl.dot(queries, state.to(DTYPE).T, input_precision="ieee") * tl.exp(summed)
                    results = tl.dot(scores, deltas, results, input_precision="ieee")
                    decayed = (deltas * tl.exp(total - summed)).to(DTYPE)
                    state = tl.dot(decayed.T, keys, state * tl.exp(total), input_precision="ieee")
                tl.store(
                    out + token[:, None] * VALUE_WIDTH + value_column, results + skip * values, value_mask
                )
                if begin >= tail:
                    entry = position - cursor
                    tl.store(ring_decays + entry, log_decays, inside)
                    tl.store(ring_keys + entry[:, None] * L.key_size + k, keys, key_mask)
                    tl.store(ring_deltas + entry[:, None] * L.value_size + v[None, :], deltas, value_mask)
            begin = limit
            index = state_index_at(snapshots, begin, L)
            if index > 0:
                target = blocks + index * L.state_stride
                store_checkpoint(
                    find_checkpoint(checkpoints, target, first_checkpoint + head, L), state, v, L
                )
                tl.store(ring_parts(find_ring(rings, target, first_ring + head, L), DTYPE, L)[0], begin)
        tl.store(stored_cursor, cursor)

        seq += tl.num_programs(1)
        start = tl.load(query_start_loc + seq, seq < num_seqs, 0)
        stop = tl.load(query_start_loc + seq + 1, seq < num_seqs, 0)
    num_real_tokens = tl.load(query_start_loc + num_seqs)
    clear_padding(
        out + head * L.value_size + v, v < L.value_size, num_real_tokens, num_tokens, VALUE_WIDTH, HOPPER
    )


def selective_scan_triton(
    xbc: Tensor,
    dt: Tensor,
    weights: ScanWeights,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
) -> Tensor:
    """The state is read before `pdl_wait`, so an ordinary launch must lie between two calls on one state."""
    out = xbc.new_empty(len(xbc), shape.num_value_heads * shape.value_size)
    chunk = 16 if batch.decode_only or xbc.element_size() == 4 else 64
    launch(
        _selective_scan,
        (shape.num_value_heads, parallel_seqs(batch, shape.max_decode_len)),
        # Inputs and output.
        xbc=xbc,
        dt=dt,
        out=out,
        num_tokens=len(xbc),
        # Weights.
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        d_weight=weights.d,
        MIN_DT=float(weights.dt_limits[0]),
        MAX_DT=min(float(weights.dt_limits[1]), 1e30),
        # The sequences and their states.
        **step_arguments(batch),
        block_table=batch.block_table,
        snapshot_positions=batch.snapshot_positions,
        checkpoints=pages.checkpoints.pages,
        first_checkpoint=pages.checkpoints.first,
        rings=pages.rings.pages,
        first_ring=pages.rings.first,
        # Shapes and tiling.
        CHUNK=1 if invariant else chunk,
        L=Layout.of(shape, pages, batch, qkv=xbc, a=dt),
        num_stages=1 if batch.decode_only or invariant else 2,
    )
    return out
