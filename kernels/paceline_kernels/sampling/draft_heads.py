"""Gather what a draft head reads of a step that has just been sampled.

One program takes one token. It fetches the id of the token after it and, if it is the last that its sequence
has computed, copies its features to that sequence's slot. Which token that is depends on how many drafts were
accepted, which only the device knows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import is_compile_only, launch, power_of_two
from paceline_kernels.slots import NUM_COMPUTED, STATE_WIDTH

_NUM_COMPUTED, _STATE_WIDTH = tl.constexpr(NUM_COMPUTED), tl.constexpr(STATE_WIDTH)


def gather_head_inputs_reference(
    state: Tensor,
    tokens: Tensor,
    token_slots: Tensor,
    positions: Tensor,
    features: Tensor,
    last_features: Tensor,
) -> Tensor:
    """Return the id after each token. Put each slot's last computed token's `features` in `last_features`."""
    is_last = positions + 1 == state[token_slots, NUM_COMPUTED]
    last_features[token_slots[is_last]] = features[is_last]
    return tokens[token_slots, positions + 1]


@jit
def _gather_head_inputs(
    state: tl.tensor,
    tokens: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    features: tl.tensor,
    last_features: tl.tensor,
    next_ids: tl.tensor,
    tokens_stride: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    slot, following = tl.load(token_slots + token).to(tl.int64), tl.load(positions + token) + 1
    tl.store(next_ids + token, tl.load(tokens + slot * tokens_stride + following))
    if following == tl.load(state + slot * _STATE_WIDTH + _NUM_COMPUTED):
        row = tl.load(features + token * HIDDEN_SIZE + column, column < HIDDEN_SIZE)
        tl.store(last_features + slot * HIDDEN_SIZE + column, row, column < HIDDEN_SIZE)


def gather_head_inputs_triton(
    state: Tensor,
    tokens: Tensor,
    token_slots: Tensor,
    positions: Tensor,
    features: Tensor,
    last_features: Tensor,
) -> Tensor:
    # Where kernels are only compiled, nothing writes these, and PyTorch still looks them up.
    next_ids = torch.zeros_like(positions) if is_compile_only() else torch.empty_like(positions)
    launch(
        _gather_head_inputs,
        (len(positions),),
        state=state,
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        token_slots=token_slots,
        positions=positions,
        features=features,
        last_features=last_features,
        next_ids=next_ids,
        HIDDEN_SIZE=features.shape[1],
        BLOCK=power_of_two(features.shape[1]),
    )
    return next_ids
