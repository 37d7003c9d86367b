"""A front end's client for several data-parallel replicas, with the interface of `EngineClient`."""

import asyncio
from collections.abc import Awaitable, Iterable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from paceline.frontend.output_processor import Sequence, SequenceObserver
from paceline.ipc.client import EngineClient, EngineDeadError, Generation
from paceline.ipc.protocol import ControlMethod, UtilityMethod
from paceline.server.processes.router import ReplicaCounter, ReplicaLinks


class ReplicaClient:
    def __init__(
        self, replicas: ReplicaLinks, client_index: int, observer: SequenceObserver, stream_interval: int
    ) -> None:
        self._router, self._client_index = replicas.router, client_index
        self.clients = [
            EngineClient(
                link,
                client_index,
                _LoadObserver(observer, self._router.open, replica, client_index),
                stream_interval,
            )
            for replica, link in enumerate(replicas.links)
        ]

    @property
    def dead(self) -> bool:
        return all(client.dead for client in self.clients)

    def start(self, sequences: list[Sequence], streaming: bool) -> Generation:
        """Send all of a call's sequences to the replica that suits the first."""
        replica = self._router.choose(sequences[0].request, self._alive())
        generation = self.clients[replica].start(sequences, streaming)
        self._router.routed.add(replica, self._client_index, len(sequences))
        return generation

    async def call(self, method: UtilityMethod, *arguments: Any) -> Any:
        """Call every replica that is alive. Sum their statistics, or else return the first one's result."""
        alive = self._alive()
        calls = []
        for replica in alive:
            if method == "stop_profile" and replica != alive[0]:  # each writes a trace of its own
                path = Path(arguments[0]).with_suffix(f".{replica}.json")
                calls.append(self.clients[replica].call(method, str(path)))
            else:
                calls.append(self.clients[replica].call(method, *arguments))
        results = await _gather(calls)
        if method == "reset_prefix_cache":
            self._forget_prefixes()
        return _sum_stats(results) if method == "stats" else results[0]

    async def control(self, method: ControlMethod, *arguments: Any) -> Any:
        """Call every replica that is alive, and return the first one's result, or a sum of aborts."""
        results = await _gather([self.clients[each].control(method, *arguments) for each in self._alive()])
        if method in ("sleep", "start_weight_update", "update_from_checkpoint"):
            self._forget_prefixes()
        return sum(results) if method == "abort_all" else results[0]

    async def join_trainer(self, init_info: dict[str, Any], workers_each: int) -> None:
        """Give each living replica's workers the ranks that follow those of the one before it."""
        await _gather(
            [
                self.clients[replica].control(
                    "init_weight_transfer_engine",
                    init_info | {"rank_offset": init_info["rank_offset"] + place * workers_each},
                )
                for place, replica in enumerate(self._alive())
            ]
        )

    @property
    def num_alive(self) -> int:
        return len(self._alive())

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def health(self) -> str:
        return f"{len(self._alive())} of {len(self.clients)} replicas are running.\n"

    def metrics_page(self) -> str:
        """Return the replicas' own metrics, in Prometheus's text format."""
        is_up, lines = [int(not client.dead) for client in self.clients], []
        for name, kind, text, values in (
            ("up", "gauge", "Whether the replica is running.", is_up),
            ("open_sequences", "gauge", "The replica's unfinished sequences.", self._router.open),
            ("sequences_total", "counter", "Sequences routed to the replica.", self._router.routed),
        ):
            name = f"paceline:replica_{name}"
            lines += [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"]
            lines += [f'{name}{{replica="{replica}"}} {values[replica]}\n' for replica in range(len(is_up))]
        return "".join(lines)

    def _forget_prefixes(self) -> None:
        for prefixes in self._router.prefixes:
            prefixes.clear()

    def _alive(self) -> list[int]:
        if self.dead:
            raise EngineDeadError
        return [replica for replica, client in enumerate(self.clients) if not client.dead]


class _LoadObserver(SequenceObserver):
    """Counts one replica's open sequences for the router, and passes every event on to `observer`."""

    def __init__(
        self, observer: SequenceObserver, counter: ReplicaCounter, replica: int, client_index: int
    ) -> None:
        self._observer = observer
        self._add_load = partial(counter.add, replica, client_index)

    def opened(self, sequence: Sequence) -> None:
        self._add_load(1)
        self._observer.opened(sequence)

    def started(self, sequence: Sequence) -> None:
        self._observer.started(sequence)

    def stepped(self, now: float, previous_times: list[float]) -> None:
        self._observer.stepped(now, previous_times)

    def closed(self, sequence: Sequence) -> None:
        self._add_load(-1)
        self._observer.closed(sequence)


async def _gather(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Wait for every replica, and raise the first error. One that has died counts only if all have."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    results = [outcome for outcome in outcomes if not isinstance(outcome, EngineDeadError)] or outcomes
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _sum_stats(values: list[Any]) -> Any:
    """Add up numbers, or lists or mappings of numbers element by element."""
    if isinstance(values[0], dict):
        return {name: _sum_stats([each[name] for each in values]) for name in values[0]}
    if isinstance(values[0], list):
        return list(map(sum, zip_longest(*values, fillvalue=0)))
    return sum(values)
