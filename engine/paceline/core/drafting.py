"""Room for draft tokens. A plan gains one entry for each, which yields a token if the draft was right."""

from collections import deque
from time import perf_counter
from typing import NamedTuple

import numpy as np

from paceline.core.draft_length import DraftLength
from paceline.core.kv_cache.manager import BlockTables
from paceline.core.slots import Rows
from paceline.step import Limits, SchedulerOutput


class Timing(NamedTuple):
    plan: SchedulerOutput
    planned: float
    rows: int
    length: int


class Drafting:
    def __init__(self, limits: Limits, rows: Rows, tables: BlockTables) -> None:
        self.rounds = self.drafted = 0  # totals: rows that were given drafts, and their drafts
        self.accepted = np.zeros(limits.drafts, np.int64)  # by depth
        self._limits, self._rows, self._tables = limits, rows, tables
        self._length = DraftLength(limits.drafts) if limits.adapts_drafts else None
        self._timings: deque[Timing] = deque()  # of the steps in flight that do nothing but decode
        self._last_length, self._last_result = 0, 0.0

    def extend(self, plan: SchedulerOutput) -> SchedulerOutput:
        """Drafts get only the tokens, entries and blocks that nothing else needs."""
        limits, entries = self._limits, len(plan.rows)
        decoding = (plan.counts == 1) & (plan.yields == 1)
        decoding[entries - len(plan.admissions) :] = False
        count, length = int(decoding.sum()), 0
        if count:
            room = min(limits.rows - entries, limits.step_tokens - int(plan.counts.sum()))
            length = min(limits.drafts, room // count)
            length = self._length.choose(count, length, count == entries) if self._length else length
        plan = self._add_drafts(plan, length, decoding) if length else plan
        if self._length and count == entries and (self._last_length or not length):
            self._timings.append(Timing(plan, perf_counter(), count, length))
        self._last_length = length
        return plan

    def settle(self, plan: SchedulerOutput, gains: np.ndarray, live: np.ndarray) -> None:
        """Take back the room of the drafts that were wrong, and learn from the step."""
        now = perf_counter()
        if self._length and any(each.plan is plan for each in self._timings):
            while (timing := self._timings.popleft()).plan is not plan:
                pass  # an interrupt dropped that step's result
            self._length.record_time(timing.rows, timing.length, now - max(timing.planned, self._last_result))
        self._last_result = now
        if plan.depths is None:
            return
        depths = plan.depths * live
        wrong = np.bincount(plan.rows[(depths > 0) & (gains == 0)], minlength=len(self._rows.bound))
        self._rows.bound -= wrong
        self._rows.scheduled -= wrong
        self.rounds += int((depths == 1).sum())
        self.drafted += int((depths > 0).sum())
        self.accepted += np.bincount(depths[gains > 0], minlength=len(self.accepted) + 1)[1:]
        if self._length and depths.any():
            self._length.record_acceptance(depths, gains)

    def _add_drafts(self, plan: SchedulerOutput, length: int, decoding: np.ndarray) -> SchedulerOutput:
        rows = self._rows
        drafts = np.minimum(length, rows.limit[plan.rows] - rows.bound[plan.rows]) * decoding
        for index in (plan.ends + drafts > self._tables.capacity[plan.rows]).nonzero()[0].tolist():
            drafts[index] *= self._tables.grow(int(plan.rows[index]), int(plan.ends[index] + drafts[index]))
        rows.scheduled[plan.rows] += drafts
        rows.bound[plan.rows] += drafts
        return _with_drafts(plan, drafts, self._tables) if drafts.any() else plan


def _with_drafts(plan: SchedulerOutput, drafts: np.ndarray, tables: BlockTables) -> SchedulerOutput:
    owner = np.arange(len(drafts)).repeat(drafts + 1)
    firsts = (drafts + 1).cumsum() - drafts - 1
    depths = np.arange(len(owner)) - firsts[owner]
    return SchedulerOutput(
        *(
            plan.rows[owner],
            plan.counts[owner],
            plan.ends[owner] + depths,
            plan.yields[owner],
            plan.epochs[owner],
        ),
        admissions=plan.admissions,
        grants=plan.grants + tables.take_grants(),
        scorings=[scoring._replace(entry=int(firsts[scoring.entry])) for scoring in plan.scorings],
        depths=depths,
    )
