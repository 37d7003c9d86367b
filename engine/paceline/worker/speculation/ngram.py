"""Prompt lookup: draft what followed the last time that a sequence's newest tokens appeared in it."""

import numpy as np

from paceline.layers.copies import upload
from paceline.step import SchedulerOutput
from paceline.worker.speculation.drafter import Drafter, Target
from paceline_kernels import ops


class Ngram(Drafter):
    def __init__(self, target: Target, max_ngram: int) -> None:
        self._slots, self._max_ngram, self._num_drafts = target.slots, max_ngram, target.limits.max_drafts

    def propose(self, step: SchedulerOutput) -> None:
        if step.num_drafts is not None:
            self._look_up(step.slots[step.num_drafts > 0])

    def dummy_run(self, num_tokens: int) -> None:
        self._look_up(np.array([self._slots.scratch]))

    def _look_up(self, slots: np.ndarray) -> None:
        state, tokens = self._slots.state, self._slots.tokens
        ops.ngram_drafts(state, tokens, upload(slots, state), self._max_ngram, self._num_drafts)
