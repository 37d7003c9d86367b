"""Compile a CUDA kernel with NVRTC, which comes with PyTorch's CUDA builds, and keep it in Triton's cache."""

import hashlib
from pathlib import Path
from typing import Any

HEADER = Path(__file__).with_name("ptx.cuh")
OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20", b"--ptxas-options=--verbose"]


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a call into cuda.bindings, whose results start with a status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def compile_cubin(source: str) -> bytes:
    """Return the machine code for Hopper."""
    from cuda.bindings import nvrtc
    from triton.runtime.cache import get_cache_manager

    key = repr((HEADER.read_text(), source, OPTIONS, nvrtc.nvrtcVersion()))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = cache.get_file("kernel.cubin") or cache.put(run_nvrtc(source)[0], "kernel.cubin")
    return Path(path).read_bytes()


def run_nvrtc(source: str) -> tuple[bytes, str]:
    """Return the machine code, and the compiler's log."""
    from cuda.bindings import nvrtc

    program = checked(
        nvrtc.nvrtcCreateProgram((HEADER.read_text() + source).encode(), b"kernel.cu", 0, [], [])
    )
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
