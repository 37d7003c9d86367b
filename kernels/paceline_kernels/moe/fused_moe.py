"""Fused MoE, in four launches: routing, the experts' up and down GEMMs, and the weighted sum.

Each kernel finds its own work from the routing's counts on the device, so the host never waits for them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activate, activated_width
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.mainloop import GemmTile, gemm_mainloop, tiled_weight_operands
from paceline_kernels.gemm.mixed import ExpertRows, Operands, mixed_gemm, mixed_gemv
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.moe.routing import MoERouting, RoutedTokens, route_reference, route_triton
from paceline_kernels.moe.tiles import Projection, experts_tile
from paceline_kernels.quant.activations import gemm_input
from paceline_kernels.quant.dequantize import QuantParams
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked

Stack = TypeVar("Stack", bound=Weight | Repacked, covariant=True)
# So few tokens seldom share an expert, and their GEMM tiles would leave most of the GPU idle.
MAX_GEMV_TOKENS = 4


class ExpertWeights(NamedTuple, Generic[Stack]):
    """The stacked weights of a layer's experts, each of which is an MLP."""

    up: Stack  # [experts, intermediate size, hidden size]; if gated, gate and up rows in turn
    down: Stack  # [experts, hidden size, intermediate size]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def unfused_moe(
    x: Tensor,
    router_logits: Tensor,
    routing: MoERouting,
    run_expert: Callable[[int, Tensor], Tensor],
    residual: Tensor | None,
) -> Tensor:
    """Call `run_expert(local index, its tokens)` for each expert in use, and return the weighted sum."""
    topk_weights, topk_ids = route_reference(router_logits, routing)
    total = torch.zeros_like(x, dtype=torch.float32)
    local_experts = routing.local_experts or range(router_logits.shape[1])
    for expert in topk_ids.unique().tolist():
        if expert in local_experts:
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            outputs = run_expert(expert - local_experts.start, x[tokens])
            total[tokens] += outputs * topk_weights[tokens, choices, None]
    return total.to(x.dtype) if residual is None else residual.add_(total)


def fused_moe_reference(
    x: Tensor,
    router_logits: Tensor,
    weights: ExpertWeights,
    routing: MoERouting,
    activation: Activation,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """Apply a MoE layer. `router_logits` is [tokens, experts]; the last two are as in `linear_reference`."""

    def run_expert(expert: int, tokens: Tensor) -> Tensor:
        up, down = weights.up[expert], weights.down[expert]
        up_bias, down_bias = (None if bias is None else bias[expert] for bias in weights[2:])
        intermediate = linear_reference(tokens, up, up_bias, activation=activation, invariant=invariant)
        return linear_reference(intermediate, down, down_bias)

    return unfused_moe(x, router_logits, routing, run_expert, residual)


@jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["expert_pairs"])
def _moe_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    quant: QuantParams,
    bias: tl.tensor,
    expert_counts: tl.tensor,
    expert_pairs: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A grouped GEMM. One program computes BLOCK_N outputs for BLOCK_M of one expert's (token, expert) pairs.

    Tiles of pairs are numbered expert after expert, so a program finds its expert by a prefix sum of the
    counts. The grid is an upper bound, and the programs past the last tile exit. Inputs are gathered and
    outputs scattered by pair, so no tokens are permuted in memory.
    """
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    n_start, tile, experts = tl.program_id(0) * BLOCK_N, tl.program_id(1), tl.arange(0, BLOCK_E)
    pdl_wait(HOPPER)
    counts = tl.load(expert_counts + experts, experts < NUM_EXPERTS, 0)
    is_earlier = tl.cumsum(tl.cdiv(counts, BLOCK_M)) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return
    expert_tile = tile - tl.sum(tl.where(is_earlier, tl.cdiv(counts, BLOCK_M), 0))
    list_index = expert_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = list_index < tl.sum(tl.where(experts == expert, counts, 0))
    pair = tl.load(expert_pairs + expert * num_tokens + list_index, mask, 0).to(tl.int64)[:, None]
    m, num_steps = pair // PAIRS_PER_INPUT, (K + BLOCK_K - 1) // BLOCK_K
    acc = gemm_mainloop(
        x, x_scales, weight, quant, m, expert * N + n_start, 0, num_steps, num_tokens, K, HOPPER
    )
    n = n_start + tl.arange(0, BLOCK_N)[None, :]
    if bias is not None:
        acc += tl.load(bias + expert * N + n, n < N).to(tl.float32)
    result, columns = activate(acc, n_start, ACTIVATION)
    OUT_WIDTH: tl.constexpr = N * result.shape[1] // BLOCK_N
    tl.store(out + pair * OUT_WIDTH + columns, result, mask[:, None] & (columns < OUT_WIDTH))


@jit
def _moe_sum(
    expert_outputs: tl.tensor,
    topk_weights: tl.tensor,
    expert_counts: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program sums BLOCK_N columns of one token's TOP_K expert outputs, weighted and in a fixed order.

    The first program also zeroes the experts' counts for the next layer.
    """
    token, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total, mask = tl.zeros((BLOCK_N,), tl.float32), n < HIDDEN_SIZE
    pdl_wait(HOPPER)
    if tl.program_id(0) + token == 0:
        for first in range(0, NUM_EXPERTS, BLOCK_N):
            tl.store(expert_counts + first + n, 0, first + n < NUM_EXPERTS)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        topk_weight = tl.load(topk_weights + pair)
        total += topk_weight * tl.load(expert_outputs + pair * HIDDEN_SIZE + n, mask).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * HIDDEN_SIZE + n, mask).to(tl.float32)
    tl.store(out + token * HIDDEN_SIZE + n, total, mask)


