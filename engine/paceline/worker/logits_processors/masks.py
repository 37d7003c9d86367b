"""Forbids tokens: grammars, allowed ids, bad words and `min_tokens` share one bit mask a row."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import upload
from paceline.worker.logits_processors.row import EditedRow, Entries

if TYPE_CHECKING:
    from llguidance import LLExecutor

_MOST_THREADS = 8


class Masks:
    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_THREADS, os.cpu_count() or 1))

    def apply(self, logits: Tensor, entries: Entries) -> None:
        vocab = logits.shape[1]
        tokens = max(
            (row.logits_processors.grammar.vocab_size for _, row in entries if row.logits_processors.grammar),
            default=vocab,
        )
        width = -(-tokens // 32) * 4  # llguidance writes whole words
        staging = torch.empty(len(entries), width, dtype=torch.uint8, pin_memory=logits.is_cuda)
        masks = staging.numpy()
        if matchers := [(row.matcher, index) for index, (_, row) in enumerate(entries) if row.matcher]:
            self._threads.unsafe_compute_mask_ptr(matchers, masks.ctypes.data, width, len(masks))
        for mask, (_, row) in zip(masks, entries, strict=True):
            _restrict(mask, row, vocab)
        places = upload(np.array([place for place, _ in entries]), logits)
        bits = upload(1 << np.arange(8, dtype=np.uint8), logits)
        forbidden = (staging.to(logits.device, non_blocking=True)[:, :, None] & bits == 0).flatten(1)[
            :, :vocab
        ]
        if len(entries) == len(logits):
            logits.masked_fill_(forbidden, -torch.inf)
        else:
            logits[places] = logits[places].masked_fill_(forbidden, -torch.inf)


def _restrict(mask: np.ndarray, row: EditedRow, vocab: int) -> None:
    """Narrow a grammar's mask, or fill one. A rule that would leave no token is passed over."""
    if not row.matcher:
        mask[: vocab // 8], mask[vocab // 8 :] = 255, 0
        mask[vocab // 8 :][:1] = (1 << vocab % 8) - 1
    if row.logits_processors.allowed_token_ids:
        if row.allowed is None or len(row.allowed) != len(mask):
            row.allowed = _as_mask(row.logits_processors.allowed_token_ids, len(mask))
        _narrow(mask, row.allowed)
    if banned := row.banned_ids():
        _narrow(mask, ~_as_mask(banned, len(mask)))


def _narrow(mask: np.ndarray, kept: np.ndarray) -> None:
    if (narrowed := mask & kept).any():
        mask[:] = narrowed


def _as_mask(token_ids: list[int], width: int) -> np.ndarray:
    flags = np.zeros(width * 8, bool)
    flags[token_ids] = True
    return np.packbits(flags, bitorder="little")
