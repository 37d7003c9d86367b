"""Encodes a request's audio into its cross-attention cache, on admission and again after preemption."""

import torch
from torch import Tensor

from paceline.layers.attention.cross import CrossAttention
from paceline.step import SchedulerOutput
from paceline.worker.kv_cache import KVCache
from paceline.worker.multimodal.encoder_cache import EncoderCache
from paceline.worker.multimodal.encoder_runner import EncoderRunner
from paceline.worker.slots import DeviceSlots


class AudioEncoderRunner(EncoderRunner):
    def __init__(self, cache: EncoderCache, kv_cache: KVCache, slots: DeviceSlots) -> None:
        super().__init__(cache)
        self._scratch_slot = slots.scratch
        self._block_tables = {
            layer: slots.block_tables[table_id]
            for layer, table_id in kv_cache.block_table_ids.items()
            if isinstance(layer, CrossAttention)
        }

    def prepare(self, step: SchedulerOutput) -> None:
        if step.new_requests:
            items = [(new.request.cache_salt, new.request.media[0]) for new in step.new_requests]
            for new, encoded in zip(step.new_requests, self._cache.fetch(items), strict=True):
                self._store(new.slot, encoded)

    def dummy_run(self) -> None:
        self._store(self._scratch_slot, self._cache.dummy_run())

    def _store(self, slot: int, encoded: Tensor) -> None:
        request_slots = encoded.new_full((len(encoded),), slot, dtype=torch.int32)
        # A PyTorch kernel must follow the one that writes metadata: see `pdl_wait`.
        encoded = torch.mul(encoded, 1).contiguous()
        for layer, block_table in self._block_tables.items():
            layer.store(encoded, request_slots, block_table)
