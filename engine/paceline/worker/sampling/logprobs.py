"""Computes log-probabilities as `logprobs_mode` says, and reads them once their step has finished."""

import numpy as np
import torch
from torch import Tensor

from paceline.config import LogprobsMode
from paceline.layers.copies import download
from paceline.messages import TokenLogprobs
from paceline_kernels import ops
from paceline_kernels.sampling.logprobs import LOGPROB, RANK, TOP


class Scorer:
    def __init__(self, mode: LogprobsMode) -> None:
        self.is_processed, self._reports_logits = mode.startswith("processed"), mode.endswith("logits")

    def score(self, logits: Tensor, tokens: Tensor, num_top: Tensor, width: int) -> Tensor:
        """Like `ops.logprobs`. In a mode of logits, those take the place of the log-probabilities."""
        results = ops.logprobs(logits, tokens, num_top, width)
        if self._reports_logits:
            # Entries that nobody asked for hold any number.
            ids = torch.cat([tokens[:, None], results[:, TOP : TOP + width]], 1).clamp_(
                0, logits.shape[1] - 1
            )
            values = logits.gather(1, ids.long()).float().view(torch.int32)
            results[:, LOGPROB], results[:, TOP + width :] = values[:, 0], values[:, 1:]
        return results

    def score_prompt(self, logits: Tensor, tokens: Tensor, num_top: int) -> "PendingLogprobs":
        """Score one token for each row of `logits`, beside that row's `num_top` likeliest."""
        tokens = tokens.to(torch.int32, copy=True)  # aligned, so that no kernel is compiled again
        if self.is_processed:  # as sampled tokens' are, so that the sums round alike
            logits = logits.float()
        return PendingLogprobs(self.score(logits, tokens, torch.full_like(tokens, num_top), num_top))


class PendingLogprobs:
    def __init__(self, results: Tensor) -> None:
        self._wait = download(results)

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
