"""Which LoRA adapters hold the device's adapter slots, and which requests must wait for one.

A request may overtake one that waits for a slot only if it has no adapter, or if it had already arrived when
its adapter got its slot. So the queued requests of an adapter share one turn, and every turn ends.
"""

import heapq
from collections import Counter
from collections.abc import Iterable

from paceline.core.sequence import Sequence
from paceline.messages import Adapter, LoRAUpdate


class UnknownAdapterError(LookupError):
    """The request's adapter was unloaded while the request was on its way to the scheduler."""


class LoRAScheduler:
    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        # Adapters are known by their keys.
        self._loaded: dict[str, Adapter | None] = {}  # None once the worker has the weights
        self._lora_slots: dict[str, int] = {}  # the least recently used first
        self._turn_ends: dict[str, int] = {}  # the latest arrival when each adapter's turn began
        self._num_running: Counter[str] = Counter()
        self._parked: list[Sequence] = []  # a heap of the requests that wait for an adapter slot
        self._last_arrival = 0
        self._updates: list[LoRAUpdate] = []

    def load(self, adapter: Adapter, kept: Iterable[str]) -> None:
        """Register an adapter, and drop every other whose key is not in `kept`."""
        for key in self._loaded.keys() - {adapter.key, *kept}:
            if self._loaded.pop(key) is None:
                self._updates.append(LoRAUpdate(key, None))
            self._lora_slots.pop(key, None)
            self._turn_ends.pop(key, None)
        self._loaded.setdefault(adapter.key, adapter)

    def take_updates(self) -> list[LoRAUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def add(self, sequence: Sequence) -> None:
        if sequence.request.adapter not in self._loaded:
            raise UnknownAdapterError(sequence.request.adapter)
        self._last_arrival = sequence.arrival

    def park_if_waiting(self, sequence: Sequence) -> bool:
        """Return whether the request must wait for a LoRA slot, and park it if so."""
        key = sequence.request.adapter
        if key in self._lora_slots:
            would_overtake = bool(self._parked) and self._parked[0] < sequence
            waits = would_overtake and sequence.arrival > self._turn_ends[key]
        else:
            waits = len(self._num_running) == self._max_loras
        if waits:
            heapq.heappush(self._parked, sequence)
        return waits

    def acquire(self, sequence: Sequence) -> None:
        """Count the request as running, and give its adapter a slot if it has none."""
        key = sequence.request.adapter
        if key not in self._lora_slots:
            if len(self._lora_slots) == self._max_loras:
                del self._lora_slots[next(idle for idle in self._lora_slots if idle not in self._num_running)]
            self._lora_slots[key] = min(set(range(self._max_loras)).difference(self._lora_slots.values()))
            self._updates.append(LoRAUpdate(key, self._lora_slots[key], self._loaded[key]))
            self._loaded[key] = None
        if key not in self._num_running:
            self._turn_ends[key] = self._last_arrival
        self._lora_slots[key] = self._lora_slots.pop(key)
        self._num_running[key] += 1

    def release(self, sequence: Sequence) -> list[Sequence]:
        """Note that a request stops running or waiting. Return the parked requests that should try again."""
        key = sequence.request.adapter
        if sequence.slot is not None:
            self._num_running[key] -= 1
            if self._num_running[key]:
                return []
            del self._num_running[key]
        parked, self._parked = self._parked, []
        return parked
