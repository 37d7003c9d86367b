"""Gated DeltaNet token by token, in one kernel: for decode, the tails of prefills, and batch invariance."""

from __future__ import annotations

from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import launch
from paceline_kernels.recurrent.gates import gated_norm, load_taps, silu, softplus, unit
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
def _load_taps(conv_weight: tl.tensor, head: tl.tensor, PART: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = L.value_size if PART == VALUE else L.key_size
    BLOCK: tl.constexpr = L.block_v if PART == VALUE else L.block_k
    return load_taps(conv_weight, _first_column(head, PART, L), SIZE, BLOCK, L)


@jit
def _convolve(
    run: tl.tensor,
    history: tl.tensor,
    taps: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    PART: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Return one part of the convolution at `position`. `run` is the row of `qkv` at position `first`."""
    channel, tap = tl.arange(0, taps.shape[0])[:, None], tl.arange(0, L.block_taps)[None, :]
    # Each part is summed along the axis that it has in the state. Otherwise Triton would carry this tile's
    # layout over to the state, and move the state through shared memory for every token.
    if PART == VALUE:
        channel, tap, taps = tl.arange(0, taps.shape[0])[None, :], tl.arange(0, L.block_taps)[:, None], taps.T
    source = position - (L.conv_width - 1) + tap
    in_run = run + (source - first).to(tl.int64) * L.qkv_stride + _first_column(head, PART, L)
    in_history = history + source % L.history_len * L.head_channels + PART * L.key_size
    mask = (channel < (L.value_size if PART == VALUE else L.key_size)) & (tap < L.conv_width) & (source >= 0)
    inputs = tl.load(tl.where(source >= first, in_run, in_history) + channel, mask, 0.0)
    return silu(tl.sum(inputs.to(tl.float32) * taps, 0 if PART == VALUE else 1))


@jit
def _store_history(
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
        if live is not None:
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
    tokens in turn, and appends each to the ring.

    The chunked kernels have already advanced a longer run's checkpoint to its tail, and written its earlier
    snapshots' checkpoints. With INVARIANT they do not run, and this kernel takes every token. Either way it
    alone writes ring pages.
    """
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head, seq = tl.program_id(0), tl.program_id(1)
    k, v = tl.arange(0, L.block_k), tl.arange(0, L.block_v)
    in_key, in_value = k < L.key_size, v < L.value_size
    num_real_tokens = tl.load(query_start_loc + num_seqs)
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)

    while start < stop:  # only padding sequences are empty, and they come last
        slot, first = tl.load(request_slots + start), tl.load(positions + start)
        blocks = block_table + slot * L.slot_stride
        checkpoint = find_checkpoint(checkpoints, blocks, first_checkpoint + head, L)
        ring = find_ring(rings, blocks, first_ring + head, L)
        stored_cursor, log_decays, keys, deltas, history = ring_parts(ring, DTYPE, L)
        if HOPPER and L.head_channels % 16 == 0:
            prefetch_rows(history, L.head_channels, L.history_len, L.head_channels, 32, 32)
        query_taps, key_taps = _load_taps(conv_weight, head, QUERY, L), _load_taps(conv_weight, head, KEY, L)
        value_taps = _load_taps(conv_weight, head, VALUE, L)
        snapshots = load_snapshot_positions(snapshot_positions, slot, L)
        decay_rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
        bias = tl.load(dt_bias + head).to(tl.float32)
        gamma = tl.load(norm_weight + v, in_value, 0.0).to(tl.float32)

        end = first + stop - start
        tail = tl.maximum(first, end - L.max_decode_len)
        begin = first if INVARIANT else tail
        cursor = tl.where(begin > first, begin, tl.load(stored_cursor, first > 0, 0))
        state = replay(checkpoint, ring, cursor, begin, v, DTYPE, INVARIANT, L)
        moves_cursor = (tail > begin) | (end - cursor > L.ring_len)
        cursor = tl.where(moves_cursor, tail, cursor)
        pdl_wait(HOPPER)
        tl.debug_barrier()  # every thread has read the pages that are overwritten below
        if (
            not INVARIANT and moves_cursor
        ):  # a store inside the loop would cost every token a change of layout
            store_checkpoint(checkpoint, state, v, L)

        run = qkv + start.to(tl.int64) * L.qkv_stride
        for position in range(begin, end):
            token = (start + position - first).to(tl.int64)
            gate = tl.load(z + token * L.z_stride + head * L.value_size + v, in_value, 0.0)
            raw_beta, raw_decay = (
                tl.load(b + token * L.b_stride + head),
                tl.load(a + token * L.a_stride + head),
            )
            query = _convolve(run, history, query_taps, head, first, position, QUERY, L)
            key = _convolve(run, history, key_taps, head, first, position, KEY, L)
            value = _convolve(run, history, value_taps, head, first, position, VALUE, L)
            query, key = unit(query) * L.key_size**-0.5, unit(key).to(DTYPE)
            log_decay = decay_rate * softplus(raw_decay.to(tl.float32) + bias)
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
            if INVARIANT:
                index = state_index_at(snapshots, position + 1, L)
                if index > 0:
                    target = blocks + index * L.state_stride
                    store_checkpoint(
                        find_checkpoint(checkpoints, target, first_checkpoint + head, L), state, v, L
                    )

        if tl.max(((first < snapshots) & (snapshots <= end)).to(tl.int32)) > 0:
            for each in range(L.num_snapshots):
                taken_at = tl.load(snapshot_positions + slot * L.num_snapshots + each)
                target = blocks + (1 + each) * L.state_stride
                if not INVARIANT and (begin < taken_at) & (taken_at <= end):
                    tl.debug_barrier()  # the ring is written
                    snapshot = replay(checkpoint, ring, cursor, taken_at, v, DTYPE, False, L)
                    store_checkpoint(
                        find_checkpoint(checkpoints, target, first_checkpoint + head, L), snapshot, v, L
                    )
                if (first < taken_at) & (taken_at <= end):
                    parts = ring_parts(find_ring(rings, target, first_ring + head, L), DTYPE, L)
                    tl.store(parts[0], taken_at)
                    needed_from = tl.maximum(taken_at - (L.conv_width - 1), 0)
                    _store_history(parts[4], history, run, head, first, needed_from, taken_at, L)
        tl.debug_barrier()  # the history is read
        tl.store(stored_cursor, cursor)
        _store_history(history, None, run, head, first, tl.maximum(first, end - L.history_len), end, L)

        seq += tl.num_programs(1)
        start = tl.load(query_start_loc + seq, seq < num_seqs, 0)
        stop = tl.load(query_start_loc + seq + 1, seq < num_seqs, 0)

    columns = out + head * L.value_size + v
    clear_padding(columns, in_value, num_real_tokens, num_tokens, L.value_heads * L.value_size, HOPPER)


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
        # Inputs and output.
        qkv=qkv,
        z=z,
        b=b,
        a=a,
        out=out,
        num_tokens=len(qkv),
        # Weights.
        conv_weight=weights.conv_weight,
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        norm_weight=weights.norm.weight,
        eps=weights.norm.eps,
        # The sequences and their states.
        **step_arguments(batch),
        block_table=batch.block_table,
        snapshot_positions=batch.snapshot_positions,
        checkpoints=pages.checkpoints.pages,
        first_checkpoint=pages.checkpoints.first,
        rings=pages.rings.pages,
        first_ring=pages.rings.first,
        # Shapes and tiling.
        INVARIANT=invariant,
        L=layout,
        num_warps=tiles.decode_warps,
        num_stages=1,
        maxnreg=tiles.decode_registers or None,
    )
