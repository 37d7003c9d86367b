"""A front end's end of the link to an engine core, for asyncio."""

import asyncio
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import zmq

from paceline.frontend.output_processor import OutputProcessor, Sequence, SequenceObserver
from paceline.frontend.outputs import GenerationError
from paceline.frontend.params import RequestError
from paceline.ipc.link import ENGINE, Link
from paceline.ipc.protocol import (
    Abort,
    Add,
    ControlCall,
    ControlMethod,
    Step,
    ToClient,
    ToEngine,
    UtilityCall,
    UtilityMethod,
    UtilityResult,
)
from paceline.messages import Adapter, Refusal, StepOutput

# The SDKs retry both, and a retry gets the adapter that has the name by then.
_REFUSAL_STATUSES: dict[Refusal, int] = {"not_serving": 503, "adapter_changed": 409}

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class EngineDeadError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("The engine has stopped. Its log says why.")


class EngineClient:
    """Sends requests to one engine core, and hands each step's output to their sequences.

    It works on one event loop at a time: the one that made it, or the last to call `attach`.
    """

    def __init__(
        self,
        link: Link,
        client_index: int = 0,
        observer: SequenceObserver | None = None,
        stream_interval: int = 1,
    ) -> None:
        self.dead = False
        self.refused = WeakKeyDictionary[Sequence, Refusal]()
        self.stream_interval = stream_interval
        self._client_index = client_index
        self._observer = observer
        self._sentinel = link.sentinel
        self._pending_calls: dict[int, asyncio.Future[UtilityResult]] = {}  # by call id
        self._call_ids = count()
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToClient).decode
        self._context = zmq.Context()
        self._inbox = link.bind_inbox(self._context, client_index)
        self._outbox = link.connect_to_inbox(self._context, ENGINE)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self.attach()

    def attach(self) -> None:
        """Start receiving on the running event loop."""
        self._event_loop = asyncio.get_running_loop()
        self.sequences = OutputProcessor(self._send_abort, self._observer, event_loop=self._event_loop)
        self._event_loop.add_reader(self._inbox.fileno(), self._receive)
        if self._sentinel is not None:
            self._event_loop.add_reader(self._sentinel, self._on_engine_exit)
        self._receive()  # ZeroMQ signals a new message only after the socket has been found empty

    def detach(self) -> None:
        """Stop receiving, so that another event loop can attach. No request may be open."""
        if event_loop := self._event_loop:
            self._event_loop = None
            event_loop.remove_reader(self._inbox.fileno())
            if self._sentinel is not None:
                event_loop.remove_reader(self._sentinel)

    def start(self, sequences: list[Sequence], streaming: bool) -> "Generation":
        """Send the sequences of one API call to the engine."""
        self.check_alive()
        generation = Generation(self, sequences, streaming)
        message = self._encode(Add.of([sequence.request for sequence in sequences], self._client_index))
        for sequence in sequences:  # first, since their queue time starts here
            self.sequences.add(sequence)
        self._outbox.send(message, copy=False)
        return generation

    async def call(self, method: UtilityMethod, *arguments: str | Adapter) -> Any:
        """Call a method of the engine core between two steps, and return its result."""
        return await self._call(UtilityCall(self._client_index, next(self._call_ids), method, [*arguments]))

    async def control(self, method: ControlMethod, *arguments: Any) -> Any:
        """Call a method of the engine's `EngineControl`, and return its result once it has taken effect."""
        return await self._call(ControlCall(self._client_index, next(self._call_ids), method, [*arguments]))

    def close(self) -> None:
        """Close the sockets. Whoever waits for the engine gets an `EngineDeadError`."""
        if self.dead:
            return
        for sequence in list(self.sequences.values()):
            self.sequences.abort(sequence)
        self.dead = True
        for call_id in list(self._pending_calls):
            self._finish_call(UtilityResult(call_id))
        self.detach()
        self._context.destroy()

    def check_alive(self) -> None:
        if self.dead:
            raise EngineDeadError

    def _on_engine_exit(self) -> None:
        """Fail the open sequences, which `close` alone would count as aborted."""
        self.sequences.deliver(StepOutput(errors=dict.fromkeys(self.sequences, str(EngineDeadError()))))
        self.close()

    async def _call(self, call: UtilityCall | ControlCall) -> Any:
        self.check_alive()
        self._send(call)
        future = self._pending_calls[call.call_id] = asyncio.get_running_loop().create_future()
        reply = await future
        self.check_alive()
        if reply.error is not None:
            status = 400 if reply.is_bad_input else 409
            raise RequestError(f"{call.method} failed: {reply.error}", status=status)
        return reply.result

    def _send(self, command: ToEngine) -> None:
        self._outbox.send(self._encode(command), copy=False)  # media come to many megabytes

    def _send_abort(self, request_id: int) -> None:
        self._send(Abort(self._client_index, request_id))

    def _receive(self) -> None:
        while self._inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            message = self._decode(self._inbox.recv())
            if isinstance(message, Step):
                self._note_refusals(message.output)
                self.sequences.deliver(message.output)
            else:
                self._finish_call(message)

    def _note_refusals(self, output: StepOutput) -> None:
        for request_id, refusal in output.refused.items():
            if sequence := self.sequences.get(request_id):
                self.refused[sequence] = refusal

    def _finish_call(self, reply: UtilityResult) -> None:
        future = self._pending_calls.pop(reply.call_id)
        if not future.cancelled():
            future.set_result(reply)


class Generation:
    """The running sequences of one API call. `async for` yields those that have changed since the last turn.

    Tokens wait in their sequences, so a reader that falls behind holds no more than its own output.
    If one sequence fails, the others are aborted and the iteration raises `GenerationError`. If the engine
    refuses them, as it does while asleep, it raises a `RequestError`.
    """

    def __init__(self, client: EngineClient, sequences: list[Sequence], streaming: bool) -> None:
        self._client = client
        self._sequences = sequences
        self._num_unfinished = len(sequences)
        self._updated: dict[Sequence, None] = {}  # an ordered set
        self._num_reported_tokens: dict[Sequence, int] = {}
        self._error: str | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._create_future = asyncio.get_running_loop().create_future
        on_token = self._report if client.stream_interval == 1 else self._report_at_intervals
        for sequence in sequences:
            sequence.on_token = on_token if streaming else None
            sequence.on_finish = self._report_finish

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> dict[Sequence, None]:
        if not self._updated:
            if not self._num_unfinished:
                raise StopAsyncIteration
            self._waiter = self._create_future()
            await self._waiter
        if self._client.dead:
            raise EngineDeadError
        if self._error is not None:
            self.abort()
            if refusal := next(filter(None, map(self._client.refused.get, self._sequences)), None):
                raise RequestError(self._error, status=_REFUSAL_STATUSES[refusal])
            raise GenerationError(self._error)
        updated, self._updated = self._updated, {}
        return updated

    def abort(self) -> None:
        for sequence in self._sequences:
            self._client.sequences.abort(sequence)

    def _report(self, sequence: Sequence) -> None:
        self._updated[sequence] = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _report_at_intervals(self, sequence: Sequence) -> None:
        """Report a sequence's first token at once, and later ones `stream_interval` at a time."""
        reported = self._num_reported_tokens.get(sequence)
        if reported is None or len(sequence.token_ids) - reported >= self._client.stream_interval:
            self._num_reported_tokens[sequence] = len(sequence.token_ids)
            self._report(sequence)

    def _report_finish(self, sequence: Sequence) -> None:
        self._num_unfinished -= 1
        if sequence.finish_reason == "error" and self._error is None:
            self._error = sequence.error
        self._report(sequence)
