"""Inputs for checking a kernel against its reference: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from paceline_kernels.gpu import INTERPRETED
from paceline_kernels.quant.layout import BYTE_TYPES, NIBBLE_LEVELS, Quantized, quantize

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter's bfloat16 `tl.dot`s are wrong.
HALF = torch.bfloat16 if ON_GPU else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# Levels, group size, whether there are offsets, whether activations are quantised.
LAYOUTS = {
    "fp8": ("fp8", None, False, True),
    "fp8-blocks": ("fp8", 128, False, True),
    "fp8-weights": ("fp8", None, False, False),
    "int8": ("int8", None, False, True),
    "q6_k": ("int8", 16, False, False),
    "q5_k": ("int8", 32, True, False),
    "int4": ("int4", 128, False, False),
    "awq": ("int4", 32, True, False),
    "mxfp4": ("fp4", 32, False, False),
    "nvfp4": ("fp4", 16, False, False),
    "nf4": ("nf4", 64, False, False),
}

needs_fp8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs Ada")
needs_triton = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1")
both_types = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["single", "half"])


def normal(*shape, dtype=torch.float32, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(dtype)


def random_quantized(layout, *shape):
    levels, group, offsets, rounds = LAYOUTS[layout]
    *leading, width = shape
    if levels in NIBBLE_LEVELS:
        codes, size = torch.randint(256, (*leading, width // 2), device=DEVICE).byte(), 3
    else:
        codes, size = quantize(normal(*shape), levels).codes, BYTE_TYPES[levels][1] / 3
    by_group = *leading, -(-width // (group or width))
    scales = (normal(*by_group).abs() + 0.5) / size / width**0.5
    if layout == "nvfp4":
        row_scales = scales.amax(-1, keepdim=True) / 448
        return Quantized(
            levels, codes, (scales / row_scales).to(torch.float8_e4m3fn), group, row_scales=row_scales
        )
    return Quantized(
        levels, codes, scales, group or width, normal(*by_group, std=0.02) if offsets else None, rounds
    )


def int32(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def assert_rows_match(actual, expected, slack=1):
    """By each row's relative error, so that one bad row cannot hide among many. NaN never passes."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < slack * TOLERANCE[actual.dtype]
