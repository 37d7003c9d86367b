"""Which adapters hold the device's slots, and which requests must wait for one.

A request may pass one that waits for a slot if it has no adapter, or if it had already arrived when its
adapter got its slot. So queued requests share a turn, and every turn ends.
"""

import heapq
from collections import Counter
from collections.abc import Iterable

from paceline.core.sequence import Sequence
from paceline.messages import Adapter, AdapterMove


class UnknownAdapterError(LookupError):
    """It was unloaded, and its weights were dropped, while the request was on its way."""


class AdapterTurns:
    def __init__(self, slots: int) -> None:
        self._slot_count = slots
        self._known: dict[str, Adapter | None] = {}  # by key; None once the worker has its weights
        self._slots: dict[str, int] = {}  # the least recently used first
        self._turns: dict[str, int] = {}  # the last arrival when each got its slot
        self._seated: Counter[str] = Counter()
        self._held: list[Sequence] = []  # a heap, out of the scheduler's way until a slot is idle
        self._last_arrival = 0
        self._moves: list[AdapterMove] = []

    def load(self, adapter: Adapter, kept: Iterable[str]) -> None:
        """Take an adapter in, and drop every other whose key is not `kept`."""
        for key in self._known.keys() - {adapter.key, *kept}:
            if self._known.pop(key) is None:
                self._moves.append(AdapterMove(key, None))
            self._slots.pop(key, None)
            self._turns.pop(key, None)
        self._known.setdefault(adapter.key, adapter)

    def take_moves(self) -> list[AdapterMove]:
        moves, self._moves = self._moves, []
        return moves

    def arrive(self, sequence: Sequence) -> None:
        if sequence.request.adapter not in self._known:
            raise UnknownAdapterError(sequence.request.adapter)
        self._last_arrival = sequence.rank[1]

    def holds_back(self, sequence: Sequence) -> bool:
        """If so, the sequence is kept here until `leave` hands it back."""
        key = sequence.request.adapter
        if key in self._slots:
            waits = bool(self._held) and self._held[0] < sequence and sequence.rank[1] > self._turns[key]
        else:
            waits = len(self._seated) == self._slot_count
        if waits:
            heapq.heappush(self._held, sequence)
        return waits

    def seat(self, sequence: Sequence) -> None:
        key = sequence.request.adapter
        if key not in self._slots:
            if len(self._slots) == self._slot_count:
                del self._slots[next(idle for idle in self._slots if idle not in self._seated)]
            self._slots[key] = min(set(range(self._slot_count)).difference(self._slots.values()))
            self._moves.append(AdapterMove(key, self._slots[key], self._known[key]))
            self._known[key] = None
        if key not in self._seated:
            self._turns[key] = self._last_arrival
        self._slots[key] = self._slots.pop(key)
        self._seated[key] += 1

    def leave(self, sequence: Sequence, waiting: list[Sequence]) -> None:
        """It is about to give up its row, or its place in the queue."""
        key = sequence.request.adapter
        if sequence.row is not None:
            self._seated[key] -= 1
            if self._seated[key]:
                return
            del self._seated[key]
        while self._held:
            heapq.heappush(waiting, self._held.pop())
