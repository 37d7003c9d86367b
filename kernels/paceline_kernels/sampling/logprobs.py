"""A token's log-probability and rank, and the likeliest tokens beside it, with no softmax stored and no sort.

The first kernel takes one block of one row, and reduces it to its best logit, that logit's id, its share of
the softmax, and how many of its logits beat the token's. The second takes one row and merges the blocks. It
then pops the likeliest token once for each that is wanted, and rescans only the block that this came from.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two

# The int32 columns of a result. The ids of the likeliest tokens follow, and then their log-probabilities.
# Log-probabilities are float32 bits.
LOGPROB, RANK, TOP = range(3)

_LOGPROB, _RANK, _TOP = tl.constexpr(LOGPROB), tl.constexpr(RANK), tl.constexpr(TOP)
_NEVER = tl.constexpr(-float("inf"))
_BLOCK = 4096


def logprobs_reference(logits: Tensor, tokens: Tensor, num_top: Tensor, width: int) -> Tensor:
    """Return [rows, TOP + 2 * width] for each row's token and its `num_top` likeliest, at most `width`.

    Ties go to the lower id, as in greedy sampling. A row whose `num_top` or token is negative is skipped.
    """
    results = torch.zeros(len(logits), TOP + 2 * width, dtype=torch.int32, device=logits.device)
    rows = ((num_top >= 0) & (tokens >= 0)).nonzero()[:, 0]
    if not len(rows):
        return results
    # A row's sum depends on its alignment in memory, so give every row the same.
    logprobs = F.pad(logits[rows].float(), (0, -logits.shape[1] % 16), value=-torch.inf).log_softmax(-1)
    chosen = logprobs.gather(1, tokens[rows, None].long())
    results[rows, LOGPROB] = chosen[:, 0].view(torch.int32)
    results[rows, RANK] = (logprobs > chosen).sum(1).int() + 1
    if count := int(num_top[rows].max()):
        surprise = logprobs.abs().view(torch.int32).long()  # a positive float's bits are in its order
        ids = torch.arange(logprobs.shape[1], device=logits.device)
        best = (surprise << 32 | ids).topk(count, largest=False).indices
        results[rows, TOP : TOP + count] = best.int()
        results[rows, TOP + width : TOP + width + count] = logprobs.gather(1, best).view(torch.int32)
    return results


@jit
def _best(x: tl.tensor, ids: tl.tensor, eligible: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Return the highest eligible logit and its lowest id. The id is VOCAB if none is eligible."""
    peak = tl.max(tl.where(eligible, x, _NEVER))
    return peak, tl.min(tl.where(eligible & (x == peak), ids, VOCAB))


@jit
def _summarize_blocks(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_top: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    token = tl.load(tokens + row)
    if (tl.load(num_top + row) >= 0) & (token >= 0):
        x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, _NEVER).to(tl.float32)
        chosen = tl.load(logits + row * VOCAB + token).to(tl.float32)
        peak, peak_id = _best(x, ids, ids < VOCAB, VOCAB)
        summary = summaries + (row * tl.num_programs(0) + block) * 4
        tl.store(summary, peak)
        tl.store(summary + 1, peak_id.to(tl.float32))
        tl.store(summary + 2, tl.sum(tl.exp(x - tl.maximum(peak, -1e30))))
        tl.store(summary + 3, tl.sum((x > chosen).to(tl.float32)))


@jit(do_not_specialize=["width"])
def _merge_blocks(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_top: tl.tensor,
    summaries: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    logits += row * VOCAB
    results += row * (_TOP + 2 * width)
    pdl_wait(HOPPER)
    token, count = tl.load(tokens + row), tl.load(num_top + row)
    if (count >= 0) & (token >= 0):
        summary, inside = summaries + (row * NUM_BLOCKS + blocks) * 4, blocks < NUM_BLOCKS
        peaks, peak_ids = tl.load(summary, inside, _NEVER), tl.load(summary + 1, inside, VOCAB).to(tl.int32)
        peak = tl.max(peaks)
        log_mass = tl.log(tl.sum(tl.load(summary + 2, inside, 0.0) * tl.exp(peaks - peak)))
        logprob = tl.load(logits + token).to(tl.float32) - peak - log_mass
        tl.store(results + _LOGPROB, logprob.to(tl.int32, bitcast=True))
        tl.store(results + _RANK, tl.sum(tl.load(summary + 3, inside, 0.0)).to(tl.int32) + 1)
        for place in range(count):
            value, best = _best(peaks, peak_ids, peak_ids < VOCAB, VOCAB)
            best = tl.minimum(best, VOCAB - 1)  # logits that are NaN equal nothing
            tl.store(results + _TOP + place, best)
            tl.store(results + _TOP + width + place, (value - peak - log_mass).to(tl.int32, bitcast=True))
            ids = best // BLOCK * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, ids < VOCAB, _NEVER).to(tl.float32)
            comes_later = (x < value) | ((x == value) & (ids > best))
            next_value, next_id = _best(x, ids, comes_later & (ids < VOCAB), VOCAB)
            peaks = tl.where(blocks == best // BLOCK, next_value, peaks)
            peak_ids = tl.where(blocks == best // BLOCK, next_id, peak_ids)


def logprobs_triton(logits: Tensor, tokens: Tensor, num_top: Tensor, width: int) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = ceil_div(vocab_size, _BLOCK)
    results = torch.empty(num_rows, TOP + 2 * width, dtype=torch.int32, device=logits.device)
    shared: dict[str, Any] = {
        "logits": logits,
        "tokens": tokens,
        "num_top": num_top,
        "summaries": logits.new_empty(num_rows, num_blocks, 4, dtype=torch.float32),
        "VOCAB": vocab_size,
        "BLOCK": _BLOCK,
    }
    launch(_summarize_blocks, (num_blocks, num_rows), **shared)
    launch(
        _merge_blocks,
        (num_rows,),
        **shared,
        results=results,
        width=width,
        NUM_BLOCKS=num_blocks,
        PADDED_BLOCKS=power_of_two(num_blocks),
    )
    return results
