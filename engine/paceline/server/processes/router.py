"""Chooses a replica for each request. Its tables lie in memory that forked front ends go on sharing.

Writes take no lock: a lost one costs at worst a prefix hit.
"""

import mmap
from dataclasses import dataclass
from math import sqrt

from paceline.ipc.link import Link
from paceline.messages import Request

CHUNK = 32  # tokens to a key
_MOST_SLOTS = 2**20


def _shared(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, count * 8)).cast("q")


def prefix_keys(request: Request) -> list[int]:
    """A key for each whole chunk of the prompt. It covers all that the cache's keys cover, up to there."""
    media: dict[int, int] = {}
    for each in request.media:
        media[each.start // CHUNK] = hash((media.get(each.start // CHUNK), each.key))
    key, keys = hash((request.cache_salt, request.adapter)), []
    for index, chunk in enumerate(zip(*[iter(request.prompt)] * CHUNK, strict=False)):
        keys.append(key := hash((key, chunk, media.get(index))))
    return keys


class HeldPrefixes:
    """A guess at one replica's prefix cache: a chunk stays until a cache's worth of new ones has followed."""

    def __init__(self, cache_tokens: int) -> None:
        self._capacity = cache_tokens // CHUNK
        slots = min(16 * self._capacity + 1, _MOST_SLOTS)
        self._keys, self._expiries = _shared(slots), _shared(slots)
        self._clock = _shared(1)  # counts new chunks

    def count(self, keys: list[int]) -> int:
        """How many of a prompt's chunks it holds. From the end, as another key may have taken a slot."""
        held, expiries, now, slots = self._keys, self._expiries, self._clock[0], len(self._keys)
        for count in range(len(keys), 0, -1):
            slot = keys[count - 1] % slots
            if held[slot] == keys[count - 1] and expiries[slot] > now:
                return count
        return 0

    def add(self, keys: list[int]) -> None:
        self._clock[0] += len(keys) - self.count(keys)
        expiry, slots = self._clock[0] + self._capacity, len(self._keys)
        for key in keys:
            self._keys[key % slots], self._expiries[key % slots] = key, expiry

    def forget(self) -> None:
        self._clock[0] += self._capacity


class Tally:
    """A count for each replica. Every front end writes its own row, so none is lost."""

    def __init__(self, replicas: int, ranks: int) -> None:
        self._replicas = replicas
        self._cells = _shared(replicas * ranks)

    def __getitem__(self, replica: int) -> int:
        return sum(self._cells[replica :: self._replicas])

    def add(self, replica: int, rank: int, count: int) -> None:
        self._cells[rank * self._replicas + replica] += count


class Router:
    def __init__(self, cache_tokens: list[int], ranks: int, round_robin: bool) -> None:
        """`cache_tokens` is what each replica's prefix cache holds."""
        self.open = Tally(len(cache_tokens), ranks)  # sequences
        self.routed = Tally(len(cache_tokens), ranks)
        self.prefixes = list(map(HeldPrefixes, cache_tokens))
        self._round_robin = round_robin
        self._turn = 0

    def choose(self, request: Request, living: list[int]) -> int:
        self._turn += 1
        first = self._turn % len(living)
        if self._round_robin:
            return living[first]
        loads = {replica: self.open[replica] for replica in living[first:] + living[:first]}
        # Holding a whole prompt is worth this many open sequences: about the gap that chance alone opens
        # between equal replicas. Past it the prompt goes elsewhere, so a popular prefix spreads.
        worth = 2 * sqrt(1 + min(loads.values()))
        keys = prefix_keys(request)

        def cost(replica: int) -> float:
            share = self.prefixes[replica].count(keys) * CHUNK / (len(request.prompt) + 1)
            return loads[replica] - worth * share

        chosen = min(loads, key=cost)
        self.prefixes[chosen].add(keys)
        return chosen


@dataclass(frozen=True)
class ReplicaLinks:
    links: list[Link]
    router: Router

    @property
    def folder(self) -> str:
        """For files that the front ends share."""
        return self.links[0].folder
