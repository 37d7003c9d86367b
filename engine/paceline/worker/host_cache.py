"""Copies of cache blocks in host memory. No call here waits for the device."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config import HOST_BYTES, ConfigError
from paceline.layers.batch import upload
from paceline.step import Moves
from paceline.worker.kv_cache import KvCache

SLAB_BYTES = 128 << 20  # a power of two, since PyTorch rounds pinned memory up to one
OUTBOXES = 9  # a step may evict so many slabs before it has to wait for the bus


class HostCache:
    """A slot holds one block of every cache, end to end.

    A block is strided across the device's pool, so blocks are packed into a box on the device, and the box
    crosses the bus whole. Loads run in the steps' own stream. Saves only pack there, and leave on another.
    """

    def __init__(self, caches: Sequence[KvCache], size: int, device: torch.device) -> None:
        self._caches, self._on_gpu = caches, device.type == "cuda"
        self.block_bytes = width = sum(cache.block_bytes for cache in caches)
        slab_bytes = max(SLAB_BYTES, width)
        self._per_slab = slab_bytes // width
        self.blocks = size // slab_bytes * self._per_slab + size % slab_bytes // width
        if not width <= size < HOST_BYTES:
            raise ConfigError(
                f"kv_offloading_size gives a worker {size} bytes, "
                f"which must hold a block of {width} and fit in the host's memory"
            )
        self._slabs = [
            torch.empty(
                min(self._per_slab, self.blocks - first), width, dtype=torch.uint8, pin_memory=self._on_gpu
            )
            for first in range(0, self.blocks, self._per_slab)
        ]
        self._streams: Any = torch.get_device_module(device)  # a CPU's do nothing
        self._outward = self._streams.Stream()
        self._inbox, *boxes = (
            torch.empty(self._slabs[0].shape, dtype=torch.uint8, device=device)
            for _ in range(1 + min(OUTBOXES if self._on_gpu else 1, len(self._slabs)))
        )
        self._outboxes = deque((box, self._mark(self._outward)) for box in boxes)  # and when each is empty

    @torch.inference_mode()
    def move(self, moves: Moves) -> None:
        saved = self._mark(self._outward)
        self._save(moves.saves)
        if moves.loads:
            if not {slot for _, slot in moves.saves}.isdisjoint(slot for _, slot in moves.loads):
                saved = self._mark(self._outward)
            saved.wait(self._streams.current_stream())
            self._load(moves.loads)

    def fence(self) -> list[Callable[[], None]]:
        """Calls that any thread may make to wait for the moves so far."""
        return [self._mark(stream).synchronize for stream in (self._streams.current_stream(), self._outward)]

    def bytes_of(self, slot: int) -> np.ndarray:
        slab, row = divmod(slot - 1, self._per_slab)
        return self._slabs[slab].numpy()[row]

    def _save(self, pairs: list[tuple[int, int]]) -> None:
        steps = self._streams.current_stream()
        for blocks, slots in self._boxfuls(pairs):
            box, emptied = self._outboxes.popleft()
            emptied.wait(steps)
            for pool, packed in self._parts(box[: len(slots)]):
                packed.copy_(pool[blocks])
            self._mark(steps).wait(self._outward)  # also keeps us behind earlier loads from these slots
            with self._streams.stream(self._outward):
                for on_device, on_host in self._runs(box, slots):
                    on_host.copy_(on_device, non_blocking=True)
            self._outboxes.append((box, self._mark(self._outward)))

    def _load(self, pairs: list[tuple[int, int]]) -> None:
        for blocks, slots in self._boxfuls(pairs):
            for on_device, on_host in self._runs(self._inbox, slots):
                on_device.copy_(on_host, non_blocking=True)
            for pool, packed in self._parts(self._inbox[: len(slots)]):
                pool[blocks] = packed

    def _boxfuls(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[Tensor, np.ndarray]]:
        if pairs:
            blocks, slots = np.array(sorted(pairs, key=lambda pair: pair[1])).T.copy()
            on_device, most = upload(blocks, self._inbox), len(self._inbox)
            yield from zip(on_device.split(most), np.split(slots, range(most, len(slots), most)), strict=True)

    def _runs(self, box: Tensor, slots: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows of the box, beside the slots that they pair with wherever those are adjacent."""
        slabs, rows = np.divmod(slots - 1, self._per_slab)
        starts = np.flatnonzero((np.diff(slots, prepend=-1) != 1) | (rows == 0)).tolist()
        for start, end in zip(starts, [*starts[1:], len(slots)], strict=True):
            yield box[start:end], self._slabs[slabs[start]][rows[start] : rows[start] + end - start]

    def _parts(self, box: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each cache and its share of the box, both as [block, layer, word]. Wide words copy faster."""
        pools = [cache.pool.flatten(2).view(torch.uint8) for cache in self._caches]
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        word = words[math.gcd(8, *(pool.shape[2] for pool in pools))]
        parts = box.split([cache.block_bytes for cache in self._caches], dim=1)
        for pool, part in zip(pools, parts, strict=True):
            yield pool.view(word).transpose(0, 1), part.view(word).unflatten(1, (len(pool), -1))

    def _mark(self, stream: Any) -> Any:
        event = self._streams.Event()
        event.record(stream)
        return event
