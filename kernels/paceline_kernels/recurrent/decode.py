"""Gated DeltaNet token by token, in one kernel: for decode, the tails of prefills, and batch invariance."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from paceline_kernels.language import jit, pdl_launch_next, pdl_wait, tl
from paceline_kernels.launch import launch
from paceline_kernels.recurrent.gates import gated_norm, silu, softplus, unit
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
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import DeltaNetTiles, parallel_seqs

QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the parts of `qkv`


@jit
def _first_column(head: tl.tensor, PART: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Return the column of `qkv` at which a value head's query, key or value starts."""
    within = head * L.value_size if PART == VALUE else head // (L.value_heads // L.key_heads) * L.key_size
    return PART * L.key_heads * L.key_size + within


@jit
def _channels(PART: tl.constexpr, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the indices of a query's, key's or value's elements, and their mask."""
    channel = tl.arange(0, L.block_v if PART == VALUE else L.block_k)
    return channel, channel < (L.value_size if PART == VALUE else L.key_size)


@jit
def _load_inputs(row: tl.tensor, head: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Load a head's parts from a row of `qkv`."""
    parts: tl.tuple = ()
    for part in tl.static_range(3):
        channel, mask = _channels(part, L)
        parts += (tl.load(row + _first_column(head, part, L) + channel, mask, 0.0),)
    return parts


@jit
def _load_tap(conv_weight: tl.tensor, head: tl.tensor, TAP: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(3):
        channel, mask = _channels(part, L)
        parts += (
            tl.load(conv_weight + (_first_column(head, part, L) + channel) * L.conv_width + TAP, mask, 0.0),
        )
    return parts


@jit
def _load_history(history: tl.tensor, position: tl.tensor, first: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Return the inputs at `position`, or zeros unless it lies in [0, first)."""
    size = tl.where((position >= 0) & (position < first), L.head_channels, 0)
    row = history + position % L.history_len * L.head_channels
    parts: tl.tuple = ()
    for part in tl.static_range(3):
        channel, mask = _channels(part, L)
        parts += (tl.load(row + part * L.key_size + channel, mask & (channel < size), 0.0),)
    return parts


@jit
def _append_history(history: tl.tensor, position: tl.tensor, inputs: tl.tuple, L: tl.constexpr) -> None:
    row = history + position % L.history_len * L.head_channels
    for part in tl.static_range(3):
        channel, mask = _channels(part, L)
        tl.store(row + part * L.key_size + channel, inputs[part], mask)


@jit
def _convolve(window: tl.tuple, taps: tl.tuple, PART: tl.constexpr) -> tl.tensor:
    total = tl.zeros(taps[0][PART].shape, tl.float32)
    for tap in tl.static_range(len(taps)):
        total += window[tap][PART].to(tl.float32) * taps[tap][PART].to(tl.float32)
    return silu(total)


@jit
def _snapshot_history(
    target: tl.tensor,
    live: tl.tensor,
    run: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Store the convolution's inputs at [oldest, end). Those before `first` come from the `live` history."""
    source = oldest + tl.arange(0, L.block_history)[:, None]
    row = run + (source - first).to(tl.int64) * L.qkv_stride
    for part in tl.static_range(3):
        channel = tl.arange(0, L.block_v if part == VALUE else L.block_k)[None, :]
        mask = (source < end) & (channel < (L.value_size if part == VALUE else L.key_size))
        entry = source % L.history_len * L.head_channels + part * L.key_size + channel
        inputs = tl.load(row + _first_column(head, part, L) + channel, mask & (source >= first))
        inputs = tl.where(source >= first, inputs, tl.load(live + entry, mask & (source < first)))
        tl.store(target + entry, inputs, mask)


@jit(do_not_specialize=["num_seqs", "num_tokens", "first_checkpoint", "first_ring"])
def _delta_net_decode(
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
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
    eps: tl.tensor,
    INVARIANT: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The convolution, the gates, the delta rule and the gated norm, for the tail of each run.

    One program holds one value head's whole state in registers, for one sequence at a time. It loads the
    checkpoint and replays the ring before `pdl_wait`, since an earlier step wrote both. Then it takes the
    tokens in turn, and appends each to the ring. Only two programs fit on a multiprocessor, so each trip to
    memory shows: loads are issued together, ahead of the reductions, and a token's inputs one token early.

    The chunked kernels have already advanced a longer run's checkpoint to its tail, and written its earlier
    snapshots' checkpoints. With INVARIANT they do not run, and this kernel takes every token. Either way it
    alone writes ring pages.
    """
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    EARLIER: tl.constexpr = L.conv_width - 1  # the inputs in the convolution's window before the newest
    pdl_launch_next(HOPPER)  # the loads before `pdl_wait` take long
    head, seq = tl.program_id(0), tl.program_id(1)
    k, v = tl.arange(0, L.block_k), tl.arange(0, L.block_v)
    in_key, in_value = k < L.key_size, v < L.value_size
    num_real_tokens = tl.load(query_start_loc + num_seqs)
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)
    taps: tl.tuple = ()
    for tap in tl.static_range(EARLIER + 1):
        taps += (_load_tap(conv_weight, head, tap, L),)
    raw_rate, raw_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    gamma = tl.load(norm_weight + v, in_value, 0.0)

    while start < stop:  # only padding sequences are empty, and they come last
        slot, first = tl.load(request_slots + start), tl.load(positions + start)
        seq += tl.num_programs(1)
        next_start = tl.load(query_start_loc + seq, seq < num_seqs, 0)
        next_stop = tl.load(query_start_loc + seq + 1, seq < num_seqs, 0)
        blocks = block_table + slot * L.slot_stride
        checkpoint = find_checkpoint(checkpoints, blocks, first_checkpoint + head, L)
        ring = find_ring(rings, blocks, first_ring + head, L)
        stored_cursor, log_decays, keys, deltas, history = ring_parts(ring, DTYPE, L)
        snapshots = load_snapshot_positions(snapshot_positions, slot, L)
        end = first + stop - start
        tail = tl.maximum(first, end - L.max_decode_len)
        begin = first if INVARIANT else tail
        remembered: tl.tuple = ()
        for tap in tl.static_range(EARLIER):
            remembered += (_load_history(history, begin - EARLIER + tap, first, L),)
        cursor = tl.where(begin > first, begin, tl.load(stored_cursor, first > 0, 0))
        state = replay(checkpoint, ring, cursor, begin, v, DTYPE, INVARIANT, L)
        moves_cursor = (tail > begin) | (end - cursor > L.ring_len)
        cursor = tl.where(moves_cursor, tail, cursor)
        takes_snapshot = tl.max(((first < snapshots) & (snapshots <= end)).to(tl.int32)) > 0
        pdl_wait(HOPPER)

        run = qkv + start.to(tl.int64) * L.qkv_stride
        token = (start + begin - first).to(tl.int64)
        inputs = _load_inputs(qkv + token * L.qkv_stride, head, L)
        gate = tl.load(z + token * L.z_stride + head * L.value_size + v, in_value, 0.0)
        raw_beta, raw_decay = tl.load(b + token * L.b_stride + head), tl.load(a + token * L.a_stride + head)
        if takes_snapshot:
            for each in range(L.num_snapshots):
                taken_at = tl.load(snapshot_positions + slot * L.num_snapshots + each)
                if (first < taken_at) & (taken_at <= end):
                    snapshot_ring = find_ring(
                        rings, blocks + (1 + each) * L.state_stride, first_ring + head, L
                    )
                    parts = ring_parts(snapshot_ring, DTYPE, L)
                    tl.store(parts[0], taken_at)
                    _snapshot_history(
                        parts[4], history, run, head, first, tl.maximum(taken_at - EARLIER, 0), taken_at, L
                    )
        tl.debug_barrier()  # every thread has read the pages that are overwritten below
        tl.store(stored_cursor, cursor)
        if not INVARIANT and moves_cursor:  # inside the loop, it would cost every token a change of layout
            store_checkpoint(checkpoint, state, v, L)
        window: tl.tuple = ()
        for tap in tl.static_range(EARLIER):
            source, earlier = begin - EARLIER + tap, remembered[tap]
            if source >= first:  # only before the tail of a prefill
                earlier = _load_inputs(qkv + (token - EARLIER + tap) * L.qkv_stride, head, L)
                _append_history(history, source, earlier, L)
            window += (earlier,)

        for position in range(begin, end):
            following = tl.where(position + 1 < end, token + 1, token)
            next_inputs = _load_inputs(qkv + following * L.qkv_stride, head, L)
            next_gate = tl.load(z + following * L.z_stride + head * L.value_size + v, in_value, 0.0)
            next_beta, next_decay = (
                tl.load(b + following * L.b_stride + head),
                tl.load(a + following * L.a_stride + head),
            )
            _append_history(history, position, inputs, L)
            whole = window + (inputs,)  # noqa: RUF005 (Triton cannot unpack here)
            query = unit(_convolve(whole, taps, QUERY)) * L.key_size**-0.5
            key, value = unit(_convolve(whole, taps, KEY)).to(DTYPE), _convolve(whole, taps, VALUE)
            log_decay = -tl.exp(raw_rate.to(tl.float32)) * softplus(
                raw_decay.to(tl.float32) + raw_bias.to(tl.float32)
            )
            decay = tl.exp(log_decay)
            if INVARIANT and moves_cursor & (position == tail):
                store_checkpoint(checkpoint, state, v, L)

            predicted = decay * tl.sum(state * key.to(tl.float32)[None, :], 1)
            delta = (tl.sigmoid(raw_beta.to(tl.float32)) * (value - predicted)).to(DTYPE)
            state = advance(state, decay, key, delta)
            result = gated_norm(tl.sum(state * query[None, :], 1), gate, gamma, eps, L.value_size)
            tl.store(out + (token * L.value_heads + head) * L.value_size + v, result, in_value)

            if not INVARIANT or position >= tail:
                tl.store(log_decays + (position - cursor), log_decay)
                tl.store(keys + (position - cursor) * L.key_size + k, key, in_key)
                tl.store(deltas + (position - cursor) * L.value_size + v, delta, in_value)
            if INVARIANT and takes_snapshot:
                index = state_index_at(snapshots, position + 1, L)
                if index > 0:
                    target = blocks + index * L.state_stride
                    store_checkpoint(
                        find_checkpoint(checkpoints, target, first_checkpoint + head, L), state, v, L
                    )
            token, window, inputs = following, whole[1:], next_inputs
            gate, raw_beta, raw_decay = next_gate, next_beta, next_decay

        if not INVARIANT and takes_snapshot:
            for each in range(L.num_snapshots):
                taken_at = tl.load(snapshot_positions + slot * L.num_snapshots + each)
                if (begin < taken_at) & (taken_at <= end):
                    tl.debug_barrier()  # the ring is written
                    snapshot = replay(checkpoint, ring, cursor, taken_at, v, DTYPE, False, L)
                    target = blocks + (1 + each) * L.state_stride
                    store_checkpoint(
                        find_checkpoint(checkpoints, target, first_checkpoint + head, L), snapshot, v, L
                    )
        start, stop = next_start, next_stop

    columns = out + head * L.value_size + v
    clear_padding(columns, in_value, num_real_tokens, num_tokens, L.value_heads * L.value_size, HOPPER)


def decode_arguments(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    pages: StatePages,
    batch: RecurrentBatch,
) -> dict[str, Any]:
    """Return the arguments that this kernel shares with the one in CUDA."""
    return {
        # Inputs and output.
        "qkv": qkv,
        "z": z,
        "b": b,
        "a": a,
        "out": out,
        "num_tokens": len(qkv),
        # Weights.
        "conv_weight": weights.conv_weight,
        "a_log": weights.a_log,
        "dt_bias": weights.dt_bias,
        "norm_weight": weights.norm.weight,
        "eps": float(weights.norm.eps),
        # The sequences and their states.
        **step_arguments(batch),
        "block_table": batch.block_table,
        "snapshot_positions": batch.snapshot_positions,
        "checkpoints": pages.checkpoints.pages,
        "first_checkpoint": pages.checkpoints.first,
        "rings": pages.rings.pages,
        "first_ring": pages.rings.first,
    }


def launch_decode(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    layout: Layout,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool,
    tiles: DeltaNetTiles,
) -> None:
    launch(
        _delta_net_decode,
        (layout.value_heads, parallel_seqs(batch, layout.max_decode_len, tiles.mixed_seqs)),
        pdl=batch.decode_only or invariant,  # it reads checkpoints early, and the chunked kernels write them
        **decode_arguments(qkv, z, b, a, out, weights, pages, batch),
        INVARIANT=invariant,
        L=layout,
        num_warps=tiles.decode_warps,
        num_stages=1,
        maxnreg=tiles.decode_registers or None,
    )
