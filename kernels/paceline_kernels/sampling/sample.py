"""Sample each row's next token: the highest logit / temperature + Gumbel noise among those the filters keep.

The filters apply in the order min-p, top-k, top-p, and each keeps every token that ties with its last.

The first kernel takes one block of one row, and finds its unfiltered winner and its share of the softmax. The
second takes one row and never sorts. It turns min-p and top-k into a threshold, and rescans a block only if
that block wins with a token below it. For top-p it draws, and while the drawn token lies outside the nucleus,
draws again among the likelier ones. The noise stays the same, so that equals drawing from the nucleus itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paceline_kernels import slots as columns
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.sampling.noise import gumbel, gumbel_reference
from paceline_kernels.slots import MIN_P, NUM_TOKENS, SEED, TEMPERATURE, TOP_K, TOP_P, load_float

_NUM_TOKENS, _SEED, _STATE_WIDTH = (
    tl.constexpr(NUM_TOKENS),
    tl.constexpr(SEED),
    tl.constexpr(columns.STATE_WIDTH),
)
_TEMPERATURE, _MIN_P = tl.constexpr(TEMPERATURE), tl.constexpr(MIN_P)
_TOP_K, _TOP_P = tl.constexpr(TOP_K), tl.constexpr(TOP_P)
_NEVER = tl.constexpr(-float("inf"))
_BLOCK = 4096


def sample_reference(logits: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    """Return one int32 token for each row of `logits`. `state[slots]` holds their settings."""
    tokens = logits.argmax(-1).int()
    ids = torch.arange(logits.shape[1], device=logits.device)
    for index in state[slots, TEMPERATURE].nonzero().flatten().tolist():
        own = state[slots[index]]
        temperature, top_p, min_p = own.view(torch.float32)[[TEMPERATURE, TOP_P, MIN_P]]
        scaled = (logits[index].float() - logits[index].max()) / temperature
        kept = scaled >= min_p.log()
        if 0 < own[TOP_K] < len(ids):
            kept &= scaled >= scaled.topk(int(own[TOP_K])).values[-1]
        if top_p < 1:
            ranked = scaled[kept].sort(descending=True).values
            mass = ranked.double().exp().cumsum(0)
            if len(ranked):  # none is kept when the logits are NaN
                kept &= scaled >= ranked[(mass < top_p * mass[-1]).sum()]
        noise = gumbel_reference(own[SEED], own[SEED + 1], own[NUM_TOKENS], ids)
        tokens[index] = (scaled + noise).masked_fill(~kept, -torch.inf).argmax()
    return tokens


@jit
def _load(logits: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + ids, ids < VOCAB, _NEVER).to(tl.float32)


@jit
def _noise(own: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return gumbel(tl.load(own + _SEED), tl.load(own + _SEED + 1), tl.load(own + _NUM_TOKENS), ids)


@jit
def _summarize_blocks(
    logits: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Store one block's highest logit, its share of the softmax, and its winner's score and id."""
    index, part = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids = part * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    own = state + tl.load(slots + index) * _STATE_WIDTH
    temperature = load_float(own, _TEMPERATURE)
    x = _load(logits + index * VOCAB, ids, VOCAB)
    summary = summaries + (index * tl.num_programs(0) + part) * 4
    if temperature > 0:
        peak = tl.maximum(tl.max(x), -1e30)
        scaled = (x - peak) * (1 / temperature)
        tl.store(summary, peak)
        tl.store(summary + 1, tl.sum(tl.exp(scaled)))
        x = scaled + _noise(own, ids)
    score, winner = tl.max(x, 0, return_indices=True)
    tl.store(summary + 2, score)
    tl.store(summary + 3, (part * BLOCK + winner).to(tl.float32))


