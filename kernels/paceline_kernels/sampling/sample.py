"""Pick each row's next token: the highest logit / temperature + Gumbel noise that the filters keep.

The filters apply in the order min-p, top-k, top-p, and each keeps every token that ties with its last.
The kernel never sorts. For top-p it draws, and while the drawn token lies outside the nucleus, draws again
among the likelier ones. The noise stays the same, so the result is that of drawing from the nucleus itself.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels import slots as columns
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.sampling.noise import gumbel, gumbel_reference
from paceline_kernels.slots import LENGTH, MIN_P, SEED, TEMPERATURE, TOP_K, TOP_P

_LENGTH, _SEED, _WIDTH = tl.constexpr(LENGTH), tl.constexpr(SEED), tl.constexpr(columns.STATE_WIDTH)
_TEMPERATURE, _MIN_P = tl.constexpr(TEMPERATURE), tl.constexpr(MIN_P)
_TOP_K, _TOP_P = tl.constexpr(TOP_K), tl.constexpr(TOP_P)
_NEVER = tl.constexpr(-float("inf"))


def sample_reference(logits: Tensor, state: Tensor, rows: Tensor) -> Tensor:
    """Return one int32 token for each row of `logits`. `state[rows]` holds their settings."""
    tokens = logits.argmax(-1).int()
    ids = torch.arange(logits.shape[1], device=logits.device)
    for index in state[rows, TEMPERATURE].nonzero().flatten().tolist():
        own = state[rows[index]]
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
        noise = gumbel_reference(own[SEED], own[SEED + 1], own[LENGTH], ids)
        tokens[index] = (scaled + noise).masked_fill(~kept, -torch.inf).argmax()
    return tokens


@jit
def _fraction(own: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(own + COLUMN).to(tl.float32, bitcast=True)


@jit
def _load(logits: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(logits + ids, ids < V, _NEVER).to(tl.float32)


@jit
def _noise(own: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return gumbel(tl.load(own + _SEED), tl.load(own + _SEED + 1), tl.load(own + _LENGTH), ids)


@jit
def _scan(
    logits: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Summarise one block of one row, unfiltered: its peak, its mass, and its winner's score and id."""
    index, part = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids = part * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    own = state + tl.load(rows + index) * _WIDTH
    temperature = _fraction(own, _TEMPERATURE)
    x = _load(logits + index * V, ids, V)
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
def _key(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Integers in the order of the floats, less the low bits that the logits' type never sets."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31) & 0x7FFFFFFF) >> SHIFT


@jit
def _kth_key(
    logits: tl.tensor, k: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """The key of the k-th highest logit."""
    lane = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), _NEVER, tl.float32)
    for start in tl.range(0, V, BLOCK, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, _load(logits, start + lane, V))
    keys = _key(peaks, SHIFT)
    # The k-th highest of the lanes' peaks is a close lower bound, found without reading memory.
    top = tl.max(keys).to(tl.int64)
    low, high = tl.full((), -(1 << 31 - SHIFT), tl.int64), top
    while low < high:
        probe = (low + high + 1) >> 1
        enough = tl.sum((keys >= probe.to(tl.int32)).to(tl.int32)) >= k
        low, high = tl.where(enough, probe, low), tl.where(enough, high, probe - 1)
    high, stride = top, tl.full((), 1, tl.int64)
    while low < high:
        probe = tl.minimum(low + stride, (low + high + 1) >> 1)
        counts = tl.zeros((BLOCK,), tl.int32)
        for start in tl.range(0, V, BLOCK, loop_unroll_factor=4):
            counts += (_key(_load(logits, start + lane, V), SHIFT) >= probe.to(tl.int32)).to(tl.int32)
        enough = tl.sum(counts) >= k
        low, high = tl.where(enough, probe, low), tl.where(enough, high, probe - 1)
        stride = tl.minimum(stride * 4, 1 << 32)
    return low.to(tl.int32)


