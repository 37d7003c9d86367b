"""A step's metadata: laid out on the host, and sent in one copy to a buffer that graphs read."""

from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
import torch

from paceline.step import Limits, SchedulerOutput
from paceline_kernels.attention.jobs import JOB_WIDTH, JobPlanner


class Shape(NamedTuple):
    """The sizes of a step, or of the graph that it is padded to."""

    tokens: int
    wanted: int  # 0 when every token is
    narrow_jobs: int
    wide_jobs: int


class Layout(NamedTuple):
    """The parts of a step, before padding."""

    token_rows: np.ndarray
    offsets: np.ndarray  # each token's distance from its row's first in this step
    wanted: np.ndarray  # each row's last token, then the tokens that score a prompt
    narrow_jobs: np.ndarray
    wide_jobs: np.ndarray

    @property
    def shape(self) -> Shape:
        return Shape(len(self.token_rows), len(self.wanted), len(self.narrow_jobs), len(self.wide_jobs))


NOTHING = np.zeros(0, np.int32)


def lay_out(plan: SchedulerOutput, planner: JobPlanner | None) -> Layout:
    """Only Triton's attention needs a `planner`'s jobs."""
    rows, counts, ends = plan.rows, plan.counts, plan.ends
    stops = counts.cumsum()
    firsts = stops - counts
    depths = plan.depths
    if stops[-1] == len(rows) and not plan.scorings:
        jobs = planner.narrow_jobs(firsts, ends) if planner else NOTHING
        return Layout(rows, NOTHING if depths is None else depths, NOTHING, jobs, NOTHING)
    scored = [firsts[scoring.entry] + np.arange(scoring.tokens) for scoring in plan.scorings]
    single = counts == 1
    return Layout(
        rows.repeat(counts),
        np.arange(stops[-1]) - (firsts if depths is None else firsts - depths).repeat(counts),
        np.concatenate([stops - 1, *scored]),
        planner.narrow_jobs(firsts[single], ends[single]) if planner else NOTHING,
        planner.wide_jobs(firsts[~single], counts[~single], ends[~single]) if planner else NOTHING,
    )


class StepInputs:
    """The buffer starts with each entry's row and token count (a draft's is minus its depth).

    The parts of a `Layout` follow.
    """

    def __init__(self, limits: Limits, largest: Shape, depth: int, device: torch.device) -> None:
        self._scratch_row = limits.rows
        self._head = _padded(limits.rows)
        self._buffer = torch.zeros(self._bounds(largest)[-1], dtype=torch.int32, device=device)
        self.rows, self.counts = self._buffer[: 2 * self._head].chunk(2)
        # One for each step in flight, so that none is refilled before its copy has run.
        staging = torch.zeros(depth, len(self._buffer), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._staging = cycle([(slot, slot.numpy()) for slot in staging])

    def parts(self, shape: Shape) -> list[torch.Tensor]:
        """The device's views, in the order of `Layout`."""
        starts = self._bounds(shape)
        return [
            self._buffer[start : start + size] for start, size in zip(starts, _sizes(shape), strict=False)
        ]

    def send(self, rows: np.ndarray, counts: np.ndarray, layout: Layout, shape: Shape) -> None:
        (slot, host), bounds = next(self._staging), self._bounds(shape)
        host[: bounds[-1]] = 0
        host[: self._head] = host[bounds[0] : bounds[1]] = self._scratch_row
        for start, part in zip((0, self._head, *bounds), (rows, counts, *layout), strict=False):
            host[start : start + part.size] = part.ravel()
        self._buffer[: bounds[-1]].copy_(slot[: bounds[-1]], non_blocking=True)
        self.shape = shape

    def send_entries(self, rows: np.ndarray, counts: np.ndarray) -> None:
        """All that a tail reads."""
        self.send(rows, counts, Layout(*[NOTHING] * 5), Shape(0, 0, 0, 0))

    def send_padding(self, shape: Shape) -> None:
        """A step of this shape that touches only the scratch row and block."""
        self.send(NOTHING, NOTHING, Layout(*[NOTHING] * 5), shape)
        if self._buffer.is_cuda:
            torch.cuda.synchronize()

    def _bounds(self, shape: Shape) -> list[int]:
        return list(accumulate(map(_padded, _sizes(shape)), initial=2 * self._head))


def _sizes(shape: Shape) -> tuple[int, ...]:
    return (
        shape.tokens,
        shape.tokens,
        shape.wanted,
        shape.narrow_jobs * JOB_WIDTH,
        shape.wide_jobs * JOB_WIDTH,
    )


def _padded(size: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-size // 4) * 4
