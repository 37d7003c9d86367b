"""Low-rank adapters: each token adds the update of the adapter in its slot, and nothing is sorted."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, gate_pairs, gated_activation_torch
from paceline_kernels.language import await_inputs, jit, prefetch_rows, tl
from paceline_kernels.launch import arrival_counters, ceil_div, launch, power_of_two

NO_SLOT = -1


class UpdateTile(NamedTuple):
    splits: int  # programs that share the first product's columns
    width: int  # the most (slot, rank) pairs in one step of the second
    rows: int
    outputs: int
    warps: int


# A short step waits on latency. A long one is bound by memory, and its tokens come in runs of one adapter.
FEW_TOKENS = 256
SHORT_STEP, LONG_STEP = UpdateTile(8, 128, 32, 64, 8), UpdateTile(1, 16, 32, 128, 4)


class Updates(NamedTuple):
    """One layer's adapters. A fused layer has parts, such as q, k and v, each with a `down` of its own.

    The rank is a power of two from 16; smaller adapters are padded with zeros.
    """

    down: Tensor  # [slots, parts, rank, inputs]
    up: Tensor  # [slots, outputs, rank], scaled
    parts: Tensor  # [outputs], int32: the part that each output belongs to


def add_updates_torch(
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    updates: Updates,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    """activation(y + each token's update of `x`). With no activation, `y` is changed in place."""
    for slot in set(slots.tolist()) - {NO_SLOT}:
        own = (slots == slot).nonzero()[:, 0]
        for tokens in own.split(1) if invariant else [own]:
            for part, down in enumerate(updates.down[slot]):
                y[tokens] += x[tokens] @ down.T @ updates.up[slot].T * (updates.parts == part)
    return gated_activation_torch(y, activation) if activation else y


@jit(do_not_specialize=["M"])
def _project_down(
    x: tl.tensor,
    slots: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    BM: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Some tokens, one slot, some of its ranks, and one share of the columns."""
    SPLITS: tl.constexpr = (K + SHARE - 1) // SHARE
    m, slot = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1)
    band, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    first, rank = split * SHARE, band * BR + tl.arange(0, BR)
    mine = tl.load(slots + m, m < M, -1) == slot
    present = tl.max(mine.to(tl.int32)) > 0
    own = down + slot.to(tl.int64) * RANKS * K + first
    if HOPPER and SPLITS > 1 and K % SHARE == 0 and RANKS <= BR and present:
        prefetch_rows(own, K, RANKS, SHARE, BR, 128)
    await_inputs(HOPPER)
    if present:
        total, k = tl.zeros((BM, BR), tl.float32), tl.arange(0, BK)[None, :]
        for start in range(0, SHARE, BK):
            inside = first + start + k < K
            rows = tl.load(x + m[:, None].to(tl.int64) * K + first + start + k, mine[:, None] & inside, 0.0)
            columns = tl.load(own + rank[:, None] * K + start + k, (rank < RANKS)[:, None] & inside, 0.0)
            total = tl.dot(rows, columns.T, total, input_precision="ieee")
        at, live = m[:, None] * RANKS + rank[None, :], mine[:, None] & (rank < RANKS)[None, :]
        if SPLITS == 1:
            tl.store(low + at, total, live)
        else:
            tl.store(partials + split * M * RANKS + at, total, live)
            tl.debug_barrier()
            arrived = arrivals + (band * tl.num_programs(1) + slot) * tl.num_programs(0) + tl.program_id(0)
            if tl.atomic_add(arrived, 1) == SPLITS - 1:
                tl.store(arrived, 0)
                whole = tl.zeros((BM, BR), tl.float32)
                for part in tl.static_range(SPLITS):
                    whole += tl.load(partials + part * M * RANKS + at, live, cache_modifier=".cg")
                tl.store(low + at, whole, live)


@jit
def _up_tile(
    up: tl.tensor, own: tl.tensor, n: tl.tensor, k: tl.tensor, N: tl.constexpr, R: tl.constexpr
) -> tl.tensor:
    """[outputs, (slot, rank)], reading only the slots that a token has."""
    used = tl.max((own[:, None] == k // R).to(tl.int32), 0, keep_dims=True) > 0
    at = up + ((k // R).to(tl.int64) * N + n[:, None]) * R + k % R
    return tl.load(at, tl.max_constancy(used, (1, 16)) & (n < N)[:, None], 0.0)


@jit(do_not_specialize=["M"])
def _project_up(
    y: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    up: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Several slots share one product, in which a token's ranks are zero under every slot but its own."""
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    own, part_of = tl.load(slots + m, m < M, -1), tl.load(parts + n, n < N, -1)
    lowest, end = tl.min(tl.where(own < 0, 1 << 16, own)) * R // BK, tl.cdiv((tl.max(own) + 1) * R, BK)
    columns = _up_tile(up, own, n, lowest * BK + tl.arange(0, BK)[None, :], N, R)
    await_inputs(HOPPER)
    at, inside = m[:, None].to(tl.int64) * N + n[None, :], (m < M)[:, None] & (n < N)[None, :]
    base, update = tl.load(y + at, inside), tl.zeros((BM, BN), tl.float32)
    for step in range(lowest, end):
        k = step * BK + tl.arange(0, BK)[None, :]
        if step > lowest:
            columns = _up_tile(up, own, n, k, N, R)
        for part in tl.static_range(PARTS):
            ranks = tl.load(low + (m[:, None] * PARTS + part) * R + k % R, own[:, None] == k // R, 0.0)
            product = tl.dot(ranks, columns.T, input_precision="ieee")
            update += tl.where((part_of == part)[None, :], product, 0.0) if PARTS > 1 else product
    total = base.to(tl.float32) + update.to(base.dtype).to(tl.float32)
    if ACTIVATION is not None:
        pair = (tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2))[None, :]
        gated = gate_pairs(total.reshape(BM, BN // 2, 2), ACTIVATION)
        tl.store(out + m[:, None].to(tl.int64) * (N // 2) + pair, gated, (m < M)[:, None] & (pair < N // 2))
    else:
        tl.store(out + at, total, inside)


def add_updates_triton(
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    updates: Updates,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    (count, parts, rank, k), (m, n) = updates.down.shape, y.shape
    tile = SHORT_STEP if m <= FEW_TOKENS and not invariant else LONG_STEP
    ranks, depth, rows = parts * rank, 256 // x.element_size(), 32 if tile.splits > 1 else 64
    band, share = min(power_of_two(ranks), 64), ceil_div(k, depth * tile.splits) * depth
    splits = ceil_div(k, share)
    low, partials = x.new_empty(m, ranks), x.new_empty(splits, m, ranks, dtype=torch.float32)
    launch(
        _project_down,
        (ceil_div(m, rows), count, splits * ceil_div(ranks, band)),
        *(x, slots, updates.down, low, partials, arrival_counters(x.device), m),
        *(k, ranks, share, rows, band, depth),
        num_stages=3,
    )
    out, width = y.new_empty(m, n // 2) if activation else y, min(rank * power_of_two(count), tile.width)
    launch(
        _project_up,
        (ceil_div(n, tile.outputs), ceil_div(m, tile.rows)),
        *(y, low, slots, updates.up, updates.parts, out, m),
        *(n, rank, parts, activation, tile.rows, tile.outputs, max(width, min(rank, 64))),
        num_warps=tile.warps,
        num_stages=1,
    )
    return out