@jit
def _mass_above(
    logits: tl.tensor,
    level: tl.tensor,
    peak: tl.tensor,
    inverse: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, V, BLOCK, loop_unroll_factor=4):
        x = _load(logits, start + tl.arange(0, BLOCK), V)
        mass += tl.where(x > level, tl.exp((x - peak) * inverse), 0.0)
    return tl.sum(mass)


@jit
def _float_below(key: tl.tensor) -> tl.tensor:
    """The float just under the one that `_key(x, 0)` maps to `key`."""
    key = tl.where(key == 0, -(1 << 23) - 1, tl.maximum(key, -0x7F800000) - 1)  # skip -0 and the subnormals
    return (key ^ (key >> 31) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@jit
def _choose(
    logits: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHIFT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_PARTS)
    logits += index * V
    pdl_wait(HOPPER)
    own = state + tl.load(rows + index) * _WIDTH
    temperature = _fraction(own, _TEMPERATURE)
    summary, inside = summaries + (index * PARTS + part) * 4, part < PARTS
    scores, winners = tl.load(summary + 2, inside, _NEVER), tl.load(summary + 3, inside, 0.0).to(tl.int32)
    if temperature == 0:
        token = tl.min(tl.where(scores == tl.max(scores), winners, V - 1))
    else:
        inverse, peaks = 1 / temperature, tl.load(summary, inside, _NEVER)
        peak = tl.max(peaks)
        offsets = (peaks - peak) * inverse
        total = tl.sum(tl.load(summary + 1, inside, 0.0) * tl.exp(offsets))

        top_k, top_p, min_p = tl.load(own + _TOP_K), _fraction(own, _TOP_P), _fraction(own, _MIN_P)
        level = tl.full((), _NEVER, tl.float32)  # only logits above it are kept
        if min_p > 0:
            level = _float_below(_key(peak + tl.log(min_p) * temperature, 0))
        if (top_k > 0) & (top_k < V):
            level = tl.maximum(level, _float_below(_kth_key(logits, top_k, V, BLOCK, SHIFT) << SHIFT))
        if (level > _NEVER) & (top_p < 1):
            total = _mass_above(logits, level, peak, inverse, V, BLOCK)
        scores += offsets
        scores = tl.where((peaks > level) & (scores > _NEVER), scores, _NEVER)  # NaN goes too
        token, settled = 0, False
        while not settled:
            score, block = tl.max(scores, 0, return_indices=True)
            token = tl.sum(tl.where(part == block, winners, 0))
            drawn = _load(logits, token, V)
            if (drawn <= level) & (score > _NEVER):
                # That block's winner is filtered out. Other blocks need no second look unless theirs wins.
                ids = block * BLOCK + tl.arange(0, BLOCK)
                x = _load(logits, ids, V)
                kept = tl.where(x > level, (x - peak) * inverse + _noise(own, ids), _NEVER)
                score, winner = tl.max(kept, 0, return_indices=True)
                scores = tl.where(part == block, score, scores)
                winners = tl.where(part == block, block * BLOCK + winner, winners)
            elif (top_p < 1) & (score > _NEVER):
                above = _mass_above(logits, drawn, peak, inverse, V, BLOCK)
                settled = not ((above >= top_p * total) & (above > 0))
                level = drawn
            else:
                settled = True
    tl.store(tokens + index, tl.minimum(token, V - 1))  # NaN logits can elect a padding lane


def sample_triton(logits: Tensor, state: Tensor, rows: Tensor) -> Tensor:
    (count, vocab), block = logits.shape, 4096
    parts = ceil_div(vocab, block)
    summaries = logits.new_empty(count, parts, 4, dtype=torch.float32)
    tokens = torch.empty_like(rows)
    unused_bits = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}[logits.dtype]
    launch(_scan, (parts, count), logits, state, rows, summaries, vocab, block)
    launch(
        _choose,
        (count,),
        *(logits, state, rows, summaries, tokens),
        *(vocab, parts, power_of_two(parts), block, unused_bits),
        num_warps=16,
    )
    return tokens