@jit
def _sort_key(x: tl.tensor, UNUSED_BITS: tl.constexpr) -> tl.tensor:
    """Map floats to integers in the same order, dropping the low bits that the logits' type never sets."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31) & 0x7FFFFFFF) >> UNUSED_BITS


@jit
def _kth_sort_key(
    logits: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, UNUSED_BITS: tl.constexpr
) -> tl.tensor:
    """Return the sort key of the k-th highest logit."""
    lane = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), _NEVER, tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, _load(logits, start + lane, VOCAB))
    keys = _sort_key(peaks, UNUSED_BITS)
    # The k-th highest of the lanes' peaks is a close lower bound, found without reading memory.
    top = tl.max(keys).to(tl.int64)
    low, high = tl.full((), -(1 << 31 - UNUSED_BITS), tl.int64), top
    while low < high:
        middle = (low + high + 1) >> 1
        enough = tl.sum((keys >= middle.to(tl.int32)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    # Then gallop upwards and bisect. Each pass moves a bound to a key that some logit really has.
    high, stride = top, tl.full((), 1, tl.int64)
    while low < high:
        probe = tl.minimum(low + stride, (low + high + 1) >> 1).to(tl.int32)
        counts = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), (1 << 31) - 1, tl.int32), tl.full((BLOCK,), -(1 << 31), tl.int32)
        for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
            key = _sort_key(_load(logits, start + lane, VOCAB), UNUSED_BITS)
            counts += (key >= probe).to(tl.int32)
            if UNUSED_BITS == 0:
                above = tl.where(key >= probe, tl.minimum(above, key), above)
                below = tl.where(key >= probe, below, tl.maximum(below, key))
        enough = tl.sum(counts) >= k
        if UNUSED_BITS == 0:
            new_low, new_high = tl.min(above), tl.max(below)
        else:  # 16-bit keys lie so close together that finding the real ones saves no pass
            new_low, new_high = probe, probe - 1
        low, high = tl.where(enough, new_low.to(tl.int64), low), tl.where(enough, high, new_high.to(tl.int64))
        stride = tl.minimum(stride * 4, 1 << 32)
    return low.to(tl.int32)


@jit
def _mass_above(
    logits: tl.tensor,
    threshold: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        x = _load(logits, start + tl.arange(0, BLOCK), VOCAB)
        mass += tl.where(x > threshold, tl.exp((x - peak) * inverse_temperature), 0.0)
    return tl.sum(mass)


@jit
def _float_below(key: tl.tensor) -> tl.tensor:
    """Return the float just under the one that `_sort_key(x, 0)` maps to `key`."""
    key = tl.where(key == 0, -(1 << 23) - 1, tl.maximum(key, -0x7F800000) - 1)  # skip -0 and the subnormals
    return (key ^ (key >> 31) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@jit
def _choose_token(
    logits: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    logits += index * VOCAB
    pdl_wait(HOPPER)
    own = state + tl.load(slots + index) * _STATE_WIDTH
    temperature = load_float(own, _TEMPERATURE)
    summary, inside = summaries + (index * NUM_BLOCKS + part) * 4, part < NUM_BLOCKS
    scores, winners = tl.load(summary + 2, inside, _NEVER), tl.load(summary + 3, inside, 0.0).to(tl.int32)
    if temperature == 0:
        token = tl.min(tl.where(scores == tl.max(scores), winners, VOCAB - 1))
    else:
        inverse_temperature, peaks = 1 / temperature, tl.load(summary, inside, _NEVER)
        peak = tl.max(peaks)
        offsets = (peaks - peak) * inverse_temperature
        total = tl.sum(tl.load(summary + 1, inside, 0.0) * tl.exp(offsets))

        top_k, top_p, min_p = tl.load(own + _TOP_K), load_float(own, _TOP_P), load_float(own, _MIN_P)
        threshold = tl.full((), _NEVER, tl.float32)  # only logits above it are kept
        if min_p > 0:
            threshold = _float_below(_sort_key(peak + tl.log(min_p) * temperature, 0))
        if (top_k > 0) & (top_k < VOCAB):
            threshold = tl.maximum(
                threshold,
                _float_below(_kth_sort_key(logits, top_k, VOCAB, BLOCK, UNUSED_BITS) << UNUSED_BITS),
            )
        if (threshold > _NEVER) & (top_p < 1):
            total = _mass_above(logits, threshold, peak, inverse_temperature, VOCAB, BLOCK)
        scores += offsets
        scores = tl.where((peaks > threshold) & (scores > _NEVER), scores, _NEVER)  # NaN goes too
        token, settled = 0, False
        while not settled:
            score, block = tl.max(scores, 0, return_indices=True)
            token = tl.sum(tl.where(part == block, winners, 0))
            drawn = _load(logits, token, VOCAB)
            if (drawn <= threshold) & (score > _NEVER):
                # That block's winner is filtered out. Other blocks need no second look unless theirs wins.
                ids = block * BLOCK + tl.arange(0, BLOCK)
                x = _load(logits, ids, VOCAB)
                kept = tl.where(x > threshold, (x - peak) * inverse_temperature + _noise(own, ids), _NEVER)
                score, winner = tl.max(kept, 0, return_indices=True)
                scores = tl.where(part == block, score, scores)
                winners = tl.where(part == block, block * BLOCK + winner, winners)
            elif (top_p < 1) & (score > _NEVER):
                above = _mass_above(logits, drawn, peak, inverse_temperature, VOCAB, BLOCK)
                settled = not ((above >= top_p * total) & (above > 0))
                threshold = drawn
            else:
                settled = True
    tl.store(tokens + index, tl.minimum(token, VOCAB - 1))  # NaN logits can elect a padding lane


def sample_triton(logits: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = ceil_div(vocab_size, _BLOCK)
    tokens = torch.empty_like(slots)
    shared: dict[str, Any] = {
        "logits": logits,
        "state": state,
        "slots": slots,
        "summaries": logits.new_empty(num_rows, num_blocks, 4, dtype=torch.float32),
        "VOCAB": vocab_size,
        "BLOCK": _BLOCK,
    }
    launch(_summarize_blocks, (num_blocks, num_rows), **shared)
    launch(
        _choose_token,
        (num_rows,),
        **shared,
        tokens=tokens,
        NUM_BLOCKS=num_blocks,
        PADDED_BLOCKS=power_of_two(num_blocks),
        UNUSED_BITS={torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}[logits.dtype],
        num_warps=16,
    )
    return tokens
