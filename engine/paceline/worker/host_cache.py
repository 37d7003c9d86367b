"""The host memory that KV cache blocks are offloaded to. No call here waits for the device."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.host import available_memory
from paceline.layers.copies import upload
from paceline.step import Swaps
from paceline.worker.kv_cache import KVCache

SLAB_BYTES = 128 << 20  # a power of two, since PyTorch rounds pinned memory up to one
NUM_OUT_BUFFERS = 9  # a step may swap out so many slabs before it has to wait for the bus


class HostCache:
    """A host block holds one block of every cache, end to end. Host memory is allocated in slabs.

    A block is strided across the device's pool, so blocks are first packed into a staging buffer on the
    device, which crosses the bus whole. Swapping in runs in the steps' own stream. Swapping out only packs
    there, and copies on a second stream.
    """

    def __init__(self, caches: Sequence[KVCache], size: int, device: torch.device) -> None:
        self._caches, on_gpu = caches, device.type == "cuda"
        self.block_bytes = block_bytes = sum(cache.block_bytes for cache in caches)
        slab_bytes = max(SLAB_BYTES, block_bytes)
        self._blocks_per_slab = per_slab = slab_bytes // block_bytes
        self.num_blocks = size // slab_bytes * per_slab + size % slab_bytes // block_bytes
        if not block_bytes <= size < available_memory():
            raise ConfigError(
                f"kv_offloading_size gives a worker {size} bytes, "
                f"which must hold a block of {block_bytes} and fit in the host's memory"
            )
        self._slabs = [
            torch.empty(
                min(per_slab, self.num_blocks - first), block_bytes, dtype=torch.uint8, pin_memory=on_gpu
            )
            for first in range(0, self.num_blocks, per_slab)
        ]
        self._streams: Any = torch.get_device_module(device)  # a CPU's streams and events do nothing
        self._out_stream = self._streams.Stream()
        self._in_buffer, *out_buffers = (
            torch.empty(self._slabs[0].shape, dtype=torch.uint8, device=device)
            for _ in range(1 + min(NUM_OUT_BUFFERS if on_gpu else 1, len(self._slabs)))
        )
        # Each with the event after which it is empty.
        self._out_buffers = deque((buffer, self._record(self._out_stream)) for buffer in out_buffers)

    @torch.inference_mode()
    def swap(self, swaps: Swaps) -> None:
        written = self._record(self._out_stream)
        self._swap_out(swaps.to_host)
        if swaps.to_device:
            if not {host for _, host in swaps.to_host}.isdisjoint(host for _, host in swaps.to_device):
                written = self._record(self._out_stream)
            written.wait(self._streams.current_stream())
            self._swap_in(swaps.to_device)

    def fence(self) -> list[Callable[[], None]]:
        """Return functions that wait for the swaps so far. Any thread may call them."""
        return [self._record(each).synchronize for each in (self._streams.current_stream(), self._out_stream)]

    def bytes_of(self, host_block: int) -> np.ndarray:
        slab, row = divmod(host_block - 1, self._blocks_per_slab)
        return self._slabs[slab].numpy()[row]

    def _swap_out(self, pairs: list[tuple[int, int]]) -> None:
        main_stream = self._streams.current_stream()
        for blocks, host_blocks in self._batches(pairs):
            buffer, emptied = self._out_buffers.popleft()
            emptied.wait(main_stream)
            for pool, packed in self._parts(buffer[: len(host_blocks)]):
                packed.copy_(pool[blocks])
            # This also keeps the copy behind any earlier swap in from the same host blocks.
            self._record(main_stream).wait(self._out_stream)
            with self._streams.stream(self._out_stream):
                for on_device, on_host in self._contiguous_runs(buffer, host_blocks):
                    on_host.copy_(on_device, non_blocking=True)
            self._out_buffers.append((buffer, self._record(self._out_stream)))

    def _swap_in(self, pairs: list[tuple[int, int]]) -> None:
        for blocks, host_blocks in self._batches(pairs):
            for on_device, on_host in self._contiguous_runs(self._in_buffer, host_blocks):
                on_device.copy_(on_host, non_blocking=True)
            for pool, packed in self._parts(self._in_buffer[: len(host_blocks)]):
                pool[blocks] = packed

    def _batches(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield device and host blocks in the order of the latter, as many at a time as a buffer holds."""
        if pairs:
            blocks, host_blocks = np.array(sorted(pairs, key=lambda pair: pair[1])).T.copy()
            size = len(self._in_buffer)
            on_host = np.split(host_blocks, range(size, len(host_blocks), size))
            yield from zip(upload(blocks, self._in_buffer).split(size), on_host, strict=True)

    def _contiguous_runs(self, buffer: Tensor, host_blocks: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows of the buffer beside their host blocks, one run of adjacent host blocks at a time."""
        slabs, rows = np.divmod(host_blocks - 1, self._blocks_per_slab)
        starts = np.flatnonzero((np.diff(host_blocks, prepend=-1) != 1) | (rows == 0)).tolist()
        for start, end in zip(starts, [*starts[1:], len(host_blocks)], strict=True):
            yield buffer[start:end], self._slabs[slabs[start]][rows[start] : rows[start] + end - start]

    def _parts(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each cache's pool and its part of the buffer, as [block, column, word]."""
        pools = [cache.pool.view(torch.uint8) for cache in self._caches]
        # Wide words copy faster.
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        word = words[math.gcd(8, *(pool.shape[2] for pool in pools))]
        parts = buffer.split([cache.block_bytes for cache in self._caches], dim=1)
        for pool, part in zip(pools, parts, strict=True):
            yield pool.view(word).transpose(0, 1), part.view(word).unflatten(1, (len(pool), -1))

    def _record(self, stream: Any) -> Any:
        event = self._streams.Event()
        event.record(stream)
        return event
