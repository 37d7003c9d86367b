"""Low-rank adapters: each token adds the update of the adapter in its slot, and nothing is sorted."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, gated_activation_reference
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.mainloop import MatmulTile
from paceline_kernels.gemm.matmul import finish_tile, matmul_triton
from paceline_kernels.language import jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.lora.expand import Update, finish_update, start_update
from paceline_kernels.quant.layout import Weight
from paceline_kernels.tiles import linear_tile, weight_kind
from paceline_kernels.workspace import current_workspace

NO_SLOT = -1


class UpdateTile(NamedTuple):
    splits: int  # programs that share the first product's columns
    rows: int
    stages: int
    width: int  # the most (slot, rank) pairs in one step of the second


# A short step waits on latency. A long one is bound by memory, and its tokens come in runs of one adapter.
FEW_TOKENS = 256
SHORT_STEP, LONG_STEP = UpdateTile(8, 32, 4, 128), UpdateTile(1, 32, 4, 16)


class Updates(NamedTuple):
    """One layer's adapters. A fused layer has parts, such as q, k and v, each with a `down` of its own.

    The rank is a power of two from 16; smaller adapters are padded with zeros.
    """

    down: Tensor  # [slots, parts, rank, inputs]
    up: Tensor  # [slots, outputs, rank], scaled
    parts: Tensor  # [outputs], int32: the part that each output belongs to


def add_updates_reference(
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
            down, parts = updates.down[slot], updates.parts.long().expand(len(tokens), 1, -1)
            low = (x.index_select(0, tokens) @ down.flatten(0, 1).T).unflatten(1, (len(down), -1))
            y.index_add_(0, tokens, (low @ updates.up[slot].T).gather(1, parts)[:, 0])
    return gated_activation_reference(y, activation) if activation else y


def adapted_linear_reference(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    slots: Tensor,
    updates: Updates,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """A linear layer and its LoRA update in one, which saves a launch and a pass over memory."""
    y = linear_reference(x, weight, bias, None, None, residual, invariant)
    return add_updates_reference(y, x, slots, updates, activation, invariant)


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
    pdl_wait(HOPPER)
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


@jit(do_not_specialize=["M"])
def _project_up(
    y: tl.tensor,
    update: Update,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    top, left = tl.program_id(1) * BM, tl.program_id(0) * BN
    m, n = top + tl.arange(0, BM), left + tl.arange(0, BN)
    started = start_update(update, m, n, M, N)
    pdl_wait(HOPPER)
    base = tl.load(y + m[:, None].to(tl.int64) * N + n[None, :], (m < M)[:, None] & (n < N)[None, :])
    total = finish_update(base.to(tl.float32), update, started, m, n, N)
    finish_tile(total, None, None, out, top, left, M, N, width, ACTIVATION)


def _tile(tokens: int, invariant: bool) -> UpdateTile:
    return SHORT_STEP if tokens <= FEW_TOKENS and not invariant else LONG_STEP


def _update(x: Tensor, slots: Tensor, updates: Updates, tile: UpdateTile) -> Update:
    (count, parts, rank, k), m = updates.down.shape, len(x)
    ranks, depth = parts * rank, 256 // x.element_size()
    band, share = min(power_of_two(ranks), 64), ceil_div(k, depth * tile.splits) * depth
    splits = ceil_div(k, share)
    low, partials = x.new_empty(m, ranks), x.new_empty(splits, m, ranks, dtype=torch.float32)
    launch(
        _project_down,
        (ceil_div(m, tile.rows), count, splits * ceil_div(ranks, band)),
        *(x, slots, updates.down, low, partials, current_workspace(x.device).arrivals, m),
        *(k, ranks, share, tile.rows, band, depth),
        num_stages=tile.stages,
    )
    width = min(rank * power_of_two(count), tile.width if m <= 64 else LONG_STEP.width, depth)
    return Update(low, slots, updates.up, updates.parts, *map(tl.constexpr, (rank, parts, width)))


def add_updates_triton(
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    updates: Updates,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    (m, n), rows, outputs = y.shape, 32, 64
    out, update = y.new_empty(m, n // 2) if activation else y, _update(x, slots, updates, _tile(m, invariant))
    grid = ceil_div(n, outputs), ceil_div(m, rows)
    launch(_project_up, grid, y, update, out, m, n, out.shape[1], activation, rows, outputs)
    return out


def adapted_linear_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    slots: Tensor,
    updates: Updates,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    (outputs, depth), kind, own = weight.shape, weight_kind(weight, x.dtype), _tile(len(x), invariant)
    # The invariant tiles are never a library's, and leave a multiprocessor room to overlap the update.
    choices = (invariant or kind == "16-bit", True)
    tiles = (linear_tile(max(len(x), 2), outputs, depth, kind, each) for each in choices)
    tile = next(tile for tile in tiles if isinstance(tile, MatmulTile))._replace(programs=0)
    return matmul_triton(x, weight, bias, None, activation, residual, tile, _update(x, slots, updates, own))
