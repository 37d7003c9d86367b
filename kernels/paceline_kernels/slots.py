"""The device's record of each running request, and the two operations that open and close a step on it."""

from __future__ import annotations

import struct

import numpy as np
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

# A row's state is these int32 columns. The fractions are float32 bits, and the seed takes two.
LENGTH, COMPUTED, TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED = range(7)
STATE_WIDTH = 8

_LENGTH, _COMPUTED, _WIDTH = tl.constexpr(LENGTH), tl.constexpr(COMPUTED), tl.constexpr(STATE_WIDTH)
_BLOCK = 128


def row_state(
    length: int, computed: int, temperature: float, top_k: int, top_p: float, min_p: float, seed: int
) -> np.ndarray:
    """`length` tokens are known, and the first `computed` of them are in the cache."""
    return np.frombuffer(
        struct.pack("iififfq", length, computed, temperature, top_k, top_p, min_p, seed), np.int32
    )


def gather_inputs_reference(
    state: Tensor, tokens: Tensor, rows: Tensor, positions: Tensor, ids: Tensor
) -> None:
    """Make `positions` absolute, from offsets past what each row has computed, and fetch their `ids`."""
    positions += state[rows, COMPUTED]
    ids.copy_(tokens[rows, positions])


def advance_rows_reference(
    state: Tensor, tokens: Tensor, rows: Tensor, counts: Tensor, sampled: Tensor
) -> None:
    """Mark `counts` more tokens as computed. A row that has computed all it knows gains its token."""
    state[rows, COMPUTED] += counts
    done = state[rows, COMPUTED] == state[rows, LENGTH]
    rows = rows[done]
    tokens[rows, state[rows, LENGTH]] = sampled[done]
    state[rows, LENGTH] += 1


@jit(do_not_specialize=["count"])
def _gather_inputs(
    state: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    pdl_wait(HOPPER)
    row = tl.load(rows + index, inside, 0).to(tl.int64)
    position = tl.load(state + row * _WIDTH + _COMPUTED) + tl.load(positions + index, inside, 0)
    tl.store(positions + index, position, inside)
    tl.store(ids + index, tl.load(tokens + row * width + position, inside), inside)


@jit(do_not_specialize=["count"])
def _advance_rows(
    state: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    sampled: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    pdl_wait(HOPPER)
    row = tl.load(rows + index, inside, 0).to(tl.int64)
    own = state + row * _WIDTH
    length, computed = tl.load(own + _LENGTH), tl.load(own + _COMPUTED) + tl.load(counts + index, inside, 0)
    done = inside & (computed == length)
    tl.store(tokens + row * width + length, tl.load(sampled + index, inside), done)
    tl.store(own + _COMPUTED, computed, inside)
    tl.store(own + _LENGTH, length + 1, done)


def gather_inputs_triton(state: Tensor, tokens: Tensor, rows: Tensor, positions: Tensor, ids: Tensor) -> None:
    grid = (ceil_div(len(rows), _BLOCK),)
    launch(_gather_inputs, grid, state, tokens, rows, positions, ids, len(rows), tokens.shape[1], _BLOCK)


def advance_rows_triton(state: Tensor, tokens: Tensor, rows: Tensor, counts: Tensor, sampled: Tensor) -> None:
    grid = (ceil_div(len(rows), _BLOCK),)
    launch(_advance_rows, grid, state, tokens, rows, counts, sampled, len(rows), tokens.shape[1], _BLOCK)
