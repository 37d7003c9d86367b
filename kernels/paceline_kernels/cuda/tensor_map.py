"""Describe a tensor to TMA, as an argument of `launch_cuda`."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline_kernels.cuda.compiler import checked

MAP_BYTES = 128
# Only a store that adds needs more than an element's size.
FLOAT_TYPES = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32"}


class TensorMap(NamedTuple):
    """A tensor of two to four dimensions, which TMA copies in boxes of the shape `box`, at most 256 a side.

    The last dimension is contiguous. The tensor's address and other strides, and a box's row, are multiples
    of 16 bytes. In shared memory a box is contiguous, and aligned to 128 bytes. A `swizzled` one is as wgmma
    reads it: aligned to 1,024, with rows of 128 bytes in which piece i of 16 bytes lies at i ^ (row % 8).
    Its rows may also be of 64 bytes, with piece i at i ^ (row / 2 % 4).
    """

    tensor: Tensor
    box: tuple[int, ...]
    swizzled: bool = True

    def encoded(self) -> ctypes.Array[ctypes.c_char]:
        tensor = self.tensor
        return encode(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), self.box, self.swizzled)


@lru_cache(maxsize=8192)  # a layer's weights stay in place, and PyTorch reuses the addresses of activations
def encode(
    address: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzled: bool,
) -> ctypes.Array[ctypes.c_char]:
    from cuda.bindings import driver

    def innermost_first(c_type: Any, values: Sequence[int]) -> Any:
        return (c_type * len(values))(*reversed(values))

    element = FLOAT_TYPES.get(dtype, f"UINT{8 * dtype.itemsize}")
    swizzle = f"{box[-1] * dtype.itemsize}B" if swizzled else "NONE"
    # The driver asks for an aligned map, which cuda.bindings' own function does not give it.
    space = ctypes.create_string_buffer(2 * MAP_BYTES)
    encoded = (ctypes.c_char * MAP_BYTES).from_buffer(space, -ctypes.addressof(space) % MAP_BYTES)
    status = _driver_library().cuTensorMapEncodeTiled(
        encoded,
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
        len(shape),
        ctypes.c_void_p(address),
        innermost_first(ctypes.c_uint64, shape),
        innermost_first(ctypes.c_uint64, [stride * dtype.itemsize for stride in strides[:-1]]),
        innermost_first(ctypes.c_uint32, box),
        innermost_first(ctypes.c_uint32, [1] * len(box)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((driver.CUresult(status),))
    return encoded


@cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
