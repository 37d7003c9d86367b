"""A worker's adapters: all of them in host memory, and some in the device's slots."""

from math import prod

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.batch import upload
from paceline.messages import Adapter
from paceline.models import Family
from paceline.models.gpt2 import Gpt2
from paceline.models.llama import Llama
from paceline.step import SchedulerOutput
from paceline.weights.lora import AdapterSlots, TokenSlots
from paceline_kernels.lora.shrink import NO_SLOT

Factors = list[tuple[Tensor, Tensor]]  # each layer's `down` and `up`, at the largest rank of its parts


def adapter_slots(config: EngineConfig, family: Family) -> AdapterSlots | None:
    if not config.enable_lora:
        return None
    if not (isinstance(family, type) and issubclass(family, Llama | Gpt2)):
        raise ConfigError("enable_lora is not supported for Whisper, or for a model on transformers' code")
    return AdapterSlots(config.max_loras, config.max_lora_rank, config.batch_invariant)


class AdapterStore:
    def __init__(self, slots: AdapterSlots, rows: int, like: Tensor) -> None:
        self._slots, self._like = slots, like
        # Whether a step runs the adapters' kernels, which round unlike the fused ones that they replace.
        self.variants = (True,) if slots.invariant else (False, True)
        self._factors: dict[str, Factors] = {}  # by key
        self._places = {"": NO_SLOT}  # by key, the slot that each last had
        self._by_row = np.full(rows + 1, NO_SLOT, np.int32)  # with the scratch row
        self._by_row_on_device = torch.tensor(self._by_row, device=like.device)

    def apply(self, plan: SchedulerOutput) -> bool:
        """Returns the step's variant. Copies queue behind the steps in flight, which read the old values."""
        for move in plan.adapter_moves:
            if move.adapter:
                self._factors[move.key] = self._lay_out(move.adapter)
            if move.slot is None:
                del self._factors[move.key], self._places[move.key]
            else:
                self._fill(move.slot, self._factors[move.key])
                self._places[move.key] = move.slot
        if plan.admissions:
            for admission in plan.admissions:
                self._by_row[admission.row] = self._places[admission.request.adapter]
            self._by_row_on_device.copy_(upload(self._by_row, self._like))
        return self._slots.invariant or bool(self._by_row[plan.rows].max() != NO_SLOT)

    def begin(self, adapted: bool, token_rows: Tensor, wanted: Tensor) -> TokenSlots:
        """The kernels read a token's slot before their other inputs are ready, so all are gathered now."""
        tokens = self._slots.tokens
        tokens.current = tokens.wanted = None
        if adapted:
            tokens.current = self._by_row_on_device.index_select(0, token_rows)
            tokens.wanted = tokens.current.index_select(0, wanted) if len(wanted) else None
        return tokens

    def _lay_out(self, adapter: Adapter) -> Factors:
        stored, shapes = safetensors.torch.load(adapter.tensors), []
        ranks = {name: len(stored[down]) for name, (down, _, _) in adapter.targets.items()}
        for parts, updates in self._slots.layers:
            rank = max(ranks.get(part.name, 0) for part in parts)
            shapes += [(len(parts), rank, updates.down.shape[-1]), (len(updates.parts), rank)]
        sizes = list(map(prod, shapes))
        whole = torch.zeros(sum(sizes), dtype=self._like.dtype, pin_memory=self._like.is_cuda)
        views = [piece.view(shape) for piece, shape in zip(whole.split(sizes), shapes, strict=True)]
        factors = list(zip(views[::2], views[1::2], strict=True))
        for (parts, _), (down, up) in zip(self._slots.layers, factors, strict=True):
            for index, part in enumerate(parts):
                if rank := ranks.get(part.name, 0):
                    down_name, up_name, scale = adapter.targets[part.name]
                    down[index, :rank] = stored[down_name][:, part.columns]
                    up[part.place, :rank] = stored[up_name][part.rows].float() * scale
        return factors

    def _fill(self, slot: int, factors: Factors) -> None:
        for (_, updates), (down, up) in zip(self._slots.layers, factors, strict=True):
            rank = up.shape[1]
            if rank < updates.up.shape[-1]:
                updates.down[slot].zero_()
                updates.up[slot].zero_()
            updates.down[slot, :, :rank].copy_(down, non_blocking=True)
            updates.up[slot, :, :rank].copy_(up, non_blocking=True)
