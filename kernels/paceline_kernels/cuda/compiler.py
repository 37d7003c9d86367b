"""Compile a CUDA kernel with NVRTC, which comes with PyTorch's CUDA builds, and keep it in Triton's cache."""

import hashlib
from pathlib import Path
from typing import Any

HEADER = Path(__file__).with_name("ptx.cuh")
OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20"]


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

    text = (HEADER.read_text() + source).encode()
    key = repr((text, OPTIONS, nvrtc.nvrtcVersion()))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if cached := cache.get_file("kernel.cubin"):
        return Path(cached).read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(text, b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), OPTIONS)
        if failed:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(log.decode())
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(bytes(cubin), "kernel.cubin")
    return bytes(cubin)
