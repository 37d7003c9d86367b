"""Draft tokens lie in a row's buffer, past its length. One operation guesses them, and one checks them."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.slots import COMPUTED, LENGTH, STATE_WIDTH

REJECTED = -1
MOST_DRAFTS = 31  # so that one warp checks a row

_LENGTH, _COMPUTED, _WIDTH = tl.constexpr(LENGTH), tl.constexpr(COMPUTED), tl.constexpr(STATE_WIDTH)
_REJECTED = tl.constexpr(REJECTED)


def look_up_drafts_reference(state: Tensor, tokens: Tensor, rows: Tensor, longest: int, count: int) -> None:
    """Find the longest, then latest, earlier match of each row's last tokens, and draft what followed it."""
    for row, length in zip(rows.tolist(), state[rows, LENGTH].tolist(), strict=True):
        own, ends = tokens[row], torch.arange(1, length, device=tokens.device)
        matched, matching = torch.zeros_like(ends), torch.ones_like(ends, dtype=torch.bool)
        for back in range(1, min(longest, length - 1) + 1):
            matching &= (ends >= back) & (own[ends - back] == own[length - back])
            matched += matching
        start = int((matched * length + ends).max()) % length if length > 1 else 0
        drafts = own[length : length + count]
        drafts.copy_(
            own[start + torch.arange(len(drafts), device=own.device) % (length - start)]
        )  # a short period repeats


def accept_drafts_reference(
    state: Tensor, tokens: Tensor, rows: Tensor, counts: Tensor, sampled: Tensor
) -> None:
    """`rows.advance_rows_reference`, where an entry whose count is -d checked its row's dth draft.

    Its token is gained if that draft and those before it are what was sampled, and is otherwise REJECTED.
    """
    right = False
    for entry, (row, count) in enumerate(zip(rows.tolist(), counts.tolist(), strict=True)):
        if count < 0 and not right:
            sampled[entry] = REJECTED
            continue
        length, computed = int(state[row, LENGTH]), int(state[row, COMPUTED]) + (1 if count < 0 else count)
        state[row, COMPUTED], right = computed, False
        if computed == length:
            right = bool(tokens[row, length] == sampled[entry])
            tokens[row, length], state[row, LENGTH] = sampled[entry], length + 1


@jit(do_not_specialize=["count"])
def _look_up_drafts(
    state: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    own, length, index = tokens + row * width, tl.load(state + row * _WIDTH + _LENGTH), tl.arange(0, BLOCK)
    best = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        ends = first + index
        matched, matching = tl.zeros((BLOCK,), tl.int32), ends < length
        for back in tl.static_range(1, LONGEST + 1):
            inside = (ends >= back) & (ends < length)
            matching &= inside & (
                tl.load(own + ends - back, inside) == tl.load(own + length - back, length >= back)
            )
            matched += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(ends < length, matched * length + ends, 0))
    start = tl.max(best) % length
    drafts = tl.load(own + start + index % (length - start))
    tl.store(own + length + index, drafts, (index < count) & (length + index < width))


@jit(do_not_specialize=["entries"])
def _accept_drafts(
    state: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    sampled: tl.tensor,
    entries: tl.tensor,
    width: tl.tensor,
    DEPTHS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A row's first entry does the work of all of them."""
    first, depth = tl.program_id(0), tl.arange(0, DEPTHS)
    pdl_wait(HOPPER)
    row, count = tl.load(rows + first).to(tl.int64), tl.load(counts + first)
    if count > 0:
        own = state + row * _WIDTH
        length, computed = tl.load(own + _LENGTH), tl.load(own + _COMPUTED) + count
        inside = first + depth < tl.where(computed == length, entries, 0)  # none, for part of a prompt
        mine = inside & (tl.load(rows + first + depth, inside) == row)
        drafts, picks = tokens + row * width + length + depth, tl.load(sampled + first + depth, mine)
        wrong = tl.min(tl.where(mine & (tl.load(drafts, mine) == picks), DEPTHS, depth))
        gained = tl.minimum(wrong + 1, tl.sum(mine.to(tl.int32)))
        tl.store(drafts, picks, depth < gained)
        tl.store(sampled + first + depth, _REJECTED, mine & (depth >= gained))
        tl.store(own + _LENGTH, length + gained)
        tl.store(own + _COMPUTED, computed + tl.maximum(gained - 1, 0))


def look_up_drafts_triton(state: Tensor, tokens: Tensor, rows: Tensor, longest: int, count: int) -> None:
    launch(_look_up_drafts, (len(rows),), state, tokens, rows, count, tokens.shape[1], longest, 1024)


def accept_drafts_triton(
    state: Tensor, tokens: Tensor, rows: Tensor, counts: Tensor, sampled: Tensor
) -> None:
    sizes = len(rows), tokens.shape[1], power_of_two(MOST_DRAFTS + 1)
    launch(_accept_drafts, (len(rows),), state, tokens, rows, counts, sampled, *sizes, num_warps=1)
