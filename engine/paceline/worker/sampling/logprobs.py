"""Log-probabilities of chosen tokens, computed on the device and read when the step is done."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.messages import TokenLogprobs


class PendingLogprobs:
    def __init__(self, logits: Tensor, tokens: Tensor, tops: list[int]) -> None:
        """Score one token for each row of `logits`, beside that row's `tops` likeliest."""
        # A row's sum depends on its alignment in memory, so give every row the same.
        logprobs = F.pad(logits.float(), (0, -logits.shape[1] % 16), value=-torch.inf).log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None].long())
        best = _likeliest(logprobs, min(max(tops), logits.shape[1]))
        columns = chosen[:, 0], (logprobs > chosen).sum(1) + 1, best, logprobs.gather(1, best)
        self._columns = [column.to("cpu", non_blocking=True) for column in columns]
        self._tops = tops

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._tops, *(column.tolist() for column in self._columns), strict=True)
        return [
            TokenLogprobs(logprob, rank, ids[:top], values[:top]) for top, logprob, rank, ids, values in rows
        ]


def _likeliest(logprobs: Tensor, count: int) -> Tensor:
    """Ties go to the lower id, as in greedy sampling. `topk` alone orders them by how many are asked for."""
    if not count:
        return logprobs.new_empty(len(logprobs), 0, dtype=torch.long)
    surprise = logprobs.abs().view(torch.int32).long()  # a positive float's bits are in its order
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    return (surprise << 32 | ids).topk(count, largest=False).indices
