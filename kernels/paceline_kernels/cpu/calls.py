"""Call the C kernels, with the signatures of their references. Activations and the cache are float32.

A kernel takes one struct of 8-byte fields, which Python packs faster than ctypes converts arguments.
"""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from struct import Struct
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width, activation_id
from paceline_kernels.cpu.library import library
from paceline_kernels.cpu.packing import PackedWeight
from paceline_kernels.norm import Norm

Result = TypeVar("Result")
RecordedCall = tuple[Any, bytes]  # a C function and its struct

RECORDED_CALLS: ContextVar[list[RecordedCall] | None] = ContextVar("recorded_calls", default=None)

_Leader = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def c_kernel(name: str, integers: int, floats: int = 0) -> Callable[..., None]:
    """Return a function that calls the kernel with a struct of so many integers and then so many doubles."""
    function, pack = library()[name], Struct(f"{integers}q{floats}d").pack

    def call(*fields: float) -> None:
        arguments = pack(*fields)
        if (recorded := RECORDED_CALLS.get()) is not None:
            recorded.append((function, arguments))
        if status := function(arguments):
            raise_for_status(name, status)

    return call


def raise_for_status(name: str, status: int) -> NoReturn:
    raise MemoryError(name) if status == 1 else IndexError(f"{name} was given an index out of range")


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"expected contiguous {dtype}, not {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def with_team(work: Callable[[], Result]) -> Result:
    """Run `work` in one OpenMP region, which all its C kernels share. PyTorch's operations get one thread."""
    outcome: list[Any] = []

    def lead(_: int) -> None:
        try:
            outcome.extend((work(), None))
        except BaseException as error:  # an exception cannot unwind through C
            outcome.extend((None, error))

    library().with_team(_Leader(lead), None)
    if outcome[1]:
        raise outcome.pop()
    return outcome[0]


def linear_cpu(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x, (rows, inputs) = x.contiguous(), x.shape
    width = activated_width(weight.outputs, activation)
    if inputs != weight.inputs or (residual is not None and residual.shape != (rows, width)):
        raise ValueError(
            f"the input or residual has the wrong shape for a weight of {weight.outputs} x {weight.inputs}"
        )
    out = x.new_empty((rows, width)) if residual is None else residual
    norm_weight, eps = norm or (None, 0.0)
    c_kernel("linear", integers=8, floats=1)(
        weight.fields.buffer_info()[0],
        address(x),
        address(bias),
        address(norm_weight),
        address(out),
        rows,
        activation_id(activation),
        residual is not None,
        eps,
    )
    return out


def embed_cpu(ids: Tensor, table: PackedWeight) -> Tensor:
    ids, count = ids.int().contiguous(), ids.numel()
    out = torch.empty(count, table.inputs, dtype=torch.float32)
    c_kernel("embed", integers=4)(table.fields.buffer_info()[0], ids.data_ptr(), out.data_ptr(), count)
    return out


def sample_cpu(logits: Tensor, state: Tensor, rows: Tensor) -> Tensor:
    logits, tokens = logits.contiguous(), torch.empty_like(rows)
    indices = address(state, torch.int32), address(rows, torch.int32)
    c_kernel("sample", integers=7)(
        address(logits), *indices, tokens.data_ptr(), state.shape[1], *logits.shape
    )
    return tokens
