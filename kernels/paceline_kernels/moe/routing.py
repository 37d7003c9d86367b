"""Send each token to its highest-scoring experts."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.workspace import current_workspace


class Routing(NamedTuple):
    chosen: int  # experts a token
    renormalize: bool = True  # the chosen experts' shares sum to 1
    sigmoid: bool = False  # an expert's share is the sigmoid of its logit, not its part of a softmax
    bias: Tensor | None = None  # added to the shares for choosing alone
    groups: int = 1  # a group scores as its best expert, or with a bias as its best two together
    kept_groups: int = 1
    gain: float = 1.0
    held: range | None = None  # the experts whose weights are here, if not all; the others add nothing


class Assignment(NamedTuple):
    """A pair is token * chosen + rank: one token's visit to one expert."""

    shares: Tensor  # [tokens, chosen], float32
    counts: Tensor  # [experts]; whoever reads them last must zero them
    members: Tensor  # [experts, tokens]: each expert's first `counts` pairs, in no fixed order


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route_reference(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's shares and experts, [tokens, chosen]. Ties go to the lower expert."""
    scores = logits.float()
    shares = scores.sigmoid() if routing.sigmoid else scores.softmax(-1)
    if routing.bias is not None:
        scores = shares + routing.bias
    if routing.groups > 1:
        grouped = scores.unflatten(1, (routing.groups, -1))
        merits = grouped.topk(1 if routing.bias is None else 2).values.sum(-1)
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter_(1, _best(merits, routing.kept_groups), 0)
        scores = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    experts = _best(scores, routing.chosen)
    shares = shares.gather(1, experts)
    if routing.renormalize:
        shares /= shares.sum(-1, keepdim=True) + 1e-20
    return shares * routing.gain, experts


@jit
def _ranks(scores: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The places of the best COUNT scores, and COUNT for the others."""
    index, rank = tl.arange(0, scores.shape[0]), tl.full(scores.shape, COUNT, tl.int32)
    for place in tl.static_range(COUNT):
        best = index == tl.argmax(scores, 0)
        scores, rank = tl.where(best, -float("inf"), scores), tl.where(best, place, rank)
    return rank


@jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    gain: tl.tensor,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BG: tl.constexpr,
    BS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, place = tl.program_id(0), tl.arange(0, BG * BS)
    expert, real = place // BS * SIZE + place % BS, (place // BS < GROUPS) & (place % BS < SIZE)
    pdl_wait(HOPPER)
    scores = tl.load(logits + token * GROUPS * SIZE + expert, real).to(tl.float32)
    # Padding may hold NaN, and must still choose distinct experts.
    scores = tl.where(real, tl.where(tl.abs(scores) < 1e30, scores, -1e30), -float("inf"))
    if SIGMOID:
        weights = tl.sigmoid(scores)
    else:
        weights = tl.exp(scores - tl.max(scores))
        weights /= tl.sum(weights)
    if bias is not None:
        scores = weights + tl.load(bias + expert, real, -float("inf")).to(tl.float32)
    if GROUPS > 1:
        grouped = scores.reshape(BG, BS)
        merits, leaders = tl.max(grouped, 1, return_indices=True)
        if bias is not None:
            merits += tl.max(tl.where(tl.arange(0, BS) == leaders[:, None], -float("inf"), grouped), 1)
        kept = _ranks(merits, KEPT_GROUPS) < KEPT_GROUPS
        scores = tl.where(kept[:, None], grouped, -float("inf")).reshape(BG * BS)
    rank = _ranks(scores, CHOSEN)
    taken, pair = rank < CHOSEN, token * CHOSEN + rank
    if RENORMALIZE:
        weights /= tl.sum(tl.where(taken, weights, 0.0)) + 1e-20
    tl.store(shares + pair, weights * gain, taken)
    slot = tl.atomic_add(counts + expert, 1, taken, sem="relaxed")
    tl.store(members + expert * tokens + slot, pair, taken)


def route_triton(logits: Tensor, routing: Routing) -> Assignment:
    tokens, experts = logits.shape
    size, padded_groups = experts // routing.groups, power_of_two(routing.groups)
    out = Assignment(
        logits.new_empty(tokens, routing.chosen, dtype=torch.float32),
        current_workspace(logits.device).arrivals[
            :experts
        ],  # zeroing them here would break the chain of launches
        logits.new_empty(experts, tokens, dtype=torch.int32),
    )
    launch(
        _route,
        (tokens,),
        *(logits, routing.bias, *out, tokens, float(routing.gain)),
        *(routing.chosen, routing.renormalize, routing.sigmoid, routing.groups, routing.kept_groups),
        *(size, padded_groups, max(power_of_two(size), 32 // padded_groups)),
        num_warps=1,
    )
    return out
