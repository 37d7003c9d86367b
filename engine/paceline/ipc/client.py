"""A front end's end of the link to the step loop, for asyncio."""

import asyncio
from collections import deque
from typing import Any

import msgspec
import zmq

from paceline.frontend.output_processor import Observer, OpenSequences, Sequence
from paceline.frontend.params import RequestError
from paceline.ipc.link import Link
from paceline.ipc.protocol import Abort, Add, Answer, Call, Method, Step
from paceline.messages import Adapter

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class EngineDeadError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("The engine has stopped. Its log says why.")


class EngineClient:
    def __init__(self, link: Link, rank: int = 0, observer: Observer | None = None) -> None:
        self.dead = False
        self.sequences = OpenSequences(lambda id: self._send(Abort(id)), observer)
        self._rank, self._sentinel = rank, link.sentinel
        self._answers: deque[asyncio.Future[Answer]] = deque()
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Step | Answer).decode
        self._context = zmq.Context()
        self._inbox = link.open(self._context, zmq.PULL, rank)
        self._outbox = link.open(self._context, zmq.PUSH, "loop")
        self.events = asyncio.get_running_loop()
        self.events.add_reader(self._inbox.fileno(), self._receive)
        if self._sentinel is not None:
            self.events.add_reader(self._sentinel, self.close)
        self._receive()  # ZeroMQ signals only after it has been found empty

    def start(self, sequences: list[Sequence], streaming: bool) -> "Generation":
        self._check_alive()
        generation = Generation(self, sequences, streaming)
        self._send(Add.of([sequence.request for sequence in sequences]))
        for sequence in sequences:
            self.sequences.add(sequence)
        return generation

    async def call(self, method: Method, *arguments: str | Adapter) -> Any:
        """Run one of the step loop's methods between two steps."""
        self._check_alive()
        self._answers.append(future := self.events.create_future())
        self._send(Call(self._rank, method, list(arguments)))
        answer = await future
        self._check_alive()
        if answer.error is not None:
            raise RequestError(f"{method} failed: {answer.error}", status=409)
        return answer.result

    def close(self) -> None:
        """Fail everything that waits on the step loop."""
        if self.dead:
            return
        for sequence in list(self.sequences.values()):
            self.sequences.abort(sequence)
        self.dead = True
        while self._answers:
            self._answer(Answer())
        self.events.remove_reader(self._inbox.fileno())
        if self._sentinel is not None:
            self.events.remove_reader(self._sentinel)
        self._context.destroy()

    def _check_alive(self) -> None:
        if self.dead:
            raise EngineDeadError

    def _send(self, command: Add | Abort | Call) -> None:
        self._outbox.send(self._encode(command), copy=False)  # media come to many megabytes

    def _receive(self) -> None:
        while self._inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            message = self._decode(self._inbox.recv())
            if isinstance(message, Step):
                self.sequences.deliver(message.output)
            else:
                self._answer(message)

    def _answer(self, answer: Answer) -> None:
        if not (future := self._answers.popleft()).cancelled():
            future.set_result(answer)


class Generation:
    """The sequences of one request. Each turn of `async for` gives those with news since the last turn.

    Tokens wait in their sequences, so a reader that falls behind holds no more than its own output.
    """

    def __init__(self, client: EngineClient, sequences: list[Sequence], streaming: bool) -> None:
        self._client = client
        self._sequences = sequences
        self._unfinished = len(sequences)
        self._news: dict[Sequence, None] = {}  # an ordered set
        self._waiter: asyncio.Future[None] | None = None
        self._new_future = asyncio.get_running_loop().create_future
        for sequence in sequences:
            sequence.on_token = self._note if streaming else None
            sequence.on_finish = self._note_finish

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> dict[Sequence, None]:
        if not self._news:
            if not self._unfinished:
                raise StopAsyncIteration
            self._waiter = self._new_future()
            await self._waiter
        if self._client.dead:
            raise EngineDeadError
        news, self._news = self._news, {}
        return news

    def abort(self) -> None:
        for sequence in self._sequences:
            self._client.sequences.abort(sequence)

    def _note(self, sequence: Sequence) -> None:
        self._news[sequence] = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _note_finish(self, sequence: Sequence) -> None:
        self._unfinished -= 1
        self._note(sequence)