def _grouped_gemm(
    x: Tensor,
    weight: Weight | Repacked,
    bias: Tensor | None,
    activation: Activation | None,
    routed: RoutedTokens,
    tile: GemmTile,
    invariant: bool,
    zeroed: bool = False,
) -> Tensor:
    """Return one row for each pair. `x` has a row for each token if there is an activation, else each pair.

    With `zeroed`, the pairs of experts that are not in `routed` get rows of zeros.
    """
    num_experts, n, k = weight.shape
    num_tokens, top_k = routed.topk_weights.shape
    num_pairs = num_tokens * top_k
    pairs_per_input = top_k if activation else 1
    out = (x.new_zeros if zeroed else x.new_empty)(num_pairs, activated_width(n, activation))
    if isinstance(weight, Repacked):
        rows = ExpertRows(routed.expert_counts, routed.expert_pairs, pairs_per_input)
        operands = Operands(x, weight, bias, activation, out, experts=rows)
        is_gemv = num_tokens <= MAX_GEMV_TOKENS and not invariant
        return mixed_gemv(operands) if is_gemv else mixed_gemm(operands, tile)
    x_codes, x_scales = gemm_input(x, None, weight)
    _, weight_descriptor, quant = tiled_weight_operands(weight, x_scales is not None, tile)
    max_tiles = min(num_pairs // tile.block_m + num_experts, num_pairs)
    launch(
        _moe_gemm,
        (ceil_div(n, tile.block_n), max_tiles),
        # Operands.
        x=x_codes,
        x_scales=x_scales,
        weight=weight_descriptor,
        quant=quant,
        bias=bias,
        out=out,
        ACTIVATION=activation,
        N=n,
        K=k,
        # Routing.
        expert_counts=routed.expert_counts,
        expert_pairs=routed.expert_pairs,
        num_tokens=num_tokens,
        NUM_EXPERTS=num_experts,
        PAIRS_PER_INPUT=pairs_per_input,
        # Tiling.
        BLOCK_E=power_of_two(num_experts),
        BLOCK_M=tile.block_m,
        BLOCK_K=tile.block_k,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def fused_moe_triton(
    x: Tensor,
    router_logits: Tensor,
    weights: ExpertWeights,
    routing: MoERouting,
    activation: Activation,
    residual: Tensor | None = None,
    invariant: bool = False,
    tiles: Sequence[GemmTile] = (),
) -> Tensor:
    """`tiles` replace those of the up and the down GEMM, for tuning."""
    (num_tokens, hidden_size), num_experts = x.shape, router_logits.shape[1]
    up_tile, down_tile = tiles or (
        experts_tile(weight, projection, x.dtype, num_tokens, routing.top_k, num_experts, invariant)
        for projection, weight in zip(get_args(Projection), (weights.up, weights.down), strict=True)
    )
    routed = local = route_triton(router_logits, routing)
    if experts := routing.local_experts:
        own = slice(experts.start, experts.stop)
        local = routed._replace(
            expert_counts=routed.expert_counts[own], expert_pairs=routed.expert_pairs[own]
        )
    intermediate = _grouped_gemm(x, weights.up, weights.up_bias, activation, local, up_tile, invariant)
    expert_outputs = _grouped_gemm(
        intermediate,
        weights.down,
        weights.down_bias,
        None,
        local,
        down_tile,
        invariant,
        zeroed=local is not routed,
    )
    out = torch.empty_like(x) if residual is None else residual
    block_n = 256 if num_tokens <= 16 else 1024
    launch(
        _moe_sum,
        (ceil_div(hidden_size, block_n), num_tokens),
        expert_outputs=expert_outputs,
        topk_weights=routed.topk_weights,
        expert_counts=routed.expert_counts,
        residual=residual,
        out=out,
        HIDDEN_SIZE=hidden_size,
        TOP_K=routing.top_k,
        NUM_EXPERTS=num_experts,
        BLOCK_N=block_n,
    )
    return out
