"""Reads the log-probabilities that `ops.logprobs` computed, once its step has finished."""

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import download
from paceline.messages import TokenLogprobs
from paceline_kernels import ops
from paceline_kernels.sampling.logprobs import LOGPROB, RANK, TOP


class PendingLogprobs:
    def __init__(self, results: Tensor) -> None:
        self._wait = download(results)

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, num_top: int) -> "PendingLogprobs":
        """Score one token for each row of `logits`, beside that row's `num_top` likeliest."""
        tokens = tokens.to(torch.int32, copy=True)  # aligned, so that no kernel is compiled again
        return cls(ops.logprobs(logits, tokens, torch.full_like(tokens, num_top), num_top))

    def read(
        self, rows: np.ndarray | slice = slice(None), num_top: list[int] | None = None
    ) -> list[TokenLogprobs]:
        """Return these rows, each with its own number of likeliest tokens, or with all that were computed."""
        results = self._wait()[rows]
        floats, width = results.view(np.float32), (results.shape[1] - TOP) // 2
        counts = [width] * len(results) if num_top is None else num_top
        longest = max(counts, default=0)
        columns = (
            floats[:, LOGPROB],
            results[:, RANK],
            results[:, TOP : TOP + longest],
            floats[:, TOP + width : TOP + width + longest],
        )
        return [
            TokenLogprobs(logprob, rank, ids[:count], values[:count])
            for count, logprob, rank, ids, values in zip(
                counts, *(each.tolist() for each in columns), strict=True
            )
        ]
