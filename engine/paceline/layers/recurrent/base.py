"""What the worker needs of a recurrent layer, to give it a state in the KV cache's pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline_kernels.recurrent.state import Paged


class StatePart(NamedTuple):
    """Equal pages that a layer keeps for each request. No page straddles two blocks."""

    num_pages: int
    page_shape: tuple[int, ...]
    dtype: torch.dtype


class RecurrentLayer(ABC):
    """A layer with a state. It finds each sequence's pages through `Batch.recurrent`."""

    @abstractmethod
    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        """Return the parts of a state that lets the last `max_decode_len` tokens of a run be taken back."""

    @abstractmethod
    def bind_state(self, parts: Sequence[Paged]) -> None:
        """Take the pages of each part, in the order of `plan_state`."""
