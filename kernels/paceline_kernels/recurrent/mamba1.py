"""The selective scan of the first Mamba, after its convolution. For a state S of [state size, channels]:

    dt = softplus(dt + dt_bias)
    S = exp(-exp(A_log) * dt) * S + outer(B, dt * x)
    y = (C S + D * x) * silu(z)

Every element of S has its own decay, so unlike Mamba-2's this scan has no form for tensor cores.

A state has one float32 page for each PAGE_CHANNELS channels. Its rows hold S after `cursor` tokens; the
cursor; and three rows (dt, dt * x and B) for each token since then. Those tokens are the tail of the last
run, its last `max_decode_len`, and the next run replays only the ones before its own first position.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.recurrent.gates import silu, softplus
from paceline_kernels.recurrent.pages import clear_padding, step_arguments
from paceline_kernels.recurrent.state import Paged, RecurrentBatch
from paceline_kernels.recurrent.tiles import parallel_seqs

PAGE_CHANNELS = 64  # also the largest state size, since B takes one row


class Mamba1Weights(NamedTuple):
    """Each tensor is contiguous, and of any float type."""

    a_log: Tensor  # [state size, channels]: the transpose of what checkpoints hold
    dt_bias: Tensor  # [channels]
    d: Tensor  # [channels]


def mamba1_pages(channels: int, state_size: int, max_decode_len: int) -> tuple[int, tuple[int, int]]:
    """Return the number of a state's pages, and their shape."""
    return ceil_div(channels, PAGE_CHANNELS), (state_size + 1 + 3 * max_decode_len, PAGE_CHANNELS)


def mamba1_scan_reference(
    x: Tensor,
    z: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    weights: Mamba1Weights,
    pages: Paged,
    batch: RecurrentBatch,
) -> Tensor:
    """Advance each sequence's state, and return y. Padding tokens get zeros.

    `x`, `z` and `dt` are [tokens, channels], and `b` and `c` are [tokens, state size]. All may be column
    slices of wider tensors. The result is always batch-invariant.
    """
    state_size, channels = weights.a_log.shape
    max_decode_len = (pages.pages.shape[2] - state_size - 1) // 3
    out, decay_rates = x.new_zeros(x.shape), -weights.a_log.float().exp()

    def advance(state: Tensor, step: Tensor, delta: Tensor, key: Tensor) -> Tensor:
        return state * (decay_rates * step).exp() + key[:, None] * delta

    for start, stop in pairwise(batch.query_start_loc.tolist()):
        if start == stop:
            continue
        slot, first = int(batch.request_slots[start]), int(batch.positions[start])
        live_blocks, *snapshots = batch.block_table[slot]
        snapshot_at = dict(zip(batch.snapshot_positions[slot].tolist(), snapshots, strict=True))
        live = _StateView(pages, live_blocks, channels, state_size)
        state, replayed = live.load(first)
        for entry in replayed:
            state = advance(state, *entry)
        tail = max(first, first + stop - start - max_decode_len)

        for position, token in enumerate(range(start, stop), first):
            if position == tail:
                live.store_checkpoint(state, position)
            values, step = x[token].float(), F.softplus(dt[token].float() + weights.dt_bias)
            entry = step, step * values, b[token].float()
            state = advance(state, *entry)
            scanned = (state * c[token, :, None]).sum(0) + weights.d * values
            out[token] = scanned * F.silu(z[token].float())
            if position >= tail:
                live.store_entry(position - tail, *entry)
            if position + 1 in snapshot_at:
                snapshot = _StateView(pages, snapshot_at[position + 1], channels, state_size)
                snapshot.store_checkpoint(state, position + 1)
    return out


