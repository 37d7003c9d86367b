"""A CPU's counterpart of a CUDA graph: record a series of C kernels once, and replay it without its Python.

As under a CUDA graph, the work must read its inputs from fixed buffers, and its result lasts until the next
replay. Only C kernels are recorded, so work that also computes in PyTorch is run afresh each time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline_kernels.cpu.calls import RECORDED_CALLS, RecordedCall, raise_for_status

# PyTorch's functions that touch no tensor's contents, and those that do not if they return their argument.
_ALLOCATE_OR_DESCRIBE = {"empty", "new_empty", "__get__", "__len__", "numel", "data_ptr", "is_contiguous"}
_CONVERT = {"contiguous", "int"}


class CpuGraph:
    def __init__(self) -> None:
        self._calls: list[RecordedCall] = []
        self._torch_calls = _TorchCalls()
        self._result: Tensor | None = None

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """Return `work()`. The first run records it, and later ones replay that if they can."""
        if self._torch_calls.has_computed:
            return work()
        if self._result is None:
            return self._record(work)
        for kernel, arguments in self._calls:
            if status := kernel(arguments):
                raise_for_status(kernel.__name__, status)
        return self._result

    def _record(self, work: Callable[[], Tensor]) -> Tensor:
        self._calls = []
        token = RECORDED_CALLS.set(self._calls)
        try:
            with self._torch_calls:
                self._result = work()
        finally:
            RECORDED_CALLS.reset(token)
        return self._result


class _TorchCalls(TorchFunctionMode):
    """Notes whether PyTorch computes anything. Until then, keeps the tensors that kernels point to."""

    def __init__(self) -> None:
        self.has_computed = False
        self._kept: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name not in _ALLOCATE_OR_DESCRIBE and not (name in _CONVERT and result is args[0]):
            self.has_computed, self._kept = True, []
        elif name == "data_ptr" and not self.has_computed:
            self._kept.append(args[0])
        return result
