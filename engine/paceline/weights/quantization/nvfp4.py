"""NVFP4: 4-bit floats, with an FP8 scale for each 16 inputs and a float32 scale for the whole matrix."""

import torch
from torch import Tensor

from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

GROUP = 16


def read_nvfp4(layer: Source, codes_name: str, shape: tuple[int, ...], global_scale: Tensor) -> Quantized:
    """Read a matrix's codes and its `weight_scale`. Activations stay in 16 bits (W4A16)."""
    (outputs, inputs), (rows, columns) = shape, layer.sharded_shape
    codes = layer.stored(codes_name, rows, columns // 2, dtypes=(torch.uint8,))
    scales = layer.stored("weight_scale", outputs, inputs // GROUP, dtypes=(torch.float8_e4m3fn,))
    # Each row carries the global scale, so matrices that differ in it can still be fused or stacked.
    row_scales = global_scale.float().reshape(1, 1).repeat(outputs, 1)
    return Quantized("fp4", codes, scales, GROUP, row_scales=row_scales)
