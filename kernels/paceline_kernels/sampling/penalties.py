"""Logit biases, then repetition, frequency and presence penalties, in place on float32 logits.

The work is sparse: it touches only the logits of tokens that are biased or that the sequence holds. A program
takes one row at a time and passes over its sequence twice. The first pass counts each token into a scratch
row of zeros. The second swaps each count for zero again, so exactly one lane gets a token's count and applies
its penalty. No state outlives the step, so drafts and preemption need no bookkeeping.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels import slots as columns
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch
from paceline_kernels.slots import load_float

MAX_PROGRAMS = 128  # each has a scratch row

_NUM_TOKENS, _PROMPT_LEN = tl.constexpr(columns.NUM_TOKENS), tl.constexpr(columns.PROMPT_LEN)
_NUM_BIASES, _STATE_WIDTH = tl.constexpr(columns.NUM_BIASES), tl.constexpr(columns.STATE_WIDTH)
_REPETITION = tl.constexpr(columns.REPETITION_PENALTY)
_FREQUENCY, _PRESENCE = tl.constexpr(columns.FREQUENCY_PENALTY), tl.constexpr(columns.PRESENCE_PENALTY)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def penalty_scratch(max_rows: int, vocab_size: int, device: torch.device) -> Tensor:
    """Allocate the counts that `apply_penalties` works in. It leaves them zero."""
    return torch.zeros(min(max_rows, MAX_PROGRAMS), vocab_size, dtype=torch.int32, device=device)


def apply_penalties_reference(
    logits: Tensor, state: Tensor, slots: Tensor, tokens: Tensor, biases: Tensor, scratch: Tensor
) -> None:
    """Row i has the settings `state[i]`, and follows the first `NUM_TOKENS` of `tokens[slots[i]]`.

    `biases` is [slots, 2, entries] of int32: distinct token ids, then their biases as float32 bits.
    """
    floats = state.view(torch.float32)
    for row, own, own_floats, slot in zip(
        logits, state.tolist(), floats.tolist(), slots.tolist(), strict=True
    ):
        if num_biases := own[columns.NUM_BIASES]:
            ids, values = biases[slot, :, :num_biases]
            row[ids] += values.view(torch.float32)
        repetition, frequency, presence = own_floats[
            columns.REPETITION_PENALTY : columns.PRESENCE_PENALTY + 1
        ]
        if (repetition, frequency, presence) != (1, 0, 0):
            sequence = tokens[slot, : own[columns.NUM_TOKENS]]
            seen, places = sequence.unique(return_inverse=True)
            counts = places[own[columns.PROMPT_LEN] :].bincount(minlength=len(seen))
            x = row[seen]
            penalised = torch.where(x > 0, x / repetition, x * repetition)
            penalised -= frequency * counts + presence * (counts > 0)
            row[seen] = torch.where(x.isinf(), x, penalised.clamp(-_LARGEST.value, _LARGEST.value))


@jit(do_not_specialize=["num_rows"])
def _apply_penalties(
    logits: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    biases: tl.tensor,
    scratch: tl.tensor,
    num_rows: tl.tensor,
    tokens_stride: tl.tensor,
    VOCAB: tl.constexpr,
    MAX_BIASES: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    lane, counts = tl.arange(0, BLOCK), scratch + tl.program_id(0).to(tl.int64) * VOCAB
    pdl_wait(HOPPER)
    for index in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        own, slot = state + index * _STATE_WIDTH, tl.load(slots + index).to(tl.int64)
        row = logits + tl.cast(index, tl.int64) * VOCAB
        num_biases, own_biases = tl.load(own + _NUM_BIASES), biases + slot * 2 * MAX_BIASES
        for start in range(0, num_biases, BLOCK):
            inside = start + lane < num_biases
            ids = tl.load(own_biases + start + lane, inside, 0)
            values = tl.load(own_biases + MAX_BIASES + start + lane, inside, 0).to(tl.float32, bitcast=True)
            tl.store(row + ids, tl.load(row + ids, inside) + values, inside)

        repetition = load_float(own, _REPETITION)
        frequency, presence = load_float(own, _FREQUENCY), load_float(own, _PRESENCE)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            sequence = tokens + slot * tokens_stride
            length, prompt_len = tl.load(own + _NUM_TOKENS), tl.load(own + _PROMPT_LEN)
            first = tl.where(repetition != 1, 0, prompt_len)  # only the repetition penalty counts the prompt
            # The lowest bit of a count says that the prompt has the token. The others count the output.
            for start in range(first, length, BLOCK):
                positions = start + lane
                ids = tl.load(sequence + positions, positions < length, 0)
                tl.atomic_or(counts + ids, 1, positions < tl.minimum(prompt_len, length), sem="relaxed")
                tl.atomic_add(
                    counts + ids, 2, (positions >= prompt_len) & (positions < length), sem="relaxed"
                )
            tl.debug_barrier()
            for start in range(first, length, BLOCK):
                inside = start + lane < length
                ids = tl.load(sequence + start + lane, inside, 0)
                count = tl.atomic_xchg(counts + ids, 0, inside, sem="relaxed")
                is_first = inside & (count != 0)
                x = tl.load(row + ids, is_first, 0.0)
                penalised = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
                penalised -= frequency * (count >> 1) + tl.where(count > 1, presence, 0.0)
                penalised = tl.minimum(tl.maximum(penalised, -_LARGEST), _LARGEST)
                tl.store(row + ids, penalised, is_first & (tl.abs(x) <= _LARGEST))
            tl.debug_barrier()


def apply_penalties_triton(
    logits: Tensor, state: Tensor, slots: Tensor, tokens: Tensor, biases: Tensor, scratch: Tensor
) -> None:
    launch(
        _apply_penalties,
        (min(len(logits), len(scratch)),),
        logits=logits,
        num_rows=len(logits),
        VOCAB=logits.shape[1],
        state=state,
        slots=slots,
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        biases=biases,
        MAX_BIASES=biases.shape[2],
        scratch=scratch,
        BLOCK=1024,
        num_warps=8,
    )
