"""Memory from the CUDA driver itself, for what PyTorch's allocator cannot do.

Sleep mode needs addresses that outlive the memory behind them, since CUDA graphs hold addresses. The driver's
virtual memory API has them: a range is reserved once, and physical memory is mapped there and unmapped again.
Offloading needs pinned host memory of an exact size, where PyTorch rounds up to a power of two.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.config import ConfigError

try:
    from cuda.bindings import driver
except ImportError:
    raise ConfigError("enable_sleep_mode and cpu_offload_gb need: pip install cuda-bindings") from None

_pending_frees: list[Callable[[], None]] = []


class _Allocation:
    """Bytes that the GPU can address. They are freed with the last tensor that views them."""

    def __init__(self, address: int, nbytes: int, device: torch.device) -> None:
        self.address, self.nbytes, self.device = address, nbytes, device
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }

    def cuda_tensor(self) -> Tensor:
        tensor = torch.as_tensor(self, device=self.device)
        assert tensor.data_ptr() == self.address, "PyTorch copied the memory"
        return tensor

    def _free_with(self, free: Callable[[], None]) -> None:
        weakref.finalize(self, _free_when_idle, free, self.device).atexit = False


class PinnedMemory(_Allocation):
    """Page-locked host memory. Kernels can read it too, across the bus, through `cuda_tensor`."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # which also gives this thread its context
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(_call(driver.cuMemHostAlloc, nbytes, flags))
        super().__init__(address, nbytes, device)
        self._free_with(partial(_call, driver.cuMemFreeHost, address))

    def cpu_tensor(self) -> Tensor:
        array: Any = (ctypes.c_uint8 * self.nbytes).from_address(self.address)
        array.owner = self  # the tensor keeps the array alive
        return torch.frombuffer(array, dtype=torch.uint8)


class RemappableMemory(_Allocation):
    """Device memory that can be given back, and taken again at the same address."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)
        self.mapping = Mapping(nbytes, device)
        super().__init__(self.mapping.address, nbytes, device)
        self._free_with(self.mapping.close)
        self.mapping.map()


class Mapping:
    """A reserved range of addresses, with or without physical memory behind it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED  # never paged out
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (self._properties, self._access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = device.index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = _call(driver.cuMemGetAllocationGranularity, self._properties, minimum)
        self.size = -(-nbytes // page) * page
        self.address = int(_call(driver.cuMemAddressReserve, self.size, 0, 0, 0))
        self.is_mapped = False

    def map(self) -> None:
        """Put new memory, with undefined contents, behind the addresses."""
        if self.is_mapped:
            return
        try:
            handle = _call(driver.cuMemCreate, self.size, self._properties, 0)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # PyTorch may hold free blocks, as a trainer in this process does
            handle = _call(driver.cuMemCreate, self.size, self._properties, 0)
        try:
            _call(driver.cuMemMap, self.address, self.size, 0, handle, 0)
        finally:
            _call(driver.cuMemRelease, handle)  # the memory now lasts as long as its mapping
        self.is_mapped = True
        _call(driver.cuMemSetAccess, self.address, self.size, [self._access], 1)

    def unmap(self) -> None:
        """Free the memory. No kernel may still be using it."""
        if self.is_mapped:
            _call(driver.cuMemUnmap, self.address, self.size)
            self.is_mapped = False

    def close(self) -> None:
        self.unmap()
        _call(driver.cuMemAddressFree, self.address, self.size)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the driver, and return its result, if it has one."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function.__name__} found too little free memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _free_when_idle(free: Callable[[], None], device: torch.device) -> None:
    """Wait for the kernels that may use the memory. A graph's capture forbids that, so a later call does."""
    _pending_frees.append(free)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)
        while _pending_frees:
            _pending_frees.pop()()
