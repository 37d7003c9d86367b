"""The logits of the distribution that `sample` drew from: over the temperature, and -inf where filtered out.

Sampling never stores these, so this runs only for log-probabilities that are to describe that distribution.

One program takes one row, BLOCK logits at a time. Each filter keeps the tokens within some distance of the
highest logit. Min-p gives that distance directly. For top-k and top-p it is the least one that holds enough
tokens or enough mass, found by bisecting its float32 bits, with one pass over the row for each bit.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels import slots as columns
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch
from paceline_kernels.slots import MIN_P, NUM_TOP_LOGPROBS, TEMPERATURE, TOP_K, TOP_P, load_float

_STATE_WIDTH, _NUM_TOP_LOGPROBS = tl.constexpr(columns.STATE_WIDTH), tl.constexpr(NUM_TOP_LOGPROBS)
_TEMPERATURE, _MIN_P = tl.constexpr(TEMPERATURE), tl.constexpr(MIN_P)
_TOP_K, _TOP_P = tl.constexpr(TOP_K), tl.constexpr(TOP_P)
_NEVER = tl.constexpr(-float("inf"))
_BLOCK = 4096


def filter_logits_reference(logits: Tensor, state: Tensor, tokens: Tensor) -> Tensor:
    """Return float32 logits. `state` has a row of settings for each row, and `tokens` what it sampled.

    A sampled token is always kept, however the edge of a filter rounds. A greedy row is returned as it is.
    One that wants no log-probabilities, or whose token is negative, is undefined.
    """
    filtered = logits.to(torch.float32, copy=True)
    wanted = (state[:, TEMPERATURE] != 0) & (state[:, NUM_TOP_LOGPROBS] >= 0) & (tokens >= 0)
    for index in wanted.nonzero().flatten().tolist():
        row, top_k = filtered[index], int(state[index, TOP_K])
        temperature, top_p, min_p = state[index].view(torch.float32)[[TEMPERATURE, TOP_P, MIN_P]]
        distances = (row.max() - row) / temperature
        limit = -min_p.log()
        if 0 < top_k < len(row):
            limit = limit.minimum(distances.kthvalue(top_k).values)
        if top_p < 1 and len(ranked := distances[distances <= limit].sort().values):
            mass = (-ranked.double()).exp().cumsum(0)
            limit = ranked[(mass < top_p * mass[-1]).sum()]
        row.div_(temperature).masked_fill_(distances > limit.maximum(distances[tokens[index]]), -torch.inf)
    return filtered


@jit
def _weight_within(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    limit: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the number, or the mass, of the tokens within `limit` of the peak."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        distances = (peak - tl.load(logits + ids, ids < VOCAB, _NEVER).to(tl.float32)) / temperature
        is_within = (distances <= limit) & (ids < VOCAB)
        if BY_MASS:
            total += tl.where(is_within, tl.exp(-distances), 0.0)
        else:
            total += is_within.to(tl.float32)
    return tl.sum(total)


@jit
def _least_limit(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    limit: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the least distance that holds the `wanted` weight, or `limit` if that is less."""
    high = tl.abs(limit).to(tl.int32, bitcast=True)  # a positive float's bits are in its order
    low = high * 0
    while low < high:
        middle = low + (high - low) // 2
        distance = middle.to(tl.float32, bitcast=True)
        is_enough = _weight_within(logits, peak, temperature, distance, BY_MASS, VOCAB, BLOCK) >= wanted
        high = tl.where(is_enough, middle, high)
        low = tl.where(is_enough, low, middle + 1)
    return high.to(tl.float32, bitcast=True)


@jit
def _filter_rows(
    logits: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    filtered: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, filtered, own = logits + row * VOCAB, filtered + row * VOCAB, state + row * _STATE_WIDTH
    pdl_wait(HOPPER)
    token = tl.load(tokens + row)
    if (tl.load(own + _NUM_TOP_LOGPROBS) >= 0) & (token >= 0):
        is_sampled = load_float(own, _TEMPERATURE) > 0
        temperature = tl.where(is_sampled, load_float(own, _TEMPERATURE), 1.0)
        top_k, top_p = tl.load(own + _TOP_K), load_float(own, _TOP_P)
        peaks = tl.full((BLOCK,), _NEVER, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            peaks = tl.maximum(peaks, tl.load(logits + ids, ids < VOCAB, _NEVER).to(tl.float32))
        peak = tl.max(peaks)
        limit = -tl.log(tl.where(is_sampled, load_float(own, _MIN_P), 0.0))
        if is_sampled & (top_k > 0) & (top_k < VOCAB):
            limit = _least_limit(logits, peak, temperature, limit, top_k.to(tl.float32), False, VOCAB, BLOCK)
        if is_sampled & (top_p < 1):
            mass = _weight_within(logits, peak, temperature, limit, True, VOCAB, BLOCK)
            limit = _least_limit(logits, peak, temperature, limit, top_p * mass, True, VOCAB, BLOCK)
        limit = tl.maximum(limit, (peak - tl.load(logits + token).to(tl.float32)) / temperature)
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, ids < VOCAB, _NEVER).to(tl.float32)
            is_dropped = (peak - x) / temperature > limit
            scaled = tl.where(temperature == 1, x, x / temperature)  # a GPU's division is approximate
            tl.store(filtered + ids, tl.where(is_dropped, _NEVER, scaled), ids < VOCAB)


def filter_logits_triton(logits: Tensor, state: Tensor, tokens: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    filtered = torch.empty_like(logits, dtype=torch.float32)
    launch(
        _filter_rows,
        (num_rows,),
        logits=logits,
        state=state,
        tokens=tokens,
        filtered=filtered,
        VOCAB=vocab_size,
        BLOCK=_BLOCK,
        num_warps=8,
    )
    return filtered
