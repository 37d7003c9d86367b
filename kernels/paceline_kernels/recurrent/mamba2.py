"""Mamba-2 after its convolution: the selective scan. The same kernel runs the bare gated delta rule.

The scan is the delta rule without its correction, and keeps the same pages. C is the query, B the key and x
the value, and a group is a key head. For each head, with a state S of [head size, state size]:

    dt = clamp(softplus(dt + dt_bias))
    S = exp(-exp(A_log) * dt) * S + outer(dt * x, B)
    y = S C + D * x

With `DeltaRule` in place of Mamba-2's weights, the model's own code has computed the gates. That serves any
variant of Gated DeltaNet, though more slowly than our fused one. C and B are scaled to lengths
state_size ** -0.5 and 1, `dt` is the logarithm of the decay, and:

    S *= exp(dt)
    S += outer(beta * (x - S B), B)
    y = S C
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch
from paceline_kernels.recurrent.gates import softplus, unit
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
from paceline_kernels.recurrent.prefill import invert_unit_lower
from paceline_kernels.recurrent.reference import StateViews, add_token, unit_length
from paceline_kernels.recurrent.state import DeltaNetShape, RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import parallel_seqs


class ScanWeights(NamedTuple):
    """Each tensor is [heads], contiguous, and of any float type."""

    a_log: Tensor
    dt_bias: Tensor
    d: Tensor
    dt_limits: tuple[float, float] = (0.0, float("inf"))


class DeltaRule(NamedTuple):
    beta: Tensor  # [tokens, heads], contiguous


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
    weights: ScanWeights | DeltaRule,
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
    if isinstance(weights, DeltaRule):
        keys, queries = (
            unit_length(keys.float()).to(xbc.dtype),
            unit_length(queries.float()) * shape.key_size**-0.5,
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
            if isinstance(weights, DeltaRule):
                log_decay = dt[token].float()
                predicted = log_decay.exp()[:, None] * (state * keys[token, :, None]).sum(-1)
                delta, skipped = weights.beta[token, :, None] * (values[token] - predicted), dt.new_zeros(())
            else:
                step = F.softplus(dt[token].float() + weights.dt_bias).clamp(*weights.dt_limits)
                log_decay = -weights.a_log.float().exp() * step
                delta, skipped = step[:, None] * values[token], weights.d[:, None] * values[token]
            delta = delta.to(xbc.dtype)
            state = add_token(state, log_decay, keys[token], delta)
            out[token] = ((state * queries[token, :, None]).sum(-1) + skipped).flatten()
            if position >= tail:
                live.append(cursor, position, log_decay, keys[token], delta)
            if position + 1 in snapshot_at:
                StateViews(pages, shape, xbc.dtype, snapshot_at[position + 1]).store_checkpoint(
                    state, position + 1
                )
    return out


@jit
def _corrected_deltas(
    state: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Return each token's beta * (value - what the state before it predicts), for a chunk after `state`."""
    DTYPE: tl.constexpr = keys.dtype
    if CHUNK == 1:
        predicted = tl.sum(state * keys.to(tl.float32), 1)[None, :] * tl.exp(tl.sum(log_decays))
        deltas = betas[:, None] * (values - predicted)
    else:
        i, summed = tl.arange(0, CHUNK), tl.cumsum(log_decays, 0)[:, None]
        predicted = tl.dot(keys, state.to(DTYPE).T, input_precision="ieee") * tl.exp(summed)
        decays = tl.exp(tl.where(i[:, None] > i[None, :], summed - summed.T, -float("inf")))
        overlaps = betas[:, None] * decays * tl.dot(keys, keys.T, input_precision="ieee")
        solution = invert_unit_lower(overlaps, DTYPE, CHUNK).to(DTYPE)
        deltas = tl.dot(solution, (betas[:, None] * (values - predicted)).to(DTYPE), input_precision="ieee")
    return deltas.to(DTYPE)


@jit(do_not_specialize=["num_seqs", "num_tokens", "first_checkpoint", "first_ring"])
def _selective_scan(
    xbc: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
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
    recurrence, which is batch-invariant. With a `beta`, a triangular solve gives a chunk's deltas.
    """
    DTYPE: tl.constexpr = xbc.dtype.element_ty
    VALUE_WIDTH: tl.constexpr = L.value_heads * L.value_size
    head, seq = tl.program_id(0), tl.program_id(1)
    i, k, v = tl.arange(0, CHUNK), tl.arange(0, L.block_k)[None, :], tl.arange(0, L.block_v)
    key_column = VALUE_WIDTH + head // (L.value_heads // L.key_heads) * L.key_size + k
    value_column = head * L.value_size + v[None, :]
    if beta is None:
        decay_rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
        bias, skip = tl.load(dt_bias + head).to(tl.float32), tl.load(d_weight + head).to(tl.float32)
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
                step = tl.load(dt + token * L.a_stride + head, inside, 0.0).to(tl.float32)
                if beta is None:
                    step = tl.where(
                        inside, tl.minimum(tl.maximum(softplus(step + bias), MIN_DT), MAX_DT), 0.0
                    )
                    log_decays, deltas = decay_rate * step, (step[:, None] * values).to(DTYPE)
                else:
                    keys = unit(keys.to(tl.float32)).to(DTYPE)
                    queries = (unit(queries.to(tl.float32)) * L.key_size**-0.5).to(DTYPE)
                    betas = tl.load(beta + token * L.value_heads + head, inside, 0.0).to(tl.float32)
                    log_decays, deltas = step, _corrected_deltas(state, keys, values, step, betas, CHUNK)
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
                if beta is None:
                    results += skip * values
                tl.store(out + token[:, None] * VALUE_WIDTH + value_column, results, value_mask)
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
    weights: ScanWeights | DeltaRule,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
) -> Tensor:
    """The state is read before `pdl_wait`, so an ordinary launch must lie between two calls on one state."""
    out = xbc.new_empty(len(xbc), shape.num_value_heads * shape.value_size)
    if isinstance(weights, DeltaRule):
        beta, a_log, dt_bias, d, min_dt, max_dt, long_chunk = weights.beta, None, None, None, 0.0, 0.0, 32
    else:
        beta, (a_log, dt_bias, d, (min_dt, max_dt)), long_chunk = None, weights, 64
    chunk = 16 if batch.decode_only or xbc.element_size() == 4 else long_chunk
    launch(
        _selective_scan,
        (shape.num_value_heads, parallel_seqs(batch, shape.max_decode_len)),
        # Inputs and output.
        xbc=xbc,
        dt=dt,
        beta=beta,
        out=out,
        num_tokens=len(xbc),
        # Weights.
        a_log=a_log,
        dt_bias=dt_bias,
        d_weight=d,
        MIN_DT=float(min_dt),
        MAX_DT=min(float(max_dt), 1e30),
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
