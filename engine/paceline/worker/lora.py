"""A worker's LoRA adapters: all of them in host memory, and some in the device's LoRA slots."""

from math import prod

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.copies import upload
from paceline.messages import Adapter
from paceline.models.interfaces import Family, supports_lora
from paceline.step import SchedulerOutput
from paceline.weights.lora import LoRAMapping, LoRASlots
from paceline_kernels.lora.weights import NO_SLOT

HostWeights = list[tuple[Tensor, Tensor]]  # each layer's A and B, at the largest rank of its fused matrices


def lora_slots_for(config: EngineConfig, family: Family) -> LoRASlots | None:
    if not config.enable_lora:
        return None
    if not supports_lora(family):
        raise ConfigError("enable_lora is not supported for Whisper, or for a model on transformers' code")
    return LoRASlots(config.max_loras, config.max_lora_rank, config.batch_invariant)


class LoRAManager:
    def __init__(self, lora_slots: LoRASlots, max_num_seqs: int, like: Tensor) -> None:
        self._lora_slots, self._like = lora_slots, like
        # Whether a step runs the LoRA kernels. They round differently from the fused ones that they replace.
        self.variants = (True,) if lora_slots.invariant else (False, True)
        self._host_weights: dict[str, HostWeights] = {}  # by the adapter's key
        self._lora_slot_by_key = {"": NO_SLOT}  # the slot that each adapter last had
        # The LoRA slot of each request slot, the scratch one too.
        self._by_request = np.full(max_num_seqs + 1, NO_SLOT, np.int32)
        self._by_request_on_device = torch.tensor(self._by_request, device=like.device)

    def prepare(self, step: SchedulerOutput) -> bool:
        """Load the step's adapters, and return whether it runs the LoRA kernels.

        The copies queue behind the steps in flight, which therefore still read the old adapters.
        """
        for update in step.lora_updates:
            if update.adapter:
                self._host_weights[update.key] = self._lay_out(update.adapter)
            if update.slot is None:
                del self._host_weights[update.key], self._lora_slot_by_key[update.key]
            else:
                self._copy_to_slot(update.slot, self._host_weights[update.key])
                self._lora_slot_by_key[update.key] = update.slot
        if step.new_requests:
            for new in step.new_requests:
                self._by_request[new.slot] = self._lora_slot_by_key[new.request.adapter]
            self._by_request_on_device.copy_(upload(self._by_request, self._like))
        return self._lora_slots.invariant or bool(self._by_request[step.slots].max() != NO_SLOT)

    def token_slots(
        self, uses_lora: bool, request_slots: Tensor, logits_indices: Tensor | None
    ) -> LoRAMapping:
        """Gather each token's LoRA slot, for the layers before `Batch.keep_wanted` and for those after it."""
        tokens = self._lora_slots.tokens
        tokens.current = tokens.at_logits_indices = None
        if uses_lora:
            tokens.current = self._by_request_on_device.index_select(0, request_slots)
            if logits_indices is not None:
                tokens.at_logits_indices = tokens.current.index_select(0, logits_indices)
        return tokens

    def _lay_out(self, adapter: Adapter) -> HostWeights:
        """Arrange an adapter's matrices as the layers hold them, in one piece of pinned memory."""
        stored, shapes = safetensors.torch.load(adapter.tensors), []
        ranks = {name: len(stored[a_name]) for name, (a_name, _, _) in adapter.targets.items()}
        for parts, on_device in self._lora_slots.layers:
            rank = max(ranks.get(part.name, 0) for part in parts)
            shapes += [(len(parts), rank, on_device.lora_a.shape[-1]), (len(on_device.output_slices), rank)]
        sizes = list(map(prod, shapes))
        whole = torch.zeros(sum(sizes), dtype=self._like.dtype, pin_memory=self._like.is_cuda)
        views = [piece.view(shape) for piece, shape in zip(whole.split(sizes), shapes, strict=True)]
        weights = list(zip(views[::2], views[1::2], strict=True))
        for (parts, _), (lora_a, lora_b) in zip(self._lora_slots.layers, weights, strict=True):
            for index, part in enumerate(parts):
                if rank := ranks.get(part.name, 0):
                    a_name, b_name, scale = adapter.targets[part.name]
                    lora_a[index, :rank] = stored[a_name][:, part.columns]
                    lora_b[part.place, :rank] = stored[b_name][part.rows].float() * scale
        return weights

    def _copy_to_slot(self, slot: int, weights: HostWeights) -> None:
        for (_, on_device), (lora_a, lora_b) in zip(self._lora_slots.layers, weights, strict=True):
            rank = lora_b.shape[1]
            if rank < on_device.lora_b.shape[-1]:
                on_device.lora_a[slot].zero_()
                on_device.lora_b[slot].zero_()
            on_device.lora_a[slot, :, :rank].copy_(lora_a, non_blocking=True)
            on_device.lora_b[slot, :, :rank].copy_(lora_b, non_blocking=True)
