"""Spreads a pass over client processes, which are kept for the whole run."""

import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self, cast

from paceline_bench.client.driver import Call, Target
from paceline_bench.client.replies import Reader
from paceline_bench.client.worker import Cost, Job, Outcome
from paceline_bench.errors import BadInput

_WORKER = "import sys; from paceline_bench.client.worker import serve; serve(sys.argv[1])"
_SPARE_FILES = 64


def check_open_files(connections: int) -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and connections + _SPARE_FILES > limit:
        raise BadInput(
            f"{connections} requests at once need more open files than the limit of {limit}: "
            "raise it with `ulimit -Hn`, or set a lower concurrency"
        )


def shard(calls: list[Call], hands: int) -> list[list[int]]:
    """The indices that each process sends. A conversation stays in one process."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    hand = -1
    for index, call in enumerate(calls):
        hand += not call.follows
        dealt[hand % hands].append(index)
    return [indices for indices in dealt if indices]


class ClientPool:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.links: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process, link in zip(self.processes, self.links, strict=True):
            process.kill()
            process.wait()
            link.close()
        self.processes, self.links = [], []

    def _grow(self, count: int) -> None:
        while len(self.links) < count:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-c", _WORKER, str(theirs.fileno())]
                self.processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0))
            self.links.append(Connection(ours.detach()))

    def send(
        self,
        target: Target,
        reader: Reader,
        calls: list[Call],
        concurrency: int | None = None,
        processes: int = 1,
        on_progress: Callable[[int], None] = lambda finished: None,
        on_timing: Callable[[bool], None] = lambda timing: None,
    ) -> tuple[list[Outcome], list[Cost]]:
        """One pass. `on_timing` hears when the clock starts and stops."""
        hands = shard(calls, min(processes, concurrency or processes))
        self._grow(len(hands))
        links = self.links[: len(hands)]
        for hand, (link, indices) in enumerate(zip(links, hands, strict=True)):
            slots = concurrency and len(range(hand, concurrency, len(hands)))
            link.send(Job(target, reader, [calls[index] for index in indices], slots))
        for link in links:
            _receive(link)
        on_timing(True)
        start = time.monotonic() + 0.002 * len(links)
        for link in links:
            link.send(start)
        costs = _follow(links, on_progress)
        on_timing(False)
        for link in links:
            link.send("parse")
        by_index: dict[int, Outcome] = {}
        for link, indices in zip(links, hands, strict=True):
            by_index.update(zip(indices, _receive(link), strict=True))
        return [by_index[index] for index in range(len(calls))], costs


def _follow(links: list[Connection], on_progress: Callable[[int], None]) -> list[Cost]:
    finished = dict.fromkeys(links, 0)
    costs: dict[Connection, Cost] = {}
    while timing := [link for link in links if link not in costs]:
        for link in cast(list[Connection], wait(timing)):
            if isinstance(message := _receive(link), Cost):
                costs[link] = message
            else:
                finished[link] = message
        on_progress(sum(finished.values()))
    return list(costs.values())


def _receive(link: Connection) -> Any:
    try:
        message = link.recv()
    except EOFError:
        raise OSError("a process of the load client died") from None
    if isinstance(message, OSError):
        raise message
    return message
