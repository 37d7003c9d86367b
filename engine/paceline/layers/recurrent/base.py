"""What the worker needs of a recurrent layer, to give it a state in the KV cache's pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline_kernels.recurrent.state import DeltaNetShape, Paged


class StatePart(NamedTuple):
    """Equal pages that a layer keeps for each request. No page straddles two blocks."""

    num_pages: int
    page_shape: tuple[int, ...]
    dtype: torch.dtype


def checkpoints_and_rings(shape: DeltaNetShape, dtype: torch.dtype) -> tuple[StatePart, StatePart]:
    """Return the parts of the kernels' `StatePages`. `dtype` is that of the model's activations."""
    return (
        StatePart(shape.num_value_heads, (shape.value_size, shape.key_size), torch.float32),
        StatePart(shape.num_value_heads, (shape.ring_bytes(dtype),), torch.uint8),
    )


class RecurrentLayer(ABC):
    """A layer with a state. It finds each sequence's pages through `Batch.recurrent`."""

    @abstractmethod
    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        """Return the parts of a state that lets the last `max_decode_len` tokens of a run be taken back."""

    @abstractmethod
    def bind_state(self, parts: Sequence[Paged]) -> None:
        """Take the pages of each part, in the order of `plan_state`."""
