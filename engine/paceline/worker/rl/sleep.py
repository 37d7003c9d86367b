"""Frees the memory of a worker's weights and KV cache, and takes it back at the same addresses."""

import ctypes
import mmap
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.messages import MemoryTag
from paceline.weights.placement import LARGE_BYTES, Placement

if TYPE_CHECKING:
    from paceline.weights.cuda_memory import RemappableMemory


class CpuSleeper:
    """On a CPU the weights are in host memory already, so only what is discarded is freed."""

    def sleep(self, kv_cache: list[Tensor], discarded: list[Tensor]) -> None:
        for tensor in (*kv_cache, *discarded):
            if tensor.nbytes >= LARGE_BYTES:
                _free_pages(tensor)

    def wake_up(self, tag: MemoryTag, kv_cache: list[Tensor]) -> None:
        """The system supplies each page again when it is first touched."""


class GpuSleeper:
    """Unmaps all remappable memory. What is neither KV cache nor discarded waits in pinned host memory."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement, self._device = placement, device
        # By address. They are kept for the next sleep, since pinning takes longer than copying.
        self._backups: dict[int, Tensor] = {}

    def sleep(self, kv_cache: list[Tensor], discarded: list[Tensor]) -> None:
        from paceline.weights.cuda_memory import PinnedMemory

        torch.cuda.synchronize(self._device)
        dropped = {(tensor.data_ptr(), tensor.nbytes) for tensor in (*kv_cache, *discarded)}
        for memory in self._memories():
            if (memory.address, memory.nbytes) in dropped:
                self._backups.pop(memory.address, None)
            elif memory.mapping.is_mapped:
                if memory.address not in self._backups:
                    self._backups[memory.address] = PinnedMemory(memory.nbytes, self._device).cpu_tensor()
                self._backups[memory.address].copy_(memory.cuda_tensor())
            memory.mapping.unmap()
        torch.cuda.empty_cache()

    def wake_up(self, tag: MemoryTag, kv_cache: list[Tensor]) -> None:
        torch.cuda.synchronize(self._device)
        cache_addresses = {tensor.data_ptr() for tensor in kv_cache}
        for memory in self._memories():
            if memory.mapping.is_mapped or (memory.address in cache_addresses) != (tag == "kv_cache"):
                continue
            try:
                memory.mapping.map()
            except torch.OutOfMemoryError:
                raise ConfigError(
                    f"the GPU has no room for the {tag}; free some, and wake_up again"
                ) from None
            if (backup := self._backups.get(memory.address)) is not None:
                memory.cuda_tensor().copy_(backup, non_blocking=True)  # the next is mapped meanwhile
            else:
                memory.cuda_tensor().zero_()  # attention reads whole blocks, so none may hold NaN
        torch.cuda.synchronize(self._device)

    def _memories(self) -> list["RemappableMemory"]:
        return list(self._placement.remappable.values())


def _free_pages(tensor: Tensor) -> None:
    """Give the whole pages inside a contiguous tensor back to the system."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
