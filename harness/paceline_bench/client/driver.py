"""The timed part of a pass: writes prebuilt requests on schedule, and stores (time, bytes)."""

import asyncio
import ssl
import tempfile
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import nan
from time import monotonic, sleep
from typing import NamedTuple, cast

import httptools

HELD_BYTES = 64 << 20
"""Replies beyond this wait on disk for the end of the pass."""
STALE_S = 0.25
"""A reused connection that closes this soon, in silence, was already closing when we wrote to it."""
GIVE_UP_TIMEOUTS = 3
"""After this many time limits with no reply, the server is not coming back."""


class Call(NamedTuple):
    data: bytes
    due: float
    """Seconds after the start, or after the previous reply if `follows`."""
    follows: bool = False
    """The next turn of the previous call's conversation, whose slot it keeps."""
    keep_text: bool = False
    most_bytes: int = 1 << 20
    """A reply that is longer has run away, and would fill the memory before its time limit."""


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    tls: bool
    timeout_s: float


class Exchange:
    """One call and what came back. It is also the HTTP parser's callback object."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.next_turn: Exchange | None = None
        self.due = self.ready = self.taken = self.sent = self.ended = nan
        self.status = self.received = 0
        self.complete = False
        self.failure: tuple[str, str] | None = None
        self.body = bytearray()
        self.spilled_at: int | None = None
        # The body was `sizes[i]` bytes long at `stamps[i]`.
        self.stamps, self.sizes = array("d"), array("Q")
        self.on_body = self.body.extend

    def on_message_complete(self) -> None:
        self.complete = True


class Connection(asyncio.Protocol):
    def __init__(self, driver: "Driver") -> None:
        self.driver = driver
        self.exchange: Exchange | None = None
        self.reused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.parser = httptools.HttpResponseParser(exchange)
        limit = self.driver.target.timeout_s
        self.timer = self.driver.loop.call_later(limit, self.end, ("timeout", f"no end after {limit:g} s"))
        exchange.sent = monotonic()
        self.transport.write(exchange.call.data)

    def data_received(self, data: bytes) -> None:
        now = monotonic()
        if (exchange := self.exchange) is None:
            return self.transport.abort()
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self.end(("malformed", f"not HTTP: {error}"))
        exchange.stamps.append(now)
        exchange.sizes.append(len(exchange.body))
        exchange.received += len(data)
        if exchange.complete:
            self.end()
        elif exchange.received > exchange.call.most_bytes:
            self.end(("too_long", f"no end after {exchange.call.most_bytes >> 20} MiB"))

    def connection_lost(self, error: Exception | None) -> None:
        if (exchange := self.exchange) is None:
            return
        if exchange.stamps:
            self.end()
        elif self.reused and monotonic() - exchange.sent < STALE_S:
            self.exchange = None
            self.timer.cancel()
            self.driver.connect_for(exchange)
        else:
            self.end(("disconnected", "the server closed the connection with no reply"))

    def end(self, failure: tuple[str, str] | None = None) -> None:
        exchange, self.exchange = cast(Exchange, self.exchange), None
        self.timer.cancel()
        exchange.status = self.parser.get_status_code()
        if exchange.complete and not self.transport.is_closing():
            self.reused = True
            self.driver.idle.append(self)
        else:
            self.transport.abort()
        self.driver.finish(exchange, failure)


class Driver:
    def __init__(self, target: Target, calls: list[Call], concurrency: int | None) -> None:
        self.target, self.loop = target, asyncio.get_running_loop()
        self.tls = ssl.create_default_context() if target.tls else None
        self.exchanges = [Exchange(call) for call in calls]
        for earlier, later in zip(self.exchanges, self.exchanges[1:], strict=False):
            earlier.next_turn = later if later.call.follows else None
        self.scheduled = deque(exchange for exchange in self.exchanges if not exchange.call.follows)
        self.waiting: deque[Exchange] = deque()
        self.idle: list[Connection] = []
        self.connecting: set[asyncio.Task[None]] = set()
        self.free_slots = concurrency or len(calls)
        self.finished = self.held_bytes = 0
        self.spill = tempfile.TemporaryFile()  # noqa: SIM115
        self.done = self.loop.create_future()
        # A full disk in a callback must end the pass, not hang it.
        self.loop.set_exception_handler(lambda _, context: self.fail(context))

    def fail(self, context: dict[str, object]) -> None:
        if not self.done.done():
            self.done.set_exception(OSError(f"the load client failed: {context.get('exception', context)}"))

    async def open(self) -> Connection:
        target = self.target
        opening = self.loop.create_connection(
            lambda: Connection(self), target.host, target.port, ssl=self.tls
        )
        return (await asyncio.wait_for(opening, target.timeout_s))[1]

    async def connect_ahead(self) -> None:
        """Opens, before the clock starts, the connections that the first instant needs."""
        count = min(self.free_slots, sum(exchange.call.due == 0 for exchange in self.scheduled))
        opening = [self.loop.create_task(self.open()) for _ in range(max(1, count))]
        await asyncio.wait(opening, timeout=2)
        self.idle = [task.result() for task in opening if not task.cancel() and not task.exception()]
        for connection in self.idle:
            connection.reused = True

    async def run(self, start: float, on_progress: Callable[[int], None]) -> None:
        self.start = self.last_reply = start
        sleep(max(0, start - monotonic()))  # Finer than the loop's timers.
        self.release_due()
        while not self.done.done():
            await asyncio.wait([self.done], timeout=0.25)
            on_progress(self.finished)
        for connection in self.idle:
            connection.transport.abort()
        self.done.result()

    def release_due(self) -> None:
        now = monotonic()
        while self.scheduled and (due := self.start + self.scheduled[0].call.due) <= now:
            exchange = self.scheduled.popleft()
            exchange.due = due
            if self.free_slots:
                self.free_slots -= 1
                self.take(exchange, ready=due)
            else:
                self.waiting.append(exchange)
        if self.scheduled:
            # The loop's timers count whole milliseconds, and a zero would spin.
            self.loop.call_later(max(due - monotonic(), 0.001), self.release_due)

    def take(self, exchange: Exchange, ready: float) -> None:
        exchange.ready, exchange.taken = ready, max(ready, monotonic())
        while self.idle:
            if not (connection := self.idle.pop()).transport.is_closing():
                return connection.send(exchange)
        self.connect_for(exchange)

    def connect_for(self, exchange: Exchange) -> None:
        async def connect() -> None:
            try:
                connection = await self.open()
            except OSError as error:
                self.finish(exchange, ("connect", str(error) or "timed out"))
            else:
                connection.send(exchange)

        task = self.loop.create_task(connect())
        self.connecting.add(task)
        task.add_done_callback(self.connecting.discard)

    def finish(self, exchange: Exchange, failure: tuple[str, str] | None) -> None:
        exchange.ended = now = monotonic()
        exchange.failure = failure
        self.finished += 1
        if not failure:
            self.last_reply = now
        else:
            exchange.body.clear()
            del exchange.stamps[:], exchange.sizes[:]
            if exchange.taken - self.last_reply > (GIVE_UP_TIMEOUTS - 1) * self.target.timeout_s:
                self.give_up_waiting(exchange)
        if turn := exchange.next_turn:
            turn.due = now + turn.call.due
            self.loop.call_later(turn.call.due, self.take, turn, turn.due)
        elif self.waiting:
            self.take(self.waiting.popleft(), ready=now)
        else:
            self.free_slots += 1
        self.hold(exchange)
        if self.finished == len(self.exchanges):
            self.done.set_result(None)

    def give_up_waiting(self, failed: Exchange) -> None:
        for exchange in (failed.next_turn, *self.waiting):
            while exchange:
                exchange.failure = ("not_sent", "the server had stopped answering")
                self.finished += 1
                exchange = exchange.next_turn
        failed.next_turn = None
        self.waiting.clear()

    def hold(self, exchange: Exchange) -> None:
        self.held_bytes += len(exchange.body)
        if self.held_bytes > HELD_BYTES and exchange.body:
            exchange.spilled_at = self.spill.tell()
            self.spill.write(exchange.body)
            exchange.body.clear()

    def body_of(self, exchange: Exchange) -> bytes:
        """Hands a reply over, and forgets it."""
        if exchange.spilled_at is not None:
            self.spill.seek(exchange.spilled_at)
            return self.spill.read(exchange.sizes[-1])
        body = bytes(exchange.body)
        exchange.body.clear()
        return body
