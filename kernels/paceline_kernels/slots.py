"""The device's state for each request slot, and the kernels that open and close a step on it.

A step opens by turning each token's offset in its run into a position, and fetching the token there. It
closes by advancing each sequence and appending what it sampled. Both take one lane for each token or
sequence, so the host never needs to know a sampled token before it launches the next step.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

# The int32 columns of a slot's state. Fractions are float32 bits, and the seed takes two columns.
NUM_TOKENS, NUM_COMPUTED, TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED = range(7)
PROMPT_LEN, NUM_TOP_LOGPROBS, REPETITION_PENALTY, FREQUENCY_PENALTY, PRESENCE_PENALTY, NUM_BIASES = range(
    8, 14
)
STATE_WIDTH = 16
_STATE = struct.Struct("iififfq iifffi 8x")

_NUM_TOKENS, _NUM_COMPUTED = tl.constexpr(NUM_TOKENS), tl.constexpr(NUM_COMPUTED)
_STATE_WIDTH = tl.constexpr(STATE_WIDTH)
_BLOCK = 128


def slot_state(
    num_tokens: int,
    num_computed: int = 0,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int = 0,
    *,
    prompt_len: int = 0,
    num_top_logprobs: int = -1,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
    num_biases: int = 0,
) -> np.ndarray:
    """Pack a slot's state. A `num_top_logprobs` of -1 asks for no log-probabilities at all."""
    sampling = temperature, top_k, top_p, min_p, seed
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    packed = _STATE.pack(
        num_tokens, num_computed, *sampling, prompt_len, num_top_logprobs, *penalties, num_biases
    )
    return np.frombuffer(packed, np.int32)


@jit
def load_float(state: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Read a float32 column of one slot's state."""
    return tl.load(state + COLUMN).to(tl.float32, bitcast=True)


def gather_inputs_reference(
    state: Tensor, tokens: Tensor, token_slots: Tensor, positions: Tensor, ids: Tensor
) -> None:
    """Turn `positions` from offsets in each run into positions, and fetch the `ids` there."""
    positions += state[token_slots, NUM_COMPUTED]
    ids.copy_(tokens[token_slots, positions])


def advance_slots_reference(
    state: Tensor, tokens: Tensor, slots: Tensor, query_start_loc: Tensor, sampled: Tensor
) -> None:
    """Mark each sequence's run as computed. One that has now computed all its tokens gains `sampled`."""
    state[slots, NUM_COMPUTED] += query_start_loc[: len(slots) + 1].diff()
    at_end = state[slots, NUM_COMPUTED] == state[slots, NUM_TOKENS]
    slots = slots[at_end]
    tokens[slots, state[slots, NUM_TOKENS]] = sampled[at_end]
    state[slots, NUM_TOKENS] += 1


@jit(do_not_specialize=["num_tokens"])
def _compute_positions(
    state: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    num_tokens: tl.tensor,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < num_tokens
    pdl_wait(HOPPER)
    slot, offset = tl.load(token_slots + index, inside, 0), tl.load(positions + index, inside, 0)
    tl.store(positions + index, tl.load(state + slot * _STATE_WIDTH + _NUM_COMPUTED) + offset, inside)


@jit(do_not_specialize=["num_tokens"])
def _gather_token_ids(
    tokens: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    num_tokens: tl.tensor,
    tokens_stride: tl.tensor,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < num_tokens
    pdl_wait(HOPPER)
    slot, position = tl.load(token_slots + index, inside, 0), tl.load(positions + index, inside, 0)
    tl.store(ids + index, tl.load(tokens + slot.to(tl.int64) * tokens_stride + position, inside), inside)


@jit(do_not_specialize=["num_seqs"])
def _advance_slots(
    state: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    query_start_loc: tl.tensor,
    sampled: tl.tensor,
    num_seqs: tl.tensor,
    tokens_stride: tl.tensor,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < num_seqs
    pdl_wait(HOPPER)
    slot = tl.load(slots + index, inside, 0).to(tl.int64)
    query_len = tl.load(query_start_loc + index + 1, inside, 0) - tl.load(query_start_loc + index, inside, 0)
    own = state + slot * _STATE_WIDTH
    num_tokens, num_computed = tl.load(own + _NUM_TOKENS), tl.load(own + _NUM_COMPUTED) + query_len
    at_end = inside & (num_computed == num_tokens)
    tl.store(tokens + slot * tokens_stride + num_tokens, tl.load(sampled + index, inside), at_end)
    tl.store(own + _NUM_COMPUTED, num_computed, inside)
    tl.store(own + _NUM_TOKENS, num_tokens + 1, at_end)


def gather_inputs_triton(
    state: Tensor, tokens: Tensor, token_slots: Tensor, positions: Tensor, ids: Tensor
) -> None:
    grid = (ceil_div(len(ids), _BLOCK),)
    step: dict[str, Any] = {
        "token_slots": token_slots,
        "positions": positions,
        "num_tokens": len(ids),
        "BLOCK": _BLOCK,
    }
    launch(_compute_positions, grid, state=state, **step)
    # RoPE and attention read `positions` before their `pdl_wait`. This ordinary launch is what makes that
    # safe, for positions and for all other metadata written before it.
    launch(_gather_token_ids, grid, pdl=False, tokens=tokens, tokens_stride=tokens.stride(0), ids=ids, **step)


def advance_slots_triton(
    state: Tensor, tokens: Tensor, slots: Tensor, query_start_loc: Tensor, sampled: Tensor
) -> None:
    launch(
        _advance_slots,
        (ceil_div(len(slots), _BLOCK),),
        state=state,
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        slots=slots,
        query_start_loc=query_start_loc,
        sampled=sampled,
        num_seqs=len(slots),
        BLOCK=_BLOCK,
    )
