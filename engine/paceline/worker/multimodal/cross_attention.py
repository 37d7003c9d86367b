"""Encodes a request's audio or text into its cross-attention cache, on admission and after preemption."""

import numpy as np
import torch
from torch import Tensor

from paceline.layers.attention.cross import CrossAttention
from paceline.layers.copies import upload
from paceline.step import SchedulerOutput
from paceline.worker.kv_cache import KVCache
from paceline.worker.multimodal.encoder_cache import EncoderCache
from paceline.worker.multimodal.encoder_runner import EncoderRunner
from paceline.worker.slots import DeviceSlots
from paceline_kernels.attention.rope import PagedTokens


class CrossAttentionEncoderRunner(EncoderRunner):
    def __init__(self, cache: EncoderCache, kv_cache: KVCache, slots: DeviceSlots) -> None:
        super().__init__(cache)
        self._scratch_slot = slots.scratch
        self._block_tables = {
            layer: slots.block_tables[table_id]
            for layer, table_id in kv_cache.block_table_ids.items()
            if isinstance(layer, CrossAttention)
        }
        self._metadata = next(iter(self._block_tables)).metadata  # the layers share it

    def prepare(self, step: SchedulerOutput) -> None:
        if not step.new_requests:
            return
        slots = np.array([new.slot for new in step.new_requests])
        items = [(new.request.cache_salt, new.request.media[0]) for new in step.new_requests]
        lengths = [item.length for _, item in items]
        self._metadata.set_lengths(slots, np.array(lengths))
        for batch in self._cache.batches(lengths):
            self._store(slots[batch], self._cache.fetch(items[batch]))

    def dummy_run(self) -> None:
        encoded = list(self._cache.dummy_run())
        self._store(np.full(len(encoded), self._scratch_slot), encoded)

    def _store(self, slots: np.ndarray, encoded: list[Tensor]) -> None:
        """Cache the keys and values of several requests, with one GEMM a layer."""
        lengths = [len(each) for each in encoded]
        request_slots = upload(slots.repeat(lengths).astype(np.int32), encoded[0])
        positions = upload(np.concatenate([np.arange(each, dtype=np.int32) for each in lengths]), encoded[0])
        # A PyTorch kernel must follow what writes metadata (see `pdl_wait`), and `cat` may be only a copy.
        states = torch.cat(encoded).mul_(1)
        for layer, block_table in self._block_tables.items():
            layer.store(states, PagedTokens(request_slots, positions, block_table))