class _StateView:
    """One state's pages, side by side."""

    def __init__(self, pages: Paged, blocks: Tensor, channels: int, state_size: int) -> None:
        numbers = pages.first + torch.arange(ceil_div(channels, PAGE_CHANNELS), device=blocks.device)
        self._pages, self._channels, self._size = pages.pages, channels, state_size
        self._where = blocks[numbers // pages.pages.shape[1]].long(), numbers % pages.pages.shape[1]

    def load(self, position: int) -> tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
        """Return the checkpoint, and the dt, dt * x and B of each token from there up to `position`."""
        rows = self._pages[self._where].transpose(0, 1).flatten(1)
        state = rows[: self._size, : self._channels]
        if not position:
            return torch.zeros_like(state), []
        cursor = int(rows[self._size, 0].view(torch.int32))
        entries = rows[self._size + 1 :].unflatten(0, (-1, 3))[: position - cursor]
        return state, [
            (step[: self._channels], delta[: self._channels], key[: self._size])
            for step, delta, key in entries
        ]

    def store_checkpoint(self, state: Tensor, position: int) -> None:
        self._store_rows(0, state)
        self._pages.view(torch.int32)[*self._where, self._size, 0] = position

    def store_entry(self, index: int, step: Tensor, delta: Tensor, key: Tensor) -> None:
        row = self._size + 1 + 3 * index
        self._store_rows(row, torch.stack([step, delta]))
        self._pages[*self._where, row + 2, : self._size] = key

    def _store_rows(self, first: int, rows: Tensor) -> None:
        by_page = F.pad(rows, (0, -self._channels % PAGE_CHANNELS)).unflatten(1, (-1, PAGE_CHANNELS))
        self._pages[*self._where, first : first + len(rows)] = by_page.transpose(0, 1)


@jit
def _advance(
    state: tl.tensor, decay_rates: tl.tensor, step: tl.tensor, delta: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Add one token to a state. The explicit FMA rounds alike wherever this is inlined."""
    return tl.fma(key[:, None], delta[None, :], state * tl.exp(decay_rates * step[None, :]))


@jit
def _store_checkpoint(
    page: tl.tensor, state: tl.tensor, position: tl.tensor, STATE_SIZE: tl.constexpr
) -> None:
    BLOCK_C: tl.constexpr = state.shape[1]
    n = tl.arange(0, state.shape[0])[:, None]
    tl.store(page + n * BLOCK_C + tl.arange(0, BLOCK_C)[None, :], state, n < STATE_SIZE)
    tl.store((page + STATE_SIZE * BLOCK_C).to(tl.pointer_type(tl.int32)), position)


# Without wide loads of `pages` and `a_log`, each thread gets one channel's whole state and needs no other's.
@jit(
    do_not_specialize=["num_seqs", "num_tokens", "first_page"],
    do_not_specialize_on_alignment=["pages", "a_log"],
)
def _mamba1_scan(
    x: tl.tensor,
    z: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    d_weight: tl.tensor,
    pages: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    snapshot_positions: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    first_page: tl.tensor,
    X_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGES_PER_BLOCK: tl.constexpr,
    NUM_SNAPSHOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    MAX_DECODE_LEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_SNAPSHOTS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program holds one page's state in registers, for one sequence at a time, and takes its tokens in
    turn. It loads a token's inputs one turn early, so that the recurrence does not wait for memory.
    """
    seq, page = tl.program_id(1), first_page + tl.program_id(0)
    n, within, snapshot = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_SNAPSHOTS)
    channel = tl.program_id(0) * BLOCK_C + within
    in_state, inside = n < STATE_SIZE, channel < CHANNELS
    log_rates = tl.load(a_log + n[:, None] * CHANNELS + channel, in_state[:, None] & inside, 0.0)
    decay_rates = -tl.exp(log_rates.to(tl.float32))
    bias = tl.load(dt_bias + channel, inside, 0.0).to(tl.float32)
    skip = tl.load(d_weight + channel, inside, 0.0).to(tl.float32)
    pages += (page % PAGES_PER_BLOCK).to(tl.int64) * PAGE_STRIDE
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)

    while start < stop:  # only padding sequences are empty, and they come last
        slot, first = tl.load(request_slots + start), tl.load(positions + start)
        end, blocks = first + stop - start, block_table + slot * SLOT_STRIDE + page // PAGES_PER_BLOCK
        tail = tl.maximum(first, end - MAX_DECODE_LEN)
        snapshots = tl.load(snapshot_positions + slot * NUM_SNAPSHOTS + snapshot, snapshot < NUM_SNAPSHOTS, 0)
        live = pages + tl.load(blocks).to(tl.int64) * BLOCK_STRIDE
        entries = live + (STATE_SIZE + 1) * BLOCK_C
        pdl_wait(HOPPER)

        stored_rows = tl.where(first > 0, STATE_SIZE, 0)
        state = tl.load(live + n[:, None] * BLOCK_C + within[None, :], n[:, None] < stored_rows, 0.0)
        cursor = tl.load((live + STATE_SIZE * BLOCK_C).to(tl.pointer_type(tl.int32)), first > 0, 0)
        for index in range(first - cursor):
            old = entries + index * (3 * BLOCK_C)
            old_step, old_delta = tl.load(old + within), tl.load(old + BLOCK_C + within)
            state = _advance(
                state, decay_rates, old_step, old_delta, tl.load(old + 2 * BLOCK_C + n, in_state, 0.0)
            )
        tl.debug_barrier()  # every thread has read the page that is overwritten below

        token = start.to(tl.int64)
        next_x = tl.load(x + token * X_STRIDE + channel, inside, 0.0)
        next_z = tl.load(z + token * Z_STRIDE + channel, inside, 0.0)
        next_dt = tl.load(dt + token * DT_STRIDE + channel, inside, 0.0)
        next_b = tl.load(b + token * B_STRIDE + n, in_state, 0.0)
        next_c = tl.load(c + token * C_STRIDE + n, in_state, 0.0)
        begin = first
        while begin < end:  # in pieces, which end at the tail and at each snapshot
            if begin == tail:
                _store_checkpoint(live, state, begin, STATE_SIZE)
            limit = tl.where(begin < tail, tail, end)
            limit = tl.minimum(limit, tl.min(tl.where(snapshots > begin, snapshots, end)))
            for position in range(begin, limit):
                values, gate = next_x.to(tl.float32), next_z.to(tl.float32)
                key, query = next_b.to(tl.float32), next_c.to(tl.float32)
                step = softplus(next_dt.to(tl.float32) + bias)
                result = out + token * CHANNELS + channel
                token = tl.minimum(token + 1, stop - 1)
                next_x = tl.load(x + token * X_STRIDE + channel, inside, 0.0)
                next_z = tl.load(z + token * Z_STRIDE + channel, inside, 0.0)
                next_dt = tl.load(dt + token * DT_STRIDE + channel, inside, 0.0)
                next_b = tl.load(b + token * B_STRIDE + n, in_state, 0.0)
                next_c = tl.load(c + token * C_STRIDE + n, in_state, 0.0)

                delta = step * values
                state = _advance(state, decay_rates, step, delta, key)
                tl.store(result, tl.fma(skip, values, tl.sum(state * query[:, None], 0)) * silu(gate), inside)
                if begin >= tail:
                    entry = entries + (position - tail) * (3 * BLOCK_C)
                    tl.store(entry + within, step)
                    tl.store(entry + BLOCK_C + within, delta)
                    tl.store(entry + 2 * BLOCK_C + n, key, in_state)
            begin = limit
            state_index = tl.max(tl.where(snapshots == begin, snapshot + 1, 0))
            if state_index > 0:
                block = tl.load(blocks + state_index * STATE_STRIDE).to(tl.int64)
                _store_checkpoint(pages + block * BLOCK_STRIDE, state, begin, STATE_SIZE)

        seq += tl.num_programs(1)
        start = tl.load(query_start_loc + seq, seq < num_seqs, 0)
        stop = tl.load(query_start_loc + seq + 1, seq < num_seqs, 0)
    clear_padding(out + channel, inside, tl.load(query_start_loc + num_seqs), num_tokens, CHANNELS, HOPPER)


