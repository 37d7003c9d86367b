"""The timed part of a pass. It writes prebuilt requests on schedule, and stores each read with its time.

Nothing is parsed here beyond HTTP's framing, so that the client adds as little delay as it can.
"""

import asyncio
import ssl
import tempfile
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import inf, nan
from time import monotonic, sleep
from typing import NamedTuple, cast

import httptools

HELD_BYTES = 64 << 20
"""Finished responses beyond this are spilled to disk until the pass ends."""
STALE_CONNECTION_S = 0.25
"""A reused connection that closes this soon, with no response, was already closing when we wrote to it."""
GIVE_UP_TIMEOUTS = 3
"""After this many timeouts in a row with no response, the remaining requests are not sent."""
TIME_WAS_UP = ("time_was_up", "the pass ended before its turn")
"""The outcome of a call that a pass of fixed duration had no need of. It is no failure of the server."""


class Call(NamedTuple):
    """One HTTP request, encoded to the last byte, and when to send it."""

    data: bytes
    due: float
    """Seconds after the start of the pass or, if it `follows`, after the last reply that it waits for."""
    follows: bool = False
    """It belongs to the previous call's session. A session holds one concurrency slot until it ends."""
    after: tuple[int, ...] = ()
    """The calls whose replies it waits for, by their places in its session."""
    needs_slot: bool = True
    keep_text: bool = False
    max_response_bytes: int = 1 << 20
    """A longer response fails: one that never ends could fill the memory before its timeout."""


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    tls: bool
    timeout_s: float


class Pacing(NamedTuple):
    """How many sessions may run at once, and for how long."""

    concurrency: int | None = None
    stop_s: float = inf
    """No turn begins later than this after the start. Replies that are under way are read to their end."""
    stagger_s: float = 0
    """The slots open one by one over this time, so that the sessions do not move in step."""


class Exchange:
    """One call and its response. It is also the object that the HTTP parser calls back."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.session: Session
        self.dependents: list[Exchange] = []
        """The exchanges that wait for this one's reply."""
        self.num_awaited = len(call.after)
        # These times are those of `results.request_columns.Requests`.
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


class Session:
    """The exchanges that share a concurrency slot. A single request is a session of one turn."""

    def __init__(self, exchanges: list[Exchange]) -> None:
        self.exchanges, self.first, self.num_unfinished = exchanges, exchanges[0], len(exchanges)
        for exchange in exchanges:
            exchange.session = self
            for place in exchange.call.after:
                exchanges[place].dependents.append(exchange)


