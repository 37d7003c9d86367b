"""The host's record of the running requests: arrays by row, so that a step needs no loop over them."""

import numpy as np

from paceline.core.sequence import Sequence
from paceline.step import Limits


class Rows:
    def __init__(self, limits: Limits) -> None:
        self.sequences: dict[int, Sequence] = {}  # by row, in order of admission
        self.tokens = np.zeros((limits.rows, limits.context + 1), np.int32)
        self.ids = np.zeros(limits.rows, np.int64)
        self.confirmed = np.zeros(limits.rows, np.int32)  # tokens that the host has seen
        self.bound = np.zeros(limits.rows, np.int32)  # the same, plus all that steps in flight may add
        self.scheduled = np.zeros(limits.rows, np.int32)  # tokens computed, or in flight
        self.limit = np.zeros(limits.rows, np.int32)
        self.epoch = np.zeros(limits.rows, np.int64)  # results for an earlier one are stale
        self.unstarted: set[int] = set()  # rows that have yet to report a token
        self.free = list(reversed(range(limits.rows - limits.spare_rows)))
        self._running: np.ndarray | None = None

    @property
    def running(self) -> np.ndarray:
        if self._running is None:
            self._running = np.fromiter(self.sequences, np.intp, len(self.sequences))
        return self._running

    def occupy(self, sequence: Sequence, computed: int) -> None:
        """Seat the sequence in `free[-1]`."""
        row, request, length = self.free.pop(), sequence.request, len(sequence.tokens)
        self.tokens[row, :length] = sequence.tokens
        sequence.row, sequence.tokens = row, self.tokens[row]
        self.sequences[row], self.ids[row], self._running = sequence, request.id, None
        self.confirmed[row] = self.bound[row] = length
        self.scheduled[row], self.limit[row] = computed, len(request.prompt) + request.max_tokens
        if not sequence.started:
            self.unstarted.add(row)

    def vacate(self, row: int) -> Sequence:
        sequence = self.sequences.pop(row)
        sequence.row, sequence.tokens = None, self.tokens[row, : self.confirmed[row]].copy()
        self.epoch[row] += 1
        self.unstarted.discard(row)
        self.free.append(row)
        self._running = None
        return sequence
