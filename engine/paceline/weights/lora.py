"""The device's slots for low-rank adapters, and how an adapter's matrices are laid out in them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.launch import power_of_two
from paceline_kernels.lora.shrink import Updates

EVERY = slice(None)
LEAST_RANK = 16  # of the kernel's products


class Part(NamedTuple):
    """One of the checkpoint's matrices, as a linear layer holds it."""

    name: str
    shape: tuple[int, int]  # outputs and inputs of the whole matrix
    place: slice = EVERY  # among the layer's outputs
    rows: slice | Tensor = EVERY  # of the whole matrix: those that the layer holds, in its order
    columns: slice = EVERY


@dataclass
class TokenSlots:
    """The slot of each token that the layers now see. None while a step has no adapter."""

    current: Tensor | None = None
    wanted: Tensor | None = None


class AdapterSlots:
    def __init__(self, count: int, rank: int, invariant: bool) -> None:
        self.invariant = invariant
        self._count, self._rank = count, max(power_of_two(rank), LEAST_RANK)
        self.layers: list[tuple[list[Part], Updates]] = []
        self.tokens = TokenSlots()

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {part.name: part.shape for parts, _ in self.layers for part in parts}

    def add_layer(self, parts: list[Part], device: torch.device, dtype: torch.dtype) -> Updates:
        inputs = len(range(parts[0].shape[1])[parts[0].columns])
        outputs = sum(len(torch.arange(part.shape[0])[part.rows]) for part in parts)
        owners = torch.zeros(outputs, dtype=torch.int32)
        for index, part in enumerate(parts):
            owners[part.place] = index
        updates = Updates(
            torch.zeros(self._count, len(parts), self._rank, inputs, device=device, dtype=dtype),
            torch.zeros(self._count, outputs, self._rank, device=device, dtype=dtype),
            owners.to(device),
        )
        self.layers.append((parts, updates))
        return updates
