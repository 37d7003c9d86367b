"""Kernels for draft tokens, which lie in a slot's token buffer past its `NUM_TOKENS`.

N-gram lookup takes one program for each sequence. It scans the sequence in blocks, scoring every position by
how many of the last tokens it matches. Verification takes one warp for each sequence and a lane for each
draft: it keeps the sampled tokens up to and including the first that differs from its draft.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.sampling.noise import gumbel, gumbel_reference
from paceline_kernels.slots import NUM_COMPUTED, NUM_TOKENS, STATE_WIDTH

REJECTED = -1
MAX_DRAFTS = 31  # so that one warp verifies a sequence

_NUM_TOKENS, _NUM_COMPUTED = tl.constexpr(NUM_TOKENS), tl.constexpr(NUM_COMPUTED)
_STATE_WIDTH, _REJECTED = tl.constexpr(STATE_WIDTH), tl.constexpr(REJECTED)


def ngram_drafts_reference(
    state: Tensor, tokens: Tensor, slots: Tensor, max_ngram: int, num_drafts: int
) -> None:
    """Find the longest, then latest, earlier match of each slot's last tokens, and draft what followed it."""
    for slot, length in zip(slots.tolist(), state[slots, NUM_TOKENS].tolist(), strict=True):
        own, ends = tokens[slot], torch.arange(1, length, device=tokens.device)
        match_lens, matching = torch.zeros_like(ends), torch.ones_like(ends, dtype=torch.bool)
        for back in range(1, min(max_ngram, length - 1) + 1):
            matching &= (ends >= back) & (own[ends - back] == own[length - back])
            match_lens += matching
        start = int((match_lens * length + ends).max()) % length if length > 1 else 0
        drafts = own[length : length + num_drafts]
        # If the match is close to the end, what follows it repeats.
        drafts.copy_(own[start + torch.arange(len(drafts), device=own.device) % (length - start)])


def verify_drafts_reference(
    state: Tensor,
    tokens: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    logits_start_loc: Tensor,
    sampled: Tensor,
    synthetic_rates: Tensor | None = None,
) -> None:
    """Advance sequences as `advance_slots_reference` does, where each has sampled after every draft too.

    Sequence i sampled `sampled[logits_start_loc[i] : logits_start_loc[i + 1]]`. It gains those tokens up to
    and including the first that differs from its draft. Every token that is not gained becomes REJECTED.

    With `synthetic_rates`, one random number for each sequence decides instead: the drafts whose rate is
    above it are accepted, whatever was sampled.
    """
    query_lens, starts = query_start_loc.diff().tolist(), logits_start_loc.tolist()
    for slot, query_len, start, stop in zip(slots.tolist(), query_lens, starts, starts[1:], strict=False):
        if start == stop:  # padding
            continue
        own, length = sampled[start:stop], int(state[slot, NUM_TOKENS])
        num_computed = int(state[slot, NUM_COMPUTED]) + query_len - (len(own) - 1)
        num_gained = 0
        if num_computed == length:
            matches = own[:-1] == tokens[slot, length : length + len(own) - 1]
            if synthetic_rates is not None:
                key = tokens[slot, length - 1], tokens.new_tensor(slot), tokens.new_tensor(length)
                noise = gumbel_reference(*key, tokens.new_zeros((), dtype=torch.int64))
                matches = (-(-noise).exp()).exp() < synthetic_rates[: len(matches)]
            num_gained = 1 + int(matches.cumprod(0).sum())
            own[: num_gained - 1] = tokens[slot, length : length + num_gained - 1]
        tokens[slot, length : length + num_gained] = own[:num_gained]
        own[num_gained:] = REJECTED
        state[slot, NUM_TOKENS] = length + num_gained
        state[slot, NUM_COMPUTED] = num_computed + max(num_gained - 1, 0)


