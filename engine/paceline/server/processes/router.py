"""Chooses a data-parallel replica for each request, by its load and the prefixes that it has cached.

The front ends share the tables in memory. Writes take no lock: a lost one costs at worst a prefix hit.
"""

import mmap
from dataclasses import dataclass
from math import sqrt

from paceline.ipc.link import Link
from paceline.messages import Request

CHUNK = 32  # prompts are hashed in chunks of this many tokens
_MAX_SLOTS = 2**20


def _shared_integers(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, count * 8)).cast("q")


def prefix_keys(request: Request) -> list[int]:
    """Hash the prompt up to each full chunk, together with its cache salt, adapter and media."""
    media: dict[int, int] = {}
    for each in request.media:
        media[each.start // CHUNK] = hash((media.get(each.start // CHUNK), each.key))
    key, keys = hash((request.cache_salt, request.adapter)), []
    for index, chunk in enumerate(zip(*[iter(request.prompt)] * CHUNK, strict=False)):
        keys.append(key := hash((key, chunk, media.get(index))))
    return keys


class PrefixCacheEstimate:
    """Estimates one replica's prefix cache: a chunk stays until a full cache of new ones has followed it."""

    def __init__(self, cache_tokens: int) -> None:
        self._capacity = cache_tokens // CHUNK
        slots = min(16 * self._capacity + 1, _MAX_SLOTS)
        self._keys, self._expiries = _shared_integers(slots), _shared_integers(slots)
        self._clock = _shared_integers(1)  # counts new chunks

    def count(self, keys: list[int]) -> int:
        """Return how many of a prompt's chunks are cached."""
        # Search from the end, since a collision may have overwritten an earlier chunk's slot.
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

    def clear(self) -> None:
        self._clock[0] += self._capacity


class ReplicaCounter:
    """A count for each replica. Every front end writes its own row, so no update is lost."""

    def __init__(self, num_replicas: int, num_clients: int) -> None:
        self._num_replicas = num_replicas
        self._cells = _shared_integers(num_replicas * num_clients)

    def __getitem__(self, replica: int) -> int:
        return sum(self._cells[replica :: self._num_replicas])

    def add(self, replica: int, client_index: int, count: int) -> None:
        self._cells[client_index * self._num_replicas + replica] += count


class Router:
    def __init__(self, cache_tokens: list[int], num_clients: int, round_robin: bool) -> None:
        """`cache_tokens` is what each replica's prefix cache holds."""
        self.open = ReplicaCounter(len(cache_tokens), num_clients)  # sequences that have not finished
        self.routed = ReplicaCounter(len(cache_tokens), num_clients)
        self.prefixes = list(map(PrefixCacheEstimate, cache_tokens))
        self._round_robin = round_robin
        self._turn = 0

    def choose(self, request: Request, alive: list[int]) -> int:
        self._turn += 1
        first = self._turn % len(alive)
        if self._round_robin:
            return alive[first]
        loads = {replica: self.open[replica] for replica in alive[first:] + alive[:first]}
        # A fully cached prompt outweighs this many open sequences: about the difference in load that chance
        # alone makes. Past that the request goes elsewhere, so a popular prefix spreads to other replicas.
        cache_bonus = 2 * sqrt(1 + min(loads.values()))
        keys = prefix_keys(request)

        def cost(replica: int) -> float:
            share = self.prefixes[replica].count(keys) * CHUNK / (len(request.prompt) + 1)
            return loads[replica] - cache_bonus * share

        chosen = min(loads, key=cost)
        self.prefixes[chosen].add(keys)
        return chosen


@dataclass(frozen=True)
class ReplicaLinks:
    links: list[Link]
    router: Router

    @property
    def folder(self) -> str:
        """A private folder for files that the front ends share."""
        return self.links[0].folder
