"""Launch a CUDA kernel by keyword, as a Triton kernel is launched.

A kernel's file declares neither its parameters nor its constants. They are written for it from the launch's
keywords: a name in capitals is a `constexpr int`, and the others make up the macro `PARAMETERS`. A tensor
`x` is a pointer to `x_t`, and a `TensorMap` `x` has elements of that type.
"""

import ctypes
import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline_kernels.cuda.compiler import checked, compile_cubin
from paceline_kernels.cuda.tensor_map import TensorMap
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import is_compile_only

Argument = Tensor | TensorMap | int | float
ELEMENT_TYPES = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "e4m3",
    torch.float32: "float",
    torch.int32: "int",
    torch.uint8: "unsigned char",
}

_compiler_threads = ThreadPoolExecutor()


def runs_cuda_kernels() -> bool:
    return _is_supported()


@cache
def _is_supported() -> bool:
    return current_gpu().architecture == 90 and bool(find_spec("cuda") and find_spec("cuda.bindings"))


class Variant(NamedTuple):
    """One compilation of a kernel."""

    path: Path  # its stem is the kernel's name
    constants: tuple[tuple[str, int], ...]
    parameters: tuple[tuple[str, str, torch.dtype | None], ...]  # name, C++ type, and a tensor's elements

    def source(self) -> str:
        lines = [f"constexpr int {name} = {int(value)};" for name, value in self.constants]
        lines += [f"using {name}_t = {ELEMENT_TYPES[dtype]};" for name, _, dtype in self.parameters if dtype]
        declared = [f"{kind} {name}" for name, kind, _ in self.parameters]
        # Included files are pasted in, so that the text alone is the cache's key.
        text = re.sub(
            '#include "(.*)"', lambda at: (self.path.parent / at[1]).read_text(), self.path.read_text()
        )
        return "\n".join([*lines, f"#define PARAMETERS {', '.join(declared)}", text])


def launch_cuda(path: Path, grid: tuple[int, int], *, pdl: bool = True, **arguments: Any) -> None:
    """Run the kernel in `path`, on blocks of THREADS threads with any SHARED_BYTES of dynamic shared memory.

    `pdl` is as for `launch.launch`.
    """
    constants: list[tuple[str, int]] = []
    parameters, values = [], []
    for name, argument in arguments.items():
        if name.isupper():
            constants.append((name, argument))
        else:
            parameters.append(_parameter(name, argument))
            values.append(argument)
    variant = Variant(path, tuple(constants), tuple(parameters))
    if is_compile_only():
        cubin_of(variant)
    else:
        c_values = [_c_value(value) for value in values]
        run(variant, grid, pdl, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, c_values)))


def _parameter(name: str, argument: Argument) -> tuple[str, str, torch.dtype | None]:
    if isinstance(argument, Tensor):
        return name, f"{name}_t *", argument.dtype
    if isinstance(argument, TensorMap):
        return name, "const __grid_constant__ TensorMap", argument.tensor.dtype
    return name, type(argument).__name__, None


def _c_value(argument: Argument) -> Any:
    if isinstance(argument, TensorMap):
        return argument.encoded()
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int(argument)


@cache
def cubin_of(variant: Variant) -> Future[bytes]:
    return _compiler_threads.submit(compile_cubin, variant.source())


@cache
def _load(variant: Variant, device: int) -> Any:
    from cuda.bindings import driver

    module = checked(driver.cuModuleLoadData(cubin_of(variant).result()))
    function = checked(driver.cuModuleGetFunction(module, variant.path.stem.encode()))
    if shared_bytes := dict(variant.constants).get("SHARED_BYTES"):
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def run(variant: Variant, grid: tuple[int, int], pdl: bool, values: ctypes.Array[ctypes.c_void_p]) -> None:
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = pdl
    config, constants = driver.CUlaunchConfig(), dict(variant.constants)
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = constants["THREADS"], 1, 1
    config.sharedMemBytes = constants.get("SHARED_BYTES", 0)
    config.hStream = torch.cuda.current_stream().cuda_stream
    config.attrs, config.numAttrs = [attribute], 1
    function = _load(variant, torch.cuda.current_device())
    checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(values), 0))
