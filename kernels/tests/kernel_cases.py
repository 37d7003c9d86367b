"""Inputs for checking a kernel against its reference: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from paceline_kernels.gpu import INTERPRETED

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter's bfloat16 `tl.dot`s are wrong.
HALF = torch.bfloat16 if ON_GPU else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

needs_triton = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1")
both_types = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["single", "half"])


def normal(*shape, dtype=torch.float32, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(dtype)


def int32(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def assert_rows_match(actual, expected):
    """By each row's relative error, so that one bad row cannot hide among many. NaN never passes."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < TOLERANCE[actual.dtype]
