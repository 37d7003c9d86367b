"""A front end's end of the links to several step loops. It stands in for a `EngineClient`."""

import asyncio
from itertools import zip_longest
from pathlib import Path
from typing import Any

from paceline.frontend.output_processor import Observer, Sequence
from paceline.ipc.client import EngineClient, EngineDeadError, Generation
from paceline.ipc.protocol import Method
from paceline.server.processes.router import ReplicaLinks, Tally


class ReplicaClient:
    def __init__(self, replicas: ReplicaLinks, rank: int, observer: Observer) -> None:
        self._router, self._rank = replicas.router, rank
        self.clients = [
            EngineClient(link, rank, _Counting(observer, self._router.open, replica, rank))
            for replica, link in enumerate(replicas.links)
        ]

    @property
    def dead(self) -> bool:
        return all(client.dead for client in self.clients)

    def start(self, sequences: list[Sequence], streaming: bool) -> Generation:
        """They stay together, where the first belongs."""
        replica = self._router.choose(sequences[0].request, self._living())
        generation = self.clients[replica].start(sequences, streaming)
        self._router.routed.add(replica, self._rank, len(sequences))
        return generation

    async def call(self, method: Method, *arguments: Any) -> Any:
        """Call every living replica. Statistics are summed, and any other result is the first one's."""
        living = self._living()
        each = [arguments] * len(living)
        if method == "stop_profile":
            each[1:] = [(str(Path(arguments[0]).with_suffix(f".{replica}.json")),) for replica in living[1:]]
        calls = [self.clients[replica].call(method, *own) for replica, own in zip(living, each, strict=True)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        if method == "reset_prefix_cache":
            for prefixes in self._router.prefixes:
                prefixes.forget()
        results = [outcome for outcome in outcomes if not isinstance(outcome, EngineDeadError)] or outcomes
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return _summed(results) if method == "stats" else results[0]

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def health(self) -> str:
        return f"{len(self._living())} of {len(self.clients)} replicas are running.\n"

    def metrics_page(self) -> str:
        each, router, lines = range(len(self.clients)), self._router, []
        for name, kind, text, values in (
            ("up", "gauge", "Whether it is running.", [int(not client.dead) for client in self.clients]),
            ("open_sequences", "gauge", "Sequences that it has not finished.", router.open),
            ("sequences_total", "counter", "Sequences that went to it.", router.routed),
        ):
            name = f"paceline:replica_{name}"
            lines += [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"]
            lines += [f'{name}{{replica="{replica}"}} {values[replica]}\n' for replica in each]
        return "".join(lines)

    def _living(self) -> list[int]:
        if self.dead:
            raise EngineDeadError
        return [replica for replica, client in enumerate(self.clients) if not client.dead]


class _Counting(Observer):
    """Counts one replica's open sequences, and passes everything on."""

    def __init__(self, observer: Observer, tally: Tally, replica: int, rank: int) -> None:
        self._observer, self._tally, self._place = observer, tally, (replica, rank)

    def opened(self, sequence: Sequence) -> None:
        self._tally.add(*self._place, 1)
        self._observer.opened(sequence)

    def started(self, sequence: Sequence) -> None:
        self._observer.started(sequence)

    def stepped(self, now: float, previous_times: list[float]) -> None:
        self._observer.stepped(now, previous_times)

    def closed(self, sequence: Sequence) -> None:
        self._tally.add(*self._place, -1)
        self._observer.closed(sequence)


def _summed(values: list[Any]) -> Any:
    """The sum of numbers, or of lists or mappings of them, place by place."""
    if isinstance(values[0], dict):
        return {name: _summed([each[name] for each in values]) for name in values[0]}
    if isinstance(values[0], list):
        return list(map(sum, zip_longest(*values, fillvalue=0)))
    return sum(values)
