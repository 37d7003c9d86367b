"""The device's copy of the running requests. The host sends only what changed."""

from copy import copy

import numpy as np
import torch

from paceline.step import Limits, SchedulerOutput
from paceline_kernels.slots import LENGTH, STATE_WIDTH, row_state


class DeviceRows:
    """State, block tables and tokens lie in one buffer, so that any set of changes is one scatter."""

    def __init__(self, limits: Limits, groups: int, cross_tokens: int, device: torch.device) -> None:
        self.scratch = limits.rows  # the row that padding belongs to; it never advances
        rows = _aligned(limits.rows + 1)
        shapes = [
            (rows, STATE_WIDTH),
            (groups, rows, _aligned(-(-max(limits.context, cross_tokens) // limits.block_size))),
            (rows, _aligned(limits.context + 1)),
        ]
        sizes = [int(np.prod(shape)) for shape in shapes]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        parts = zip(self._buffer.split(sizes), shapes, strict=True)
        self.state, self.block_tables, self.tokens = (part.view(shape) for part, shape in parts)
        self.state[self.scratch, LENGTH] = 1

    def shadow(self, group: int) -> "DeviceRows":
        """The same tokens and one group's blocks, under a state of its own."""
        shadow = copy(self)
        shadow.state, shadow.block_tables = self.state.clone(), self.block_tables[group : group + 1]
        return shadow

    def apply(self, plan: SchedulerOutput) -> None:
        runs: list[tuple[int, np.ndarray | list[int]]] = []
        tables_at, tokens_at = int(self.block_tables.storage_offset()), int(self.tokens.storage_offset())
        group_stride, row_stride, _ = self.block_tables.stride()
        for group, row, first, blocks in plan.grants:
            runs.append((tables_at + group * group_stride + row * row_stride + first, blocks))
        for row, request, tokens, computed in plan.admissions:
            how = request.sampling
            state = row_state(
                len(tokens), computed, how.temperature, how.top_k, how.top_p, how.min_p, how.seed
            )
            runs += [(row * STATE_WIDTH, state), (tokens_at + row * self.tokens.stride(0), tokens)]
        if not runs:
            return
        starts, lengths = np.array([(start, len(values)) for start, values in runs]).T
        # PyTorch does not reuse pinned memory until the copy out of it has run.
        changes = torch.empty(2, lengths.sum(), dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        places, values = changes.numpy()
        places[:] = np.arange(len(places)) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        np.concatenate([run for _, run in runs], out=values)
        on_device = changes.to(self._buffer.device, non_blocking=True)
        self._buffer.scatter_(0, on_device[0], on_device[1].int())


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
