"""Lets any number of event loops, in any threads, use one engine core."""

import asyncio
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.ipc.client import EngineClient, EngineDeadError
from paceline.ipc.link import Link


class ClientPool:
    """Lends each event loop a client of its own for as long as it has requests open."""

    def __init__(self, link: Link, stream_interval: int) -> None:
        self._link = link
        self._stream_interval = stream_interval
        self._client_indices = itertools.count()
        self._lock = threading.RLock()  # the garbage collector may end a loan while this thread holds it
        self._lent: dict[asyncio.AbstractEventLoop, EngineClient] = {}
        self._num_borrowers = Counter[asyncio.AbstractEventLoop]()
        self._idle: list[EngineClient] = []
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[EngineClient]:
        """Yield the running event loop's client."""
        event_loop = asyncio.get_running_loop()
        with self._lock:
            if self._closed:
                raise EngineDeadError
            if event_loop not in self._lent:
                self._lent[event_loop] = self._attach_client()
            self._num_borrowers[event_loop] += 1
            client = self._lent[event_loop]
        try:
            yield client
        finally:
            with self._lock:
                self._num_borrowers[event_loop] -= 1
                if not self._num_borrowers[event_loop]:
                    del self._num_borrowers[event_loop], self._lent[event_loop]
                    self._take_back(client)

    def close(self) -> None:
        """Close the idle clients. One that is lent closes on its own event loop, at the link's sentinel."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def _attach_client(self) -> EngineClient:
        if not self._idle:
            return EngineClient(self._link, next(self._client_indices), stream_interval=self._stream_interval)
        client = self._idle.pop()
        client.attach()
        return client

    def _take_back(self, client: EngineClient) -> None:
        if self._closed or client.dead:
            client.close()
        else:
            client.detach()
            self._idle.append(client)
