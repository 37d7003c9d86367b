"""Token masks: set the logit of every forbidden token to minus infinity.

One program takes a block of one row. It reads only the mask's bits and writes only the forbidden logits, and
a row with no mask costs one load.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch

NO_MASK = -1
_BLOCK = 4096


def apply_bitmasks_reference(logits: Tensor, bitmasks: Tensor, mask_indices: Tensor) -> None:
    """Row i takes `bitmasks[mask_indices[i]]`, or NO_MASK. Bit b of int32 word w allows token 32 w + b."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    for row, index in zip(logits, mask_indices.tolist(), strict=True):
        if index != NO_MASK:
            forbidden = (bitmasks[index].view(torch.uint8)[:, None] & bits == 0).flatten()
            row.masked_fill_(forbidden[: len(row)], -torch.inf)


@jit
def _apply_bitmasks(
    logits: tl.tensor,
    bitmasks: tl.tensor,
    mask_indices: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(HOPPER)
    index = tl.load(mask_indices + row)
    if index >= 0:
        words = tl.load(bitmasks + index * WORDS + ids // 32, ids < VOCAB, -1)
        tl.store(logits + row * VOCAB + ids, -float("inf"), (words >> ids % 32) & 1 == 0)


def apply_bitmasks_triton(logits: Tensor, bitmasks: Tensor, mask_indices: Tensor) -> None:
    num_rows, vocab_size = logits.shape
    launch(
        _apply_bitmasks,
        (ceil_div(vocab_size, _BLOCK), num_rows),
        logits=logits,
        VOCAB=vocab_size,
        bitmasks=bitmasks,
        WORDS=bitmasks.shape[1],
        mask_indices=mask_indices,
        BLOCK=_BLOCK,
    )
