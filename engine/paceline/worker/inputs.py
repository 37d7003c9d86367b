"""A step's metadata: laid out on the host, and sent in one copy to a fixed buffer that CUDA graphs read."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.step import Limits, PromptLogprobsRequest, SchedulerOutput, run_offsets
from paceline_kernels.attention.jobs import JOB_WIDTH, JobPlanner
from paceline_kernels.attention.mla_jobs import ExpansionPlanner

NOTHING = np.zeros(0, np.int32)


class BatchShape(NamedTuple):
    """The sizes of a step's forward pass, or of the graph that it is padded to."""

    num_tokens: int
    num_logits_indices: int  # 0 in a decode step, where every token's logits are needed
    # Of attention: decode and then prefill jobs for each planner, and then any tables of `ExpandedJobs`.
    num_jobs: tuple[int, ...]
    num_prefix_jobs: int = 0  # of the launch that attends to shared prefixes

    @property
    def is_decode(self) -> bool:
        return not self.num_logits_indices

    @property
    def num_logits(self) -> int:
        """The most rows of logits that a step of this shape has."""
        return self.num_logits_indices or self.num_tokens

    def fits_in(self, other: "BatchShape") -> bool:
        own, others = (*self[:2], *self.num_jobs), (*other[:2], *other.num_jobs)
        return all(map(int.__le__, own, others))


class TokenLayout(NamedTuple):
    """What the forward pass needs to know of a step's tokens, before padding."""

    token_slots: np.ndarray
    offsets: np.ndarray  # each token's index in its sequence's run; may be empty if all are 0
    logits_indices: np.ndarray  # the tokens that sample, then those whose hidden states are wanted
    jobs: list[np.ndarray]
    prefixes: Sequence[np.ndarray] = ()  # the two tables of `PrefixJobs`, if the step has them

    @property
    def shape(self) -> BatchShape:
        return BatchShape(len(self.token_slots), len(self.logits_indices), tuple(map(len, self.jobs)))


class DeviceLayout(NamedTuple):
    """A `TokenLayout` in the device's buffer, padded."""

    token_slots: Tensor
    positions: Tensor  # the offsets, until `ops.gather_inputs` has run
    logits_indices: Tensor
    jobs: list[Tensor]
    prefixes: list[Tensor]


def lay_out(
    step: SchedulerOutput,
    planners: Sequence[JobPlanner],
    prompt_states: Sequence[PromptLogprobsRequest],
    expansion: ExpansionPlanner | None,
) -> TokenLayout:
    """Lay out a step's tokens. `prompt_states` asks for the hidden states of tokens that sample nothing."""
    slots, query_lens, seq_lens = step.slots, step.query_lens, step.seq_lens
    stops = query_lens.cumsum()
    starts = stops - query_lens
    jobs: list[np.ndarray] = []
    if stops[-1] == step.num_logits and not prompt_states:
        for planner in planners:
            jobs += planner.decode_jobs(starts, query_lens, seq_lens), NOTHING
        if step.num_drafts is None:
            return TokenLayout(slots, NOTHING, NOTHING, jobs)
        return TokenLayout(slots.repeat(query_lens), run_offsets(query_lens), NOTHING, jobs)

    if step.num_drafts is None:
        sampling = stops - 1
    else:
        num_logits = step.num_drafts + 1
        sampling = (stops - num_logits).repeat(num_logits) + run_offsets(num_logits)
    decodes, expanded_jobs = step.is_decode, []
    prefills = ~decodes
    if expansion:
        is_expanded = expansion.choose(query_lens, seq_lens, prefills)
        prefills, expanded_jobs = prefills & ~is_expanded, expansion.jobs(query_lens, seq_lens, is_expanded)
    for planner in planners:
        jobs.append(planner.decode_jobs(starts[decodes], query_lens[decodes], seq_lens[decodes]))
        jobs.append(planner.prefill_jobs(starts[prefills], query_lens[prefills], seq_lens[prefills]))
    jobs += expanded_jobs
    scored = [starts[each.sequence] + np.arange(each.num_tokens) for each in prompt_states]
    return TokenLayout(
        slots.repeat(query_lens), run_offsets(query_lens), np.concatenate([sampling, *scored]), jobs
    )