class Connection(asyncio.Protocol):
    """A keep-alive HTTP/1.1 connection, which carries one exchange at a time."""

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
        elif exchange.received > exchange.call.max_response_bytes:
            self.end(("too_long", f"no end after {exchange.call.max_response_bytes >> 20} MiB"))

    def connection_lost(self, error: Exception | None) -> None:
        if (exchange := self.exchange) is None:
            return
        if exchange.stamps:
            self.end()
        elif self.reused and monotonic() - exchange.sent < STALE_CONNECTION_S:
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
    """Sends the calls of one pass. A session starts when it is due and a concurrency slot is free."""

    def __init__(self, target: Target, calls: list[Call], pacing: Pacing) -> None:
        self.target, self.pacing, self.loop = target, pacing, asyncio.get_running_loop()
        self.tls = ssl.create_default_context() if target.tls else None
        self.exchanges = [Exchange(call) for call in calls]
        starts = [index for index, call in enumerate(calls) if not call.follows]
        sessions = (Session(self.exchanges[start:end]) for start, end in pairwise([*starts, len(calls)]))
        self.scheduled = deque(sorted(sessions, key=lambda session: session.first.call.due))
        self.waiting: deque[Session] = deque()
        self.idle: list[Connection] = []
        self.connecting: set[asyncio.Task[None]] = set()
        self.num_slots = pacing.concurrency or len(calls)
        self.free_slots = 1 if pacing.stagger_s else self.num_slots
        self.time_is_up = False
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
        """Before the clock starts, open a connection for each session that is due at once."""
        count = min(self.num_slots, sum(session.first.call.due == 0 for session in self.scheduled))
        opening = [self.loop.create_task(self.open()) for _ in range(max(1, count))]
        await asyncio.wait(opening, timeout=2)
        self.idle = [task.result() for task in opening if not task.cancel() and not task.exception()]
        for connection in self.idle:
            connection.reused = True

    async def run(self, start: float, on_progress: Callable[[int], None]) -> None:
        self.start = self.last_reply = start
        sleep(max(0, start - monotonic()))  # Finer than the loop's timers.
        self.release_due()
        for slot in range(1, self.num_slots) if self.pacing.stagger_s else ():
            self.loop.call_later(self.pacing.stagger_s * slot / self.num_slots, self.release_slot)
        while not self.done.done():
            await asyncio.wait([self.done], timeout=0.25)
            on_progress(self.finished)
        for connection in self.idle:
            connection.transport.abort()
        self.done.result()

    def release_due(self) -> None:
        """Begin or queue every session that is due, and set a timer for the next."""
        now = monotonic()
        while self.scheduled and (due := self.start + self.scheduled[0].first.call.due) <= now:
            session = self.scheduled.popleft()
            session.first.due = due
            if not session.first.call.needs_slot:
                self.begin(session, ready=due)
            elif self.free_slots:
                self.free_slots -= 1
                self.begin(session, ready=due)
            else:
                self.waiting.append(session)
        if self.scheduled:
            # The loop's timers count whole milliseconds, and a zero would spin.
            self.loop.call_later(max(due - monotonic(), 0.001), self.release_due)

    def release_slot(self) -> None:
        """Hand a slot to the session that has waited longest."""
        now = monotonic()
        if self.time_is_up or now - self.start >= self.pacing.stop_s:
            # A closed loop's sessions, all due at 0, are only a supply. Those with an arrival time are owed.
            while self.waiting and not self.waiting[0].first.call.due:
                self.abandon(self.waiting.popleft().exchanges, TIME_WAS_UP)
        if self.waiting:
            self.begin(self.waiting.popleft(), ready=now)
        else:
            self.free_slots += 1

    def begin(self, session: Session, ready: float) -> None:
        self.dispatch(session.first, ready)
        for exchange in session.exchanges[1:]:
            if not exchange.call.after:
                self.pause_before(exchange, ready)

    def pause_before(self, turn: Exchange, now: float) -> None:
        """Send a later turn of a session once its pause has passed."""
        turn.due, stop = now + turn.call.due, self.start + self.pacing.stop_s
        if turn.due >= stop:  # Its session keeps the slot until then, or the load would rise.
            self.loop.call_later(max(0, stop - now), self.stop_at, turn)
        elif turn.call.due:
            self.loop.call_later(turn.call.due, self.dispatch, turn, turn.due)
        else:
            self.dispatch(turn, turn.due)

    def stop_at(self, turn: Exchange) -> None:
        self.time_is_up = True
        self.abandon([turn], TIME_WAS_UP)
        self.end_if_finished(turn.session)

    def dispatch(self, exchange: Exchange, ready: float) -> None:
        """Send a call that has had its slot since `ready`, on an idle connection or a new one."""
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
        """Record the end of an exchange, and go on with its session or with a waiting one."""
        exchange.ended = now = monotonic()
        exchange.failure = failure
        self.count_finished(exchange)
        if not failure:
            self.last_reply = now
        else:
            exchange.body.clear()
            del exchange.stamps[:], exchange.sizes[:]
            if exchange.taken - self.last_reply > (GIVE_UP_TIMEOUTS - 1) * self.target.timeout_s:
                waiting = [each for session in self.waiting for each in session.exchanges]
                self.waiting.clear()
                self.abandon(exchange.dependents + waiting, ("not_sent", "the server had stopped answering"))
        for turn in exchange.dependents:
            turn.num_awaited -= 1
            if not turn.num_awaited and not turn.failure:
                self.pause_before(turn, now)
        self.end_if_finished(exchange.session)
        self.spill_if_full(exchange)

    def abandon(self, exchanges: list[Exchange], cause: tuple[str, str]) -> None:
        """Give up exchanges that have not been sent, and all that wait for them."""
        pending = list(exchanges)
        while pending:
            if not (exchange := pending.pop()).failure:
                exchange.failure = cause
                self.count_finished(exchange)
                pending += exchange.dependents

    def count_finished(self, exchange: Exchange) -> None:
        exchange.session.num_unfinished -= 1
        self.finished += 1
        if self.finished == len(self.exchanges):
            self.done.set_result(None)

    def end_if_finished(self, session: Session) -> None:
        if not session.num_unfinished and session.first.call.needs_slot:
            self.release_slot()

    def spill_if_full(self, exchange: Exchange) -> None:
        self.held_bytes += len(exchange.body)
        if self.held_bytes > HELD_BYTES and exchange.body:
            exchange.spilled_at = self.spill.tell()
            self.spill.write(exchange.body)
            exchange.body.clear()

    def body_of(self, exchange: Exchange) -> bytes:
        """Return a response's body, and release the memory that held it."""
        if exchange.spilled_at is not None:
            self.spill.seek(exchange.spilled_at)
            return self.spill.read(exchange.sizes[-1])
        body = bytes(exchange.body)
        exchange.body.clear()
        return body
