"""Run the CUDA kernels on a CPU, as Triton's interpreter runs the others."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, wraps
from pathlib import Path
from unittest.mock import patch

import pytest
from kernel_cases import ON_GPU

from paceline_kernels.cuda import kernel

HEADER = Path(__file__).with_suffix(".h")
needs_cuda_kernels = pytest.mark.skipif(
    not (kernel.runs_cuda_kernels() if ON_GPU else shutil.which("g++")), reason="needs a Hopper GPU, or g++"
)


@cache
def build(variant):
    entry = f"""
    extern "C" void launch(unsigned x, unsigned y, void **values) {{
        emulate({variant.path.stem}, {{x, y}}, THREADS, values);
    }}"""
    # Unique symbols would be shared between the libraries of one kernel's variants.
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-w", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *flags, "-include", HEADER, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=variant.source() + entry, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


def run(variant, grid, pdl, values):
    build(variant).launch(*grid, values)


def emulate_cuda(operation):
    """Return `operation` as a Hopper runs it. On a GPU it is left as it is."""

    @wraps(operation)
    def emulated(*args, **options):
        with patch.object(kernel, "run", run), patch.object(kernel, "_is_supported", lambda: True):
            return operation(*args, **options)

    return operation if ON_GPU else emulated
