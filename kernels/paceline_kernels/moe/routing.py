"""MoE routing: send each token to the `top_k` experts that score highest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.workspace import current_workspace


class MoERouting(NamedTuple):
    """How a MoE layer turns its router's logits into experts and their weights."""

    top_k: int
    renormalize: bool = True  # scale a token's `top_k` weights so that they sum to 1
    sigmoid: bool = False  # an expert's weight is the sigmoid of its logit, not its share of a softmax
    # Added to the weights to choose the experts, but not to weight them.
    correction_bias: Tensor | None = None
    num_groups: int = 1  # a group of experts scores as its best one, or with a bias as its best two together
    topk_groups: int = 1  # experts are chosen from this many of the best groups
    routed_scaling_factor: float = 1.0
    local_experts: range | None = None  # under expert parallelism, this rank's; the others add nothing
    expert_scales: Tensor | None = None  # a learnt factor on each expert's final weight
    precomputed: bool = False  # the logits are already the experts' weights, and -inf for those not chosen


class RoutedTokens(NamedTuple):
    """The result of routing. A pair is one token's visit to one expert, numbered `token * top_k + choice`."""

    topk_weights: Tensor  # [tokens, top_k], float32
    # [experts]: each one's pairs. It lies in the workspace, so its last reader zeroes it.
    expert_counts: Tensor
    expert_pairs: Tensor  # [experts, tokens]: each row starts with that expert's pairs, in no fixed order


def _stable_topk(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def route_reference(router_logits: Tensor, routing: MoERouting) -> tuple[Tensor, Tensor]:
    """Return `topk_weights` and `topk_ids`, each [tokens, top_k]. A tie goes to the lower expert."""
    scores = router_logits.float()
    # On a CPU, a float32 sigmoid rounds an element by its place in the batch.
    weights = scores.double().sigmoid().float() if routing.sigmoid else scores.softmax(-1)
    if routing.precomputed:
        weights = scores
    if routing.correction_bias is not None:
        scores = weights + routing.correction_bias
    if routing.num_groups > 1:
        grouped = scores.unflatten(1, (routing.num_groups, -1))
        group_scores = grouped.topk(1 if routing.correction_bias is None else 2).values.sum(-1)
        best_groups = _stable_topk(group_scores, routing.topk_groups)
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, 0)
        scores = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    topk_ids = _stable_topk(scores, routing.top_k)
    topk_weights = weights.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(-1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        topk_weights *= routing.expert_scales[topk_ids]
    return topk_weights * routing.routed_scaling_factor, topk_ids


@jit
def _topk_order(scores: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Return 0 for the best score, 1 for the next and so on, and TOP_K for all outside the top k."""
    index, order = tl.arange(0, scores.shape[0]), tl.full(scores.shape, TOP_K, tl.int32)
    # These integers sort as the scores do, and a warp reduces integers in one instruction.
    keys = tl.abs(scores).to(tl.int32, bitcast=True)
    keys = tl.where(scores < 0, -keys, keys)
    for choice in tl.static_range(TOP_K):
        is_best = index == tl.min(tl.where(keys == tl.max(keys), index, scores.shape[0]))
        keys, order = tl.where(is_best, -0x7FFFFFFF, keys), tl.where(is_best, choice, order)
    return order


@jit(do_not_specialize=["num_tokens"])
def _moe_route(
    router_logits: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    topk_weights: tl.tensor,
    expert_counts: tl.tensor,
    expert_pairs: tl.tensor,
    num_tokens: tl.tensor,
    routed_scaling_factor: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    PRECOMPUTED: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One warp routes one token. It holds all the scores, padded to BLOCK_GROUPS groups of BLOCK_EXPERTS.

    It takes the best TOP_K by repeated argmax, and appends the token's pair to each of those experts' lists
    with an atomic counter, so nothing has to be sorted.
    """
    token, index = tl.program_id(0), tl.arange(0, BLOCK_GROUPS * BLOCK_EXPERTS)
    expert = index // BLOCK_EXPERTS * GROUP_SIZE + index % BLOCK_EXPERTS
    mask = (index // BLOCK_EXPERTS < NUM_GROUPS) & (index % BLOCK_EXPERTS < GROUP_SIZE)
    pdl_wait(HOPPER)
    scores = tl.load(router_logits + token * NUM_GROUPS * GROUP_SIZE + expert, mask).to(tl.float32)
    # A padding token's logits may be NaN, and it must still choose distinct experts.
    scores = tl.where(mask, tl.where(tl.abs(scores) < 1e30, scores, -1e30), -float("inf"))
    if PRECOMPUTED:
        weights = scores
    elif SIGMOID:
        weights = tl.sigmoid(scores)
    else:
        weights = tl.exp(scores - tl.max(scores))
        weights /= tl.sum(weights)
    if correction_bias is not None:
        scores = weights + tl.load(correction_bias + expert, mask, -float("inf")).to(tl.float32)
    if NUM_GROUPS > 1:
        grouped = scores.reshape(BLOCK_GROUPS, BLOCK_EXPERTS)
        group_scores, best = tl.max(grouped, 1, return_indices=True)
        if correction_bias is not None:
            others = tl.where(tl.arange(0, BLOCK_EXPERTS) == best[:, None], -float("inf"), grouped)
            group_scores += tl.max(others, 1)
        kept = _topk_order(group_scores, TOPK_GROUPS) < TOPK_GROUPS
        scores = tl.where(kept[:, None], grouped, -float("inf")).reshape(BLOCK_GROUPS * BLOCK_EXPERTS)
    choice = _topk_order(scores, TOP_K)
    chosen, pair = choice < TOP_K, token * TOP_K + choice
    if RENORMALIZE:
        weights /= tl.sum(tl.where(chosen, weights, 0.0)) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + expert, mask).to(tl.float32)
    tl.store(topk_weights + pair, weights * routed_scaling_factor, chosen)
    list_index = tl.atomic_add(expert_counts + expert, 1, chosen, sem="relaxed")
    tl.store(expert_pairs + expert * num_tokens + list_index, pair, chosen)


def route_triton(router_logits: Tensor, routing: MoERouting) -> RoutedTokens:
    num_tokens, num_experts = router_logits.shape
    group_size, block_groups = num_experts // routing.num_groups, power_of_two(routing.num_groups)
    routed = RoutedTokens(
        topk_weights=router_logits.new_empty(num_tokens, routing.top_k, dtype=torch.float32),
        expert_counts=current_workspace(router_logits.device).expert_counts[:num_experts],
        expert_pairs=router_logits.new_empty(num_experts, num_tokens, dtype=torch.int32),
    )
    launch(
        _moe_route,
        (num_tokens,),
        # Input and outputs.
        router_logits=router_logits,
        num_tokens=num_tokens,
        topk_weights=routed.topk_weights,
        expert_counts=routed.expert_counts,
        expert_pairs=routed.expert_pairs,
        # Scoring.
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        PRECOMPUTED=routing.precomputed,
        RENORMALIZE=routing.renormalize,
        correction_bias=routing.correction_bias,
        expert_scales=routing.expert_scales,
        routed_scaling_factor=float(routing.routed_scaling_factor),
        # Groups of experts, and their padded sizes.
        NUM_GROUPS=routing.num_groups,
        TOPK_GROUPS=routing.topk_groups,
        GROUP_SIZE=group_size,
        BLOCK_GROUPS=block_groups,
        BLOCK_EXPERTS=max(power_of_two(group_size), 32 // block_groups),
        num_warps=1,
    )
    return routed
