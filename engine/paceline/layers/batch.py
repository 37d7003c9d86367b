"""What the layers know of the step that they run in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.weights.lora import TokenSlots
from paceline_kernels.attention.jobs import AttentionJobs
from paceline_kernels.attention.rope import PagedTokens


class Inserts(NamedTuple):
    """What images change in a step, token by token."""

    replaced: Tensor  # [tokens, 1]: where `vectors` stand in for the token's embedding
    vectors: Tensor
    shifts: Tensor  # [tokens, 3]: how far its rotary position in time, height and width is from its own

    def into(self, embeddings: Tensor) -> Tensor:
        return self.vectors.where(self.replaced, embeddings)


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    groups: Sequence[PagedTokens]  # where the tokens live, in each cache group
    jobs: Sequence[AttentionJobs]
    wanted: Tensor | None  # the tokens whose logits are needed; None for all
    inserts: Inserts | None = None  # for a model that takes images
    cos_sin: Tensor | None = None  # each token's rotation, where its position alone does not give it
    slots: TokenSlots | None = None  # shared with the layers that adapters change

    @property
    def positions(self) -> Tensor:
        return self.groups[0].positions

    def keep_wanted(self, x: Tensor) -> Tensor:
        """From here on, the layers see only those tokens."""
        if self.wanted is None:
            return x
        if self.slots:
            self.slots.current = self.slots.wanted
        return x.index_select(0, self.wanted)


def upload(array: np.ndarray, beside: Tensor) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return (
        tensor.pin_memory().to(beside.device, non_blocking=True)
        if beside.is_cuda
        else tensor.to(beside.device)
    )


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start copying to the host. The result waits for that copy, and for the work before it."""
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait() -> np.ndarray:
        if done:
            done.synchronize()
        return copy.numpy()

    return wait
