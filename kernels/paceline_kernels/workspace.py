"""Device memory that kernels keep from one launch to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

NUM_COUNTERS = 1 << 16


class Workspace:
    """The counters of kernels that run in order. Each stream that runs beside another needs its own.

    Programs that share one result (split-K, split-KV) count their arrivals here, and the last to arrive
    merges. MoE routing counts each expert's tokens here. Whoever reads a counter last sets it back to zero,
    since a launch that only zeroed them would break the chain of dependent launches.
    """

    def __init__(self, device: torch.device) -> None:
        self.arrivals, self.expert_counts = torch.zeros(2, NUM_COUNTERS, dtype=torch.int32, device=device)


_in_use: ContextVar[Workspace | None] = ContextVar("workspace", default=None)
_default_workspace = cache(Workspace)


def current_workspace(device: torch.device) -> Workspace:
    """Return the workspace of the enclosing `use_workspace`, or else the device's default one."""
    return _in_use.get() or _default_workspace(device)


@contextmanager
def use_workspace(workspace: Workspace) -> Iterator[None]:
    """Give `workspace` to the kernels launched, or captured in a CUDA graph, inside this context."""
    token = _in_use.set(workspace)
    try:
        yield
    finally:
        _in_use.reset(token)