class StepInputs:
    """The buffer starts with arrays at fixed places, which the sampler's graphs read too. A layout follows.

    Padding belongs to the scratch slot, and a padding sequence has no tokens.
    """

    def __init__(self, limits: Limits, largest: BatchShape, num_in_flight: int, device: torch.device) -> None:
        self._scratch_slot, self._has_drafts = limits.max_num_seqs, bool(limits.max_drafts)
        self._width = _aligned(limits.max_num_logits + 1)
        self._num_fixed = 5 if self._has_drafts else 2
        self._fixed_size = self._num_fixed * self._width
        size = _starts(largest, self._fixed_size)[-1]
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        fixed = self._buffer[: self._fixed_size].view(self._num_fixed, -1)
        # By sequence.
        self.slots, self.query_start_loc = fixed[:2]
        # With drafts, a sequence has several rows of logits. By row: its slot, and the drafts before it.
        self.logits_slots = fixed[2] if self._has_drafts else self.slots
        if self._has_drafts:
            self.logits_offsets, self.logits_start_loc = fixed[3:]
        # One pinned buffer for each step in flight, so that none is refilled before its copy has run.
        staging = torch.zeros(num_in_flight, size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._staging = cycle([(each, each.numpy()) for each in staging])
        self.shape = largest  # of the last layout that was sent

    def device_layout(self, shape: BatchShape) -> DeviceLayout:
        starts = _starts(shape, self._fixed_size)
        parts = (
            self._buffer[start : start + size] for start, size in zip(starts, _sizes(shape), strict=False)
        )
        token_slots, positions, logits_indices, *flat = parts
        tables, num_tables = [each.view(-1, JOB_WIDTH) for each in flat], len(shape.num_jobs)
        return DeviceLayout(token_slots, positions, logits_indices, tables[:num_tables], tables[num_tables:])

    def send(self, step: SchedulerOutput, layout: TokenLayout, shape: BatchShape) -> None:
        """Send a step, padded to `shape`."""
        (pinned, host), starts = next(self._staging), _starts(shape, self._fixed_size)
        host[: starts[-1]] = 0
        self._write_sequences(host[: self._fixed_size].reshape(self._num_fixed, -1), step)
        host[starts[0] : starts[1]] = self._scratch_slot
        for start, part in zip(starts, (*layout[:3], *layout.jobs, *layout.prefixes), strict=False):
            if part.size:
                host[start : start + part.size] = part.ravel()
        self._buffer[: starts[-1]].copy_(pinned[: starts[-1]], non_blocking=True)
        self.shape = shape

    def send_sequences(self, step: SchedulerOutput) -> None:
        """Send only what sampling reads."""
        self.send(step, TokenLayout(NOTHING, NOTHING, NOTHING, []), BatchShape(0, 0, ()))

    def send_padding(self, shape: BatchShape) -> None:
        """Send a step of this shape that touches only the scratch slot and the scratch block."""
        no_sequences = SchedulerOutput(NOTHING, NOTHING, NOTHING, NOTHING, NOTHING)
        self.send(no_sequences, TokenLayout(NOTHING, NOTHING, NOTHING, []), shape)
        if self._buffer.is_cuda:
            torch.cuda.synchronize()

    def _write_sequences(self, fixed: np.ndarray, step: SchedulerOutput) -> None:
        _write_padded(fixed[0], step.slots, self._scratch_slot)
        _write_start_loc(fixed[1], step.query_lens)
        if self._has_drafts:
            num_logits = np.ones_like(step.slots) if step.num_drafts is None else step.num_drafts + 1
            _write_padded(fixed[2], step.slots.repeat(num_logits), self._scratch_slot)
            _write_padded(fixed[3], run_offsets(num_logits), 0)
            _write_start_loc(fixed[4], num_logits)


def _write_padded(target: np.ndarray, values: np.ndarray, padding: int) -> None:
    target[: len(values)] = values
    target[len(values) :] = padding


def _write_start_loc(zeros: np.ndarray, lengths: np.ndarray) -> None:
    if len(lengths):
        stops = lengths.cumsum()
        _write_padded(zeros[1:], stops, stops[-1])


def _sizes(shape: BatchShape) -> tuple[int, ...]:
    prefix_rows = (shape.num_prefix_jobs, shape.num_tokens) if shape.num_prefix_jobs else ()
    jobs = (count * JOB_WIDTH for count in (*shape.num_jobs, *prefix_rows))
    return shape.num_tokens, shape.num_tokens, shape.num_logits_indices, *jobs


@lru_cache(maxsize=1024)
def _starts(shape: BatchShape, first: int) -> tuple[int, ...]:
    """Return where each part of a layout starts in the buffer, and then where the last ends."""
    return tuple(accumulate(map(_aligned, _sizes(shape)), initial=first))


def _aligned(size: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-size // 4) * 4
