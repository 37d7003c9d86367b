"""Compile a CUDA kernel with NVRTC, which comes with PyTorch's CUDA builds, and keep it in Triton's cache."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from paceline_kernels.cuda.wgmma_asm import wgmma_macros

HEADERS = [Path(__file__).with_name(name) for name in ("ptx.cuh", "tma.cuh", "wgmma.cuh")]
OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20", b"--ptxas-options=--verbose"]


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a call into cuda.bindings, whose results start with a status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values[0] if values else None


@cache
def prelude() -> str:
    """Return what precedes every kernel."""
    return wgmma_macros() + "".join(header.read_text() for header in HEADERS)


def compile_cubin(source: str) -> bytes:
    """Return the machine code for Hopper."""
    from cuda.bindings import nvrtc
    from triton.runtime.cache import get_cache_manager

    key = repr((prelude(), source, OPTIONS, nvrtc.nvrtcVersion()))
    files = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = files.get_file("kernel.cubin") or files.put(run_nvrtc(source)[0], "kernel.cubin")
    return Path(path).read_bytes()


def run_nvrtc(source: str) -> tuple[bytes, str]:
    """Return the machine code, and the compiler's log."""
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram((prelude() + source).encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), OPTIONS)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(log.decode())
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), log.decode()
