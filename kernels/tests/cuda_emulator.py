"""Run the CUDA kernels on a CPU, as Triton's interpreter runs the others."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, wraps
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from kernel_cases import ON_GPU

from paceline_kernels.cuda import kernel, tensor_map

HEADER = Path(__file__).with_suffix(".h")
needs_cuda_kernels = pytest.mark.skipif(
    not (kernel.runs_cuda_kernels() if ON_GPU else shutil.which("g++")), reason="needs a Hopper GPU, or g++"
)


@cache
def build(variant):
    entry = f"""
    extern "C" const char *launch(unsigned x, unsigned y, void **values) {{
        return emulate({variant.path.stem}, {{x, y}}, THREADS, values);
    }}"""
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-w", "-Wno-psabi", "-shared", "-fPIC"]
    flags.append("-fno-gnu-unique")  # or the libraries of one kernel's variants would share symbols
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *flags, "-include", HEADER, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=variant.source() + entry, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


def run(variant, grid, pdl, values):
    launch = build(variant).launch
    launch.restype = ctypes.c_char_p
    if fault := launch(*grid, values):
        raise RuntimeError(fault.decode())


def encode(address, dtype, shape, strides, box, swizzled):
    """Return the emulator's tensor map, under the driver's conditions."""
    *outer, inner = (stride * dtype.itemsize for stride in strides)
    row_bytes = box[-1] * dtype.itemsize
    assert 2 <= len(shape) == len(box) <= 4 and min(shape) > 0 and max(box) <= 256 and inner == dtype.itemsize
    assert all(size % 16 == 0 for size in (address, row_bytes, *outer))
    assert row_bytes in (32, 64, 128) or not swizzled
    ones = [1] * (4 - len(shape))
    sizes = *ones, *shape, *ones, *outer, inner, *ones, *box
    fields = address, len(shape), swizzled, dtype == torch.bfloat16, *sizes
    return (ctypes.c_long * len(fields))(*fields)


def emulate_cuda(operation):
    """Return `operation` as a Hopper runs it. On a GPU it is left as it is."""

    @wraps(operation)
    def emulated(*args, **options):
        with (
            patch.multiple(kernel, run=run, _is_supported=lambda: True),
            patch.object(tensor_map, "encode", encode),
        ):
            return operation(*args, **options)

    return operation if ON_GPU else emulated