@jit(do_not_specialize=["num_drafts"])
def _ngram_drafts(
    state: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    num_drafts: tl.tensor,
    tokens_stride: tl.tensor,
    MAX_NGRAM: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    slot, lane = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    own, length = tokens + slot * tokens_stride, tl.load(state + slot * _STATE_WIDTH + _NUM_TOKENS)
    best = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        ends = first + lane
        match_lens, matching = tl.zeros((BLOCK,), tl.int32), ends < length
        for back in tl.static_range(1, MAX_NGRAM + 1):
            inside = (ends >= back) & (ends < length)
            wanted = tl.load(own + length - back, length >= back)
            matching &= inside & (tl.load(own + ends - back, inside) == wanted)
            match_lens += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(ends < length, match_lens * length + ends, 0))
    start = tl.max(best) % length
    drafts = tl.load(own + start + lane % (length - start))
    tl.store(own + length + lane, drafts, (lane < num_drafts) & (length + lane < tokens_stride))


@jit
def _verify_drafts(
    state: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    query_start_loc: tl.tensor,
    logits_start_loc: tl.tensor,
    sampled: tl.tensor,
    synthetic_rates: tl.tensor,
    tokens_stride: tl.tensor,
    LANES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    sequence, lane = tl.program_id(0), tl.arange(0, LANES)
    pdl_wait(HOPPER)
    start = tl.load(logits_start_loc + sequence)
    num_drafts = tl.load(logits_start_loc + sequence + 1) - start - 1
    if num_drafts >= 0:  # or it is padding
        slot = tl.load(slots + sequence).to(tl.int64)
        query_len = tl.load(query_start_loc + sequence + 1) - tl.load(query_start_loc + sequence)
        own = state + slot * _STATE_WIDTH
        length = tl.load(own + _NUM_TOKENS)
        num_computed = tl.load(own + _NUM_COMPUTED) + query_len - num_drafts
        drafts = tokens + slot * tokens_stride + length + lane
        picks = tl.load(sampled + start + lane, lane <= num_drafts)
        drafted = tl.load(drafts, lane < num_drafts)
        matches = drafted == picks
        if synthetic_rates is not None:
            last = tl.load(tokens + slot * tokens_stride + length - 1)
            noise = gumbel(last, slot.to(tl.int32), length, tl.zeros((LANES,), tl.int32))
            matches = tl.exp(-tl.exp(-noise)) < tl.load(synthetic_rates + lane, lane < num_drafts)
        num_accepted = tl.min(tl.where(matches & (lane < num_drafts), LANES, lane))
        num_gained = tl.where(num_computed == length, num_accepted + 1, 0)
        picks = tl.where(lane < num_accepted, drafted, picks)
        tl.store(drafts, picks, lane < num_gained)
        tl.store(sampled + start + lane, tl.where(lane < num_gained, picks, _REJECTED), lane <= num_drafts)
        tl.store(own + _NUM_TOKENS, length + num_gained)
        tl.store(own + _NUM_COMPUTED, num_computed + tl.maximum(num_gained - 1, 0))


def ngram_drafts_triton(
    state: Tensor, tokens: Tensor, slots: Tensor, max_ngram: int, num_drafts: int
) -> None:
    launch(
        _ngram_drafts,
        (len(slots),),
        state=state,
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        slots=slots,
        num_drafts=num_drafts,
        MAX_NGRAM=max_ngram,
        BLOCK=1024,
    )


def verify_drafts_triton(
    state: Tensor,
    tokens: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    logits_start_loc: Tensor,
    sampled: Tensor,
    synthetic_rates: Tensor | None = None,
) -> None:
    launch(
        _verify_drafts,
        (len(slots),),
        state=state,
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        slots=slots,
        query_start_loc=query_start_loc,
        logits_start_loc=logits_start_loc,
        sampled=sampled,
        synthetic_rates=synthetic_rates,
        LANES=power_of_two(MAX_DRAFTS + 1),
        num_warps=1,
    )
