"""Bidirectional attention for encoders of text, such as BERT and T5's. It has no KV cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline.layers.copies import upload


def any_shape_attention() -> AbstractContextManager[None]:
    """Keep PyTorch's attention off cuDNN, which stops to plan for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class Prompts:
    """A batch of prompts, one after another.

    Only attention pads them. It groups them by the next power of two, so padding less than doubles them.
    """

    def __init__(self, ids: np.ndarray, types: np.ndarray, lengths: np.ndarray, like: Tensor) -> None:
        firsts, classes = lengths.cumsum() - lengths, np.frexp(lengths - 1)[1]
        self._masks: list[Tensor] = []  # [prompts, 1, 1, longest], for each class of lengths
        padded, real = [], []
        for alike in (classes == each for each in np.unique(classes)):
            offsets = np.arange(lengths[alike].max())
            inside = offsets < lengths[alike, None]
            padded.append((firsts[alike, None] + offsets * inside).ravel())
            real.append(inside.ravel())
            self._masks.append(upload(np.where(inside, 0, -np.inf)[:, None, None], like).to(like.dtype))
        sources, places = np.concatenate(padded), np.concatenate(real).nonzero()[0]
        positions = np.arange(len(ids)) - firsts.repeat(lengths)
        by_token = np.stack([ids, types, positions, places[sources[places].argsort()]])
        self.ids, self.types, self.positions, self._places = upload(by_token, like)
        self._sources = upload(sources, like)

    def add_bias(self, bias_matrix: Callable[[int], Tensor]) -> None:
        """From now on add to the scores of prompts of a length its `bias_matrix`, [heads, queries, keys]."""
        self._masks = [(mask + bias_matrix(mask.shape[3])).contiguous() for mask in self._masks]

    def attend(self, qkv: Tensor, heads: int, scale: float | None = None) -> Tensor:
        parts = qkv.index_select(0, self._sources).split([len(mask) * mask.shape[3] for mask in self._masks])
        results = []
        for part, mask in zip(parts, self._masks, strict=True):
            queries, keys, values = part.view(len(mask), mask.shape[3], 3, heads, -1).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            results.append(attended.transpose(1, 2).reshape(len(part), -1))
        return torch.cat(results).index_select(0, self._places)
