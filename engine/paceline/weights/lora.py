"""The device memory that holds LoRA adapters: one slot for each adapter that a step may use."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.launch import power_of_two
from paceline_kernels.lora.weights import LoRAWeights

ALL = slice(None)
MIN_RANK = 16  # the smallest dimension of a GEMM on tensor cores


class LoRATarget(NamedTuple):
    """A checkpoint matrix that adapters may target, and where it lies in the linear layer that holds it.

    One layer may fuse several matrices, and under tensor parallelism it holds only part of each.
    """

    name: str
    shape: tuple[int, int]  # the whole matrix's [outputs, inputs]
    place: slice = ALL  # which of the layer's outputs are this matrix's
    rows: slice | Tensor = ALL  # the rows of the whole matrix that the layer holds, in the layer's order
    columns: slice = ALL  # likewise, its columns


@dataclass
class LoRAMapping:
    """Each token's LoRA slot in the step that is running. Both fields are None if no token has an adapter."""

    current: Tensor | None = None  # for the tokens that the layers see now
    at_logits_indices: Tensor | None = None  # `Batch.keep_wanted` makes it `current`


class LoRASlots:
    """Every adaptable layer's LoRA A and B matrices, stacked by slot. Layers add themselves as they load."""

    def __init__(self, num_slots: int, max_rank: int, invariant: bool) -> None:
        self.invariant = invariant  # whether results must be batch-invariant
        self.layers: list[tuple[list[LoRATarget], LoRAWeights]] = []
        self.tokens = LoRAMapping()
        self._num_slots = num_slots
        self._rank = max(power_of_two(max_rank), MIN_RANK)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] of every matrix that an adapter may target, by name."""
        return {target.name: target.shape for targets, _ in self.layers for target in targets}

    def add_layer(self, targets: list[LoRATarget], device: torch.device, dtype: torch.dtype) -> LoRAWeights:
        """Allocate zeroed slots for a linear layer that fuses `targets`."""
        inputs = len(range(targets[0].shape[1])[targets[0].columns])
        outputs = sum(len(torch.arange(target.shape[0])[target.rows]) for target in targets)
        target_of_output = torch.zeros(outputs, dtype=torch.int32)
        for index, target in enumerate(targets):
            target_of_output[target.place] = index
        lora_a = torch.zeros(self._num_slots, len(targets), self._rank, inputs, device=device, dtype=dtype)
        lora_b = torch.zeros(self._num_slots, outputs, self._rank, device=device, dtype=dtype)
        updates = LoRAWeights(lora_a, lora_b, target_of_output.to(device))
        self.layers.append((targets, updates))
        return updates
