"""Describe a tensor to TMA, as an argument of `launch_cuda`."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from paceline_kernels.cuda.compiler import checked

Encoded = ctypes.c_char * 128


class TensorMap(NamedTuple):
    """A tensor of two to four dimensions, which TMA copies in boxes of the shape `box`, at most 256 a side.

    The last dimension is contiguous. The tensor's address and other strides, and a box's row, are multiples
    of 16 bytes. In shared memory a box is contiguous, and aligned to 128 bytes. A `swizzled` one is as wgmma
    reads it: aligned to 1,024, with rows of 128 bytes in which piece i of 16 bytes lies at i ^ (row % 8).
    """

    tensor: Tensor
    box: tuple[int, ...]
    swizzled: bool = True

    def encoded(self) -> ctypes.Array[ctypes.c_char]:
        tensor = self.tensor
        return encode(
            tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride(), self.box, self.swizzled
        )


@lru_cache(maxsize=8192)  # a layer's weights stay in place, and PyTorch reuses the addresses of activations
def encode(
    address: int,
    element_size: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzled: bool,
) -> ctypes.Array[ctypes.c_char]:
    from cuda.bindings import driver

    swizzles = driver.CUtensorMapSwizzle
    result = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_size}"),
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride * element_size) for stride in reversed(strides[:-1])],
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return Encoded.from_buffer_copy(ctypes.string_at(checked(result).getPtr(), ctypes.sizeof(Encoded)))