def mamba1_scan_triton(
    x: Tensor,
    z: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    weights: Mamba1Weights,
    pages: Paged,
    batch: RecurrentBatch,
) -> Tensor:
    (state_size, channels), (_, pages_per_block, page_rows, _) = weights.a_log.shape, pages.pages.shape
    out, max_decode_len = x.new_empty(x.shape), (page_rows - state_size - 1) // 3
    num_snapshots = batch.snapshot_positions.shape[1]
    launch(
        _mamba1_scan,
        (ceil_div(channels, PAGE_CHANNELS), parallel_seqs(batch, max_decode_len)),
        # Inputs and output.
        x=x,
        z=z,
        dt=dt,
        b=b,
        c=c,
        out=out,
        num_tokens=len(x),
        X_STRIDE=x.stride(0),
        Z_STRIDE=z.stride(0),
        DT_STRIDE=dt.stride(0),
        B_STRIDE=b.stride(0),
        C_STRIDE=c.stride(0),
        # Weights.
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        d_weight=weights.d,
        CHANNELS=channels,
        STATE_SIZE=state_size,
        # The sequences and their states.
        **step_arguments(batch),
        block_table=batch.block_table,
        SLOT_STRIDE=batch.block_table.stride(0),
        STATE_STRIDE=batch.block_table.stride(1),
        snapshot_positions=batch.snapshot_positions,
        NUM_SNAPSHOTS=num_snapshots,
        pages=pages.pages,
        first_page=pages.first,
        BLOCK_STRIDE=pages.pages.stride(0),
        PAGE_STRIDE=pages.pages.stride(1),
        PAGES_PER_BLOCK=pages_per_block,
        MAX_DECODE_LEN=max_decode_len,
        # Tiling.
        BLOCK_N=power_of_two(state_size),
        BLOCK_C=PAGE_CHANNELS,
        BLOCK_SNAPSHOTS=power_of_two(max(num_snapshots, 1)),
        num_warps=2,
        num_stages=1,
    )
    return out
