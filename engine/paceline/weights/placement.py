"""`Placement`: which memory a worker's weights and KV cache lie in."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from paceline.weights.load_plan import leaves
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked

if TYPE_CHECKING:
    from paceline.weights.cuda_memory import RemappableMemory

# A smaller tensor is neither offloaded nor freed by sleep. The driver maps memory in pages of this size.
LARGE_BYTES = 2 << 20


class Placement:
    """By default, PyTorch's allocator. On a GPU there are two other places.

    For sleep mode, large tensors get remappable memory. With `offload_bytes`, that much of the matrices goes
    to pinned host memory.
    """

    def __init__(self, sleepable: bool = False, offload_bytes: int = 0) -> None:
        self._sleepable, self._offload_bytes = sleepable, offload_bytes
        self.remappable: WeakValueDictionary[int, RemappableMemory] = WeakValueDictionary()  # by address

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Like `torch.empty`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not self._is_remappable(nbytes, device):
            return torch.empty(shape, dtype=dtype, device=device)
        from paceline.weights.cuda_memory import RemappableMemory

        memory = RemappableMemory(nbytes, device)
        self.remappable[memory.address] = memory
        return memory.cuda_tensor().view(dtype).view(*shape)

    def mapped_bytes(self) -> int:
        """Return the size of the remappable memory that is awake. PyTorch's statistics leave it out."""
        return sum(each.mapping.size for each in list(self.remappable.values()) if each.mapping.is_mapped)

    def is_misplaced(self, tensor: Tensor) -> bool:
        """Return whether sleep should free this tensor, and cannot where it lies."""
        address = tensor.untyped_storage().data_ptr()
        return self._is_remappable(tensor.nbytes, tensor.device) and address not in self.remappable

    def own_copy(self, tensor: Tensor) -> Tensor:
        """Copy a result out of the allocator blocks that its temporaries used, so that they can be freed."""
        # PyTorch gives each CUDA stream its own blocks. No work ever runs on this stream.
        with torch.cuda.stream(_weights_stream()) if tensor.is_cuda else nullcontext():
            destination = self.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return destination.copy_(tensor)

    def claim_offload(self, weight: Weight | Repacked) -> bool:
        """Return whether the weight should go to the host, and count it if so. The first ones go."""
        nbytes = sum(tensor.nbytes for tensor in leaves(weight, Tensor))
        if self._offload_bytes <= 0 or nbytes < LARGE_BYTES:
            return False
        self._offload_bytes -= nbytes
        return True

    def _is_remappable(self, nbytes: int, device: torch.device) -> bool:
        return self._sleepable and device.type == "cuda" and nbytes >= LARGE_BYTES


def pinned_copy(tensor: Tensor, *, seen_as_cuda: bool) -> Tensor:
    """Copy a GPU's tensor to pinned host memory. If it is `seen_as_cuda`, kernels read it from there."""
    from paceline.weights.cuda_memory import PinnedMemory

    memory = PinnedMemory(tensor.nbytes, tensor.device)
    memory.cpu_tensor().view(tensor.dtype).view(tensor.shape).copy_(tensor)
    copy = memory.cuda_tensor() if seen_as_cuda else memory.cpu_tensor()
    return copy.view(tensor.dtype).view(tensor.shape)


@cache
def _weights_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
