"""Lengthens the runs of decoding sequences by draft tokens, with the room that nothing else needs."""

from collections import deque
from typing import NamedTuple

import numpy as np

from paceline.core.kv_cache.coordinator import KVCacheCoordinator
from paceline.core.sequence import Sequence
from paceline.core.slots import RequestSlots
from paceline.core.speculation.acceptance import Acceptance
from paceline.core.speculation.draft_length import DraftLengths, likeliest
from paceline.core.speculation.step_cost import StepShape
from paceline.core.speculation.suffix import MAX_MATCH, NO_MATCH, Match, SuffixLookup
from paceline.step import Limits, SchedulerOutput, run_offsets


class StepInFlight(NamedTuple):
    step: SchedulerOutput
    only_decodes: bool
    catches_up: bool  # a draft model first computes what it missed, so the step's time says nothing
    depths: np.ndarray  # [sequences, drafts]; see `Acceptance`


class DraftScheduler:
    def __init__(self, limits: Limits, slots: RequestSlots, kv_cache: KVCacheCoordinator) -> None:
        # Totals for the metrics. A round is one sequence's drafts in one step.
        self.num_rounds = self.num_drafted = 0
        self.num_accepted_by_position = np.zeros(limits.max_drafts, np.int64)
        self._limits, self._slots, self._kv_cache = limits, slots, kv_cache
        self._indices = np.arange(limits.max_drafts)
        self._acceptance = Acceptance(limits.max_num_seqs, limits.max_drafts)
        self._suffixes = None
        if limits.draft_method == "suffix":
            self._suffixes = SuffixLookup(slots, limits.drafts_from_replies)
            lengths = np.arange(MAX_MATCH + 1)  # the longer a match is, the likelier it is to go on
            self._acceptance = Acceptance(limits.max_num_seqs, len(lengths), guesses=lengths / (lengths + 2))
        self._drafter_lags = limits.draft_method == "draft_model"
        self._lengths = DraftLengths(trial_steps=1 + self._drafter_lags) if limits.adaptive_drafts else None
        self._in_flight: deque[StepInFlight] = deque()
        self._last_had_drafts = False

    def add_drafts(self, step: SchedulerOutput, may_draft: np.ndarray) -> None:
        """Give drafts to the decoding sequences of a step whose entry in `may_draft` is set."""
        slots, limits, num_seqs = self._slots, self._limits, len(step.slots)
        for new in step.new_requests:
            self._acceptance.reset(new.slot)
            if self._suffixes:
                self._suffixes.reset(new.slot)
        decoding = (step.query_lens == 1) & step.samples
        decoding[num_seqs - len(step.new_requests) :] = False
        only_decodes = bool(decoding.all())
        # A draft model starts from the last two tokens.
        drafting = decoding & may_draft & (slots.num_tokens[step.slots] > 1)
        longest = (slots.max_num_tokens - slots.num_expected_tokens)[step.slots] * drafting
        depths = np.broadcast_to(self._indices, (num_seqs, limits.max_drafts))
        spare_tokens = limits.max_num_batched_tokens - int(step.query_lens.sum())
        room = min(limits.max_num_logits - num_seqs, spare_tokens)
        if room > 0 and self._suffixes:
            depths = self._add_suffix_drafts(self._suffixes, step, longest, room, only_decodes)
        elif room > 0:
            self._choose_and_extend(step, longest, depths, room, only_decodes)
        has_drafts = step.num_drafts is not None
        catches_up = self._drafter_lags and has_drafts and not self._last_had_drafts
        self._in_flight.append(StepInFlight(step, only_decodes, catches_up, depths))
        self._last_had_drafts = has_drafts

    def finish(self, sequence: Sequence) -> None:
        if self._suffixes:
            self._suffixes.remember(sequence)

    def record(
        self, step: SchedulerOutput, num_sampled: np.ndarray, live: np.ndarray, seconds: float
    ) -> None:
        """Count a finished step's accepted drafts, and learn from them and from its time."""
        while (finished := self._in_flight.popleft()).step is not step:
            pass  # an exception dropped that step's output
        self._record_time(finished, seconds)
        if step.num_drafts is None:
            return
        verified = live & (step.num_drafts > 0) & (num_sampled > 0)
        if verified.any():
            num_drafts, num_accepted = step.num_drafts[verified], num_sampled[verified] - 1
            self.num_rounds += len(num_drafts)
            self.num_drafted += int(num_drafts.sum())
            self.num_accepted_by_position += (self._indices < num_accepted[:, None]).sum(0)
            self._acceptance.record(step.slots[verified], finished.depths[verified], num_drafts, num_accepted)

    def _record_time(self, finished: StepInFlight, seconds: float) -> None:
        if not self._lengths or finished.catches_up:
            return
        if not finished.only_decodes:
            return self._lengths.cost.forget_last_step()
        drafts = finished.step.num_drafts
        shape = StepShape(False, 0, 0) if drafts is None else StepShape(True, drafts.max(), drafts.mean())
        self._lengths.cost.record(len(finished.step.slots), shape, seconds)

    def _add_suffix_drafts(
        self, suffixes: SuffixLookup, step: SchedulerOutput, longest: np.ndarray, room: int, may_try: bool
    ) -> np.ndarray:
        """Look the drafts up, and put the chosen ones in the step. Return their depths."""
        known = self._slots.num_tokens[step.slots]
        unseen = self._slots.num_expected_tokens[step.slots] - 1 - known  # the tokens of the steps in flight
        asking, matches = longest.nonzero()[0], [NO_MATCH] * len(longest)
        found = suffixes.find(step.slots[asking].tolist(), (unseen[asking] + len(self._indices)).tolist())
        for index, match in zip(asking, found, strict=True):
            matches[index] = match
        match_lens, available = np.array([(each.length, len(each.continuation)) for each in matches]).T
        depths = np.minimum(match_lens[:, None] + self._indices, MAX_MATCH)
        self._choose_and_extend(step, np.minimum(longest, available - unseen).clip(0), depths, room, may_try)
        if step.num_drafts is not None:
            counts = (unseen + step.num_drafts) * (step.num_drafts > 0)
            step.draft_tokens = _list_drafts(step.slots, known, counts, matches)
        return depths

    def _choose_and_extend(
        self, step: SchedulerOutput, longest: np.ndarray, depths: np.ndarray, room: int, may_try: bool
    ) -> None:
        if not longest.any():
            return
        chances = np.where(self._indices < longest[:, None], self._acceptance.chances(step.slots, depths), -1)
        if self._lengths:
            num_drafts = self._lengths.choose(chances, len(step.slots), room, may_try)
        else:
            num_drafts = likeliest(chances, room).sum(1)
        seq_lens = step.seq_lens + num_drafts
        for index in (seq_lens > self._kv_cache.capacity[step.slots]).nonzero()[0].tolist():
            if not self._kv_cache.allocate(int(step.slots[index]), int(seq_lens[index])):
                num_drafts[index] = 0
        if num_drafts.any():
            self._slots.num_computed_tokens[step.slots] += num_drafts
            self._slots.num_expected_tokens[step.slots] += num_drafts
            step.num_drafts = num_drafts
            step.query_lens, step.seq_lens = step.query_lens + num_drafts, step.seq_lens + num_drafts


def _list_drafts(
    slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, matches: list[Match]
) -> np.ndarray:
    """Return `SchedulerOutput.draft_tokens`, for the first `counts` tokens of each continuation."""
    tokens = [match.continuation[:count] for match, count in zip(matches, counts.tolist(), strict=True)]
    positions = starts.repeat(counts) + run_offsets(counts)
    return np.concatenate([slots.repeat(counts), positions, *tokens], dtype=np.int32)
