"""Draft what followed the last time that a row's newest tokens appeared in it."""

import numpy as np

from paceline.layers.batch import upload
from paceline.step import SchedulerOutput
from paceline.worker.speculation.drafter import Drafter, Target, drafted_rows
from paceline_kernels import ops


class Ngram(Drafter):
    def __init__(self, target: Target, longest: int) -> None:
        self._rows, self._longest, self._count = target.rows, longest, target.limits.drafts

    def propose(self, plan: SchedulerOutput) -> None:
        if len(rows := drafted_rows(plan)):
            self._look_up(rows)

    def rehearse(self, tokens: int) -> None:
        self._look_up(np.array([self._rows.scratch]))

    def _look_up(self, rows: np.ndarray) -> None:
        state = self._rows.state
        ops.look_up_drafts(state, self._rows.tokens, upload(rows, state), self._longest, self._count)
