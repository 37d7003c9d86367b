"""A mixture of gated MLPs. The kernels find their own work, so the host never waits for the routing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, gate_pairs
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.mainloop import MatmulTile, tile_product, tiled_operands
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.moe.routing import Assignment, Routing, route_reference, route_triton
from paceline_kernels.quant.activations import product_input
from paceline_kernels.quant.dequantize import Scaling
from paceline_kernels.quant.layout import Weight
from paceline_kernels.tiles import expert_tile, weight_kind


class ExpertWeights(NamedTuple):
    up: Weight  # [experts, 2 * inner, hidden]; gate and up rows alternate
    down: Weight  # [experts, hidden, inner]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def of(self, expert: int) -> list[Any]:
        return [None if part is None else part[expert] for part in self]


def mix(
    x: Tensor, logits: Tensor, routing: Routing, run: Callable[[int, Tensor], Tensor], residual: Tensor | None
) -> Tensor:
    """Call `run(expert, its tokens)` for each expert in use, and sum each token's shares of the results."""
    shares, experts = route_reference(logits, routing)
    total = torch.zeros_like(x, dtype=torch.float32)
    held = routing.held or range(logits.shape[1])
    for expert in filter(held.__contains__, experts.unique().tolist()):
        tokens, ranks = (experts == expert).nonzero(as_tuple=True)
        total[tokens] += run(expert - held.start, x[tokens]) * shares[tokens, ranks, None]
    return total.to(x.dtype) if residual is None else residual.add_(total)


def experts_reference(
    x: Tensor,
    logits: Tensor,
    weights: ExpertWeights,
    routing: Routing,
    activation: Activation,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """`logits` is [tokens, experts]. `residual` and `invariant` are as in `linear_reference`."""

    def run(expert: int, own: Tensor) -> Tensor:
        up, down, up_bias, down_bias = weights.of(expert)
        inner = linear_reference(own, up, up_bias, activation=activation, invariant=invariant)
        return linear_reference(inner, down, down_bias)

    return mix(x, logits, routing, run, residual)


@jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["members"])
def _expert_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scaling: Scaling,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_AN_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One tile of one expert's pairs. The tiles are numbered expert after expert."""
    BN: tl.constexpr = weight.block_shape[0]
    n, tile, each = tl.program_id(0) * BN, tl.program_id(1), tl.arange(0, BE)
    pdl_wait(HOPPER)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    before = tl.cumsum(tl.cdiv(sizes, BM)) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    slot = (tile - tl.sum(tl.where(before, tl.cdiv(sizes, BM), 0))) * BM + tl.arange(0, BM)
    live = slot < tl.sum(tl.where(each == expert, sizes, 0))
    pair = tl.load(members + expert * tokens + slot, live, 0).to(tl.int64)[:, None]
    rows, steps = pair // PAIRS_AN_INPUT, (K + BK - 1) // BK
    y = tile_product(x, x_scales, weight, scaling, rows, expert * N + n, 0, steps, tokens, K, HOPPER)
    column = n + tl.arange(0, BN)[None, :]
    if bias is not None:
        y += tl.load(bias + expert * N + column, column < N).to(tl.float32)
    if ACTIVATION is not None:
        column = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        gated = gate_pairs(y.reshape(BM, BN // 2, 2), ACTIVATION)
        tl.store(out + pair * (N // 2) + column, gated, live[:, None] & (column < N // 2))
    else:
        tl.store(out + pair * N + column, y, live[:, None] & (column < N))


@jit
def _add_shares(
    results: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, column = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros((BLOCK,), tl.float32), column < WIDTH
    pdl_wait(HOPPER)
    if tl.program_id(0) + token == 0:
        for first in range(0, EXPERTS, BLOCK):
            tl.store(counts + first + column, 0, first + column < EXPERTS)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        total += tl.load(shares + pair) * tl.load(results + pair * WIDTH + column, inside).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)


def _product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    assignment: Assignment,
    tile: MatmulTile,
    zeroed: bool = False,
) -> Tensor:
    """One row for each pair. With an activation `x` has a row for each token, and otherwise for each pair."""
    (experts, n, k), (tokens, chosen) = weight.shape, assignment.shares.shape
    pairs = tokens * chosen
    x_codes, x_scales = product_input(x, None, weight)
    out = (x.new_zeros if zeroed else x.new_empty)(pairs, n // 2 if activation else n)
    launch(
        _expert_product,
        (ceil_div(n, tile.outputs), min(pairs // tile.rows + experts, pairs)),
        *(x_codes, x_scales, *tiled_operands(weight, x_scales is not None, tile)[1:], bias),
        *(assignment.counts, assignment.members, out, tokens),
        *(n, k, chosen if activation else 1, activation, experts, power_of_two(experts)),
        *(tile.rows, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def experts_triton(
    x: Tensor,
    logits: Tensor,
    weights: ExpertWeights,
    routing: Routing,
    activation: Activation,
    residual: Tensor | None = None,
    invariant: bool = False,
    tiles: Sequence[MatmulTile] = (),
) -> Tensor:
    (tokens, width), experts, block = x.shape, logits.shape[1], 256 if len(x) <= 16 else 1024
    up_tile, down_tile = tiles or (
        expert_tile(tokens, routing.chosen / experts, part, weight_kind(weight, x.dtype), invariant)
        for part, weight in (("up", weights.up), ("down", weights.down))
    )
    shares, counts, members = assignment = route_triton(logits, routing)
    if held := routing.held:
        assignment = Assignment(shares, counts[held.start : held.stop], members[held.start : held.stop])
    inner = _product(x, weights.up, weights.up_bias, activation, assignment, up_tile)
    results = _product(inner, weights.down, weights.down_bias, None, assignment, down_tile, zeroed=bool(held))
    out = torch.empty_like(x) if residual is None else residual
    grid = (ceil_div(width, block), tokens)
    launch(_add_shares, grid, results, shares, counts, residual, out, width, routing.chosen, experts, block)
    return out
