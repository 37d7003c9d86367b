"""The running requests, each in a numbered slot. State is in arrays, so a step needs no loop over them."""

import numpy as np

from paceline.core.sequence import Sequence
from paceline.step import Limits


class RequestSlots:
    def __init__(self, limits: Limits) -> None:
        size = limits.max_num_seqs
        self.sequences: dict[int, Sequence] = {}  # by slot, in order of admission
        self.free = list(reversed(range(size)))
        self.tokens = np.zeros((size, limits.max_model_len + 1), np.int32)
        self.request_ids = np.zeros(size, np.int64)
        self.num_tokens = np.zeros(size, np.int32)  # those that the host has seen
        # The next two count the steps in flight as done, with every draft accepted.
        self.num_expected_tokens = np.zeros(size, np.int32)
        self.num_computed_tokens = np.zeros(size, np.int32)
        self.max_num_tokens = np.zeros(size, np.int32)  # the prompt and `max_tokens`
        # Raised when a slot is released, which marks the results still in flight for it as stale.
        self.epochs = np.zeros(size, np.int64)
        self.unstarted: set[int] = set()  # slots that have yet to report a token
        self._running: np.ndarray | None = None

    @property
    def running(self) -> np.ndarray:
        """The slots in use, oldest first."""
        if self._running is None:
            self._running = np.fromiter(self.sequences, np.intp, len(self.sequences))
        return self._running

    def assign(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Put the sequence in the slot `free[-1]`."""
        slot, request, length = self.free.pop(), sequence.request, len(sequence.tokens)
        self.tokens[slot, :length] = sequence.tokens
        sequence.slot, sequence.tokens = slot, self.tokens[slot]
        self.sequences[slot] = sequence
        self.request_ids[slot] = request.id
        self.num_tokens[slot] = self.num_expected_tokens[slot] = length
        self.num_computed_tokens[slot] = num_computed_tokens
        self.max_num_tokens[slot] = len(request.prompt) + request.max_tokens
        if not sequence.started:
            self.unstarted.add(slot)
        self._running = None

    def release(self, slot: int) -> None:
        sequence = self.sequences.pop(slot)
        sequence.slot, sequence.tokens = None, self.tokens[slot, : self.num_tokens[slot]].copy()
        self.epochs[slot] += 1
        self.unstarted.discard(slot)
        self.free.append(slot)
        self._running = None

    def known_tokens(self, sequence: Sequence) -> np.ndarray:
        """Return the prompt and the output so far, of a running or a waiting sequence."""
        return sequence.tokens if sequence.slot is None else sequence.tokens[: self.num_tokens[sequence.slot]]

    def has_token_in_flight(self, sequence: Sequence) -> bool:
        slot = sequence.slot
        return slot is not None and self.num_expected_tokens[slot] > self.num_tokens[slot]
