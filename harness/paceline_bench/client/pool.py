"""Shards a pass over the client's worker processes, which are kept for the whole run."""

import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self, cast

from paceline_bench.client.driver import Call, Pacing, Target
from paceline_bench.client.replies import Reader
from paceline_bench.client.worker import ClientCost, Job, Outcome
from paceline_bench.errors import BadInput

_WORKER = "import sys; from paceline_bench.client.worker import serve; serve(sys.argv[1])"
_SPARE_FILES = 64


def check_open_files(connections: int) -> None:
    """Raise `BadInput` if one process may not open this many connections."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and connections + _SPARE_FILES > limit:
        raise BadInput(
            f"{connections} requests at once need more open files than the limit of {limit}: "
            "raise it with `ulimit -Hn`, or set a lower concurrency"
        )


def shard(calls: list[Call], num_shards: int) -> list[list[int]]:
    """Return the indices of the calls in each shard, round-robin. A session stays in one shard."""
    shards: list[list[int]] = [[] for _ in range(num_shards)]
    session = -1
    for index, call in enumerate(calls):
        session += not call.follows
        shards[session % num_shards].append(index)
    return [indices for indices in shards if indices]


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
        pacing: Pacing,
        processes: int = 1,
        on_progress: Callable[[int], None] = lambda finished: None,
        on_timing: Callable[[bool], None] = lambda timing: None,
    ) -> tuple[list[Outcome], list[ClientCost]]:
        """Send one pass, and return each call's outcome and what the pass cost each process.

        `on_timing` is called with True just before the clock starts, and with False once it has stopped.
        """
        concurrency = pacing.concurrency
        shards = shard(calls, min(processes, concurrency or processes))
        self._grow(len(shards))
        links = self.links[: len(shards)]
        for number, (link, indices) in enumerate(zip(links, shards, strict=True)):
            slots = concurrency and len(range(number, concurrency, len(shards)))
            share = pacing._replace(concurrency=slots)
            link.send(Job(target, reader, [calls[index] for index in indices], share))
        for link in links:
            _receive(link)
        on_timing(True)
        start = time.monotonic() + 0.002 * len(links)
        for link in links:
            link.send(start)
        costs = _wait_for_pass(links, on_progress)
        on_timing(False)
        for link in links:
            link.send("parse")
        by_index: dict[int, Outcome] = {}
        for link, indices in zip(links, shards, strict=True):
            by_index.update(zip(indices, _receive(link), strict=True))
        return [by_index[index] for index in range(len(calls))], costs


def _wait_for_pass(links: list[Connection], on_progress: Callable[[int], None]) -> list[ClientCost]:
    """Relay the workers' progress until each has sent its `ClientCost`, which marks the end of its shard."""
    finished = dict.fromkeys(links, 0)
    costs: dict[Connection, ClientCost] = {}
    while timing := [link for link in links if link not in costs]:
        for link in cast(list[Connection], wait(timing)):
            if isinstance(message := _receive(link), ClientCost):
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
