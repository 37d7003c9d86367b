"""Lengthens the runs of decoding sequences by draft tokens, with the room that nothing else needs."""

from collections import deque
from time import perf_counter
from typing import NamedTuple

import numpy as np

from paceline.core.kv_cache.coordinator import KVCacheCoordinator
from paceline.core.slots import RequestSlots
from paceline.core.speculation.draft_length import DraftLength
from paceline.step import Limits, SchedulerOutput


class TimedStep(NamedTuple):
    step: SchedulerOutput
    scheduled_at: float
    draft_length: int


class DraftScheduler:
    def __init__(self, limits: Limits, slots: RequestSlots, kv_cache: KVCacheCoordinator) -> None:
        # Totals for the metrics. A round is one sequence's drafts in one step.
        self.num_rounds = self.num_drafted = 0
        self.num_accepted_by_position = np.zeros(limits.max_drafts, np.int64)
        self._limits, self._slots, self._kv_cache = limits, slots, kv_cache
        self._draft_length = DraftLength(limits.max_drafts) if limits.adaptive_drafts else None
        self._timed_steps: deque[TimedStep] = deque()  # those in flight that do nothing but decode
        self._last_length, self._last_output_at = 0, 0.0

    def add_drafts(self, step: SchedulerOutput, may_draft: np.ndarray) -> None:
        """Give drafts to the decoding sequences of a step whose entry in `may_draft` is set."""
        limits, num_seqs = self._limits, len(step.slots)
        decoding = (step.query_lens == 1) & step.samples
        decoding[num_seqs - len(step.new_requests) :] = False
        only_decodes, drafting = bool(decoding.all()), decoding & may_draft
        drafting &= self._slots.num_tokens[step.slots] > 1  # a draft model starts from the last two tokens
        length = 0
        if num_drafting := int(drafting.sum()):
            spare_tokens = limits.max_num_batched_tokens - int(step.query_lens.sum())
            length = min(
                limits.max_drafts, min(limits.max_num_logits - num_seqs, spare_tokens) // num_drafting
            )
            if self._draft_length:
                length = self._draft_length.choose(num_seqs, length, timed=only_decodes)
        if length:
            self._extend(step, drafting * length)
        if self._draft_length and only_decodes and (self._last_length or not length):
            self._timed_steps.append(TimedStep(step, perf_counter(), length))
        self._last_length = length

    def record(self, step: SchedulerOutput, num_sampled: np.ndarray, live: np.ndarray) -> None:
        """Count a finished step's accepted drafts, and learn from its time."""
        now = perf_counter()
        if self._draft_length and any(timed.step is step for timed in self._timed_steps):
            while (timed := self._timed_steps.popleft()).step is not step:
                pass  # an exception dropped that step's output
            seconds = now - max(timed.scheduled_at, self._last_output_at)
            self._draft_length.record_time(len(step.slots), timed.draft_length, seconds)
        self._last_output_at = now
        if step.num_drafts is None:
            return
        verified = live & (step.num_drafts > 0) & (num_sampled > 0)
        if verified.any():
            num_drafts, num_accepted = step.num_drafts[verified], num_sampled[verified] - 1
            self.num_rounds += len(num_drafts)
            self.num_drafted += int(num_drafts.sum())
            self.num_accepted_by_position += (np.arange(self._limits.max_drafts)[:, None] < num_accepted).sum(
                1
            )
            if self._draft_length:
                self._draft_length.record_acceptance(num_drafts, num_accepted)

    def _extend(self, step: SchedulerOutput, wanted: np.ndarray) -> None:
        slots = self._slots
        num_drafts = np.minimum(wanted, (slots.max_num_tokens - slots.num_expected_tokens)[step.slots])
        seq_lens = step.seq_lens + num_drafts
        for index in (seq_lens > self._kv_cache.capacity[step.slots]).nonzero()[0].tolist():
            if not self._kv_cache.allocate(int(step.slots[index]), int(seq_lens[index])):
                num_drafts[index] = 0
        if num_drafts.any():
            slots.num_computed_tokens[step.slots] += num_drafts
            slots.num_expected_tokens[step.slots] += num_drafts
            step.num_drafts = num_drafts
            step.query_lens, step.seq_lens = step.query_lens + num_drafts, step.seq_lens + num_drafts
