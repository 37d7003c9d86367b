"""The link between front ends and the step loop: its messages, and the loop's end of it.

Every front end that has work gets a step's whole output and skips the ids of the others. That costs the
loop one encoding a step, where splitting would cost it Python work for every row.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import zmq
from msgspec.structs import replace

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.messages import Adapter, LogitsProcessors, Media, Request, StepOutput

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

Method = Literal["stats", "reset_prefix_cache", "start_profile", "stop_profile", "load_adapter"]


def start_engine(config: EngineConfig) -> "EngineCore":
    if config.data_parallel_size > 1:
        raise ConfigError("data_parallel_size above 1 works only with paceline serve and paceline run-batch")
    from paceline import engine  # brings in torch, which only the loop's process may have

    return engine.start_engine(config)


class Add(msgspec.Struct, array_like=True, tag=0):
    """The requests of one call. They share their edits and media, which can be large and so travel once."""

    requests: list[Request]
    logits_processors: LogitsProcessors | None
    processors: tuple[TimestampRules, ...]  # of the edits, under a type that can be decoded
    values: dict[bytes, bytes]  # of the media, by key

    @classmethod
    def of(cls, requests: list[Request]) -> "Add":
        logits_processors = requests[0].logits_processors
        values = {each.key: each.values for request in requests for each in request.media}
        if not (logits_processors or values):
            return cls(requests, None, (), values)
        return cls(
            _sharing(requests, None, {}),
            logits_processors,
            logits_processors.processors if logits_processors else (),
            values,
        )


class Abort(msgspec.Struct, array_like=True, tag=1):
    id: int


class Call(msgspec.Struct, array_like=True, tag=2):
    rank: int
    method: Method
    arguments: list[str | Adapter]


class Wake(msgspec.Struct, array_like=True, tag=5):
    """From another thread of the loop's own process."""


class Step(msgspec.Struct, array_like=True, tag=3):
    output: StepOutput


class Answer(msgspec.Struct, array_like=True, tag=4):
    """A front end's calls are answered in their order."""

    result: Any = None
    error: str | None = None


@dataclass(frozen=True)
class Link:
    folder: str  # only its owner may enter it
    ranks: int = 1  # how many front ends; a request id belongs to rank id % ranks
    sentinel: int | None = None  # a file descriptor that can be read once the loop's process has ended

    def open(self, context: zmq.Context, kind: int, name: str | int) -> zmq.Socket:
        socket = context.socket(kind)
        # No limit on queues, so that neither end ever waits for the other.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        (socket.bind if kind == zmq.PULL else socket.connect)(f"ipc://{self.folder}/{name}")
        return socket


class EngineCoreProc:
    """Runs a step loop for the front ends of a link."""

    def __init__(self, loop: "EngineCore", link: Link) -> None:
        self._loop = loop
        self._context = zmq.Context()
        self._inbox = link.open(self._context, zmq.PULL, "loop")
        self._outboxes = [link.open(self._context, zmq.PUSH, rank) for rank in range(link.ranks)]
        self._open: list[set[int]] = [set() for _ in range(link.ranks)]
        self._encode = msgspec.msgpack.Encoder().encode
        # Requests with a grammar wait here, out of the loop's way, while a thread compiles it.
        self._compiler = ThreadPoolExecutor(2, "grammars")
        self._compiling: list[Future[list[Request]]] = []
        self._waker, self._waking = link.open(self._context, zmq.PUSH, "loop"), threading.Lock()
        self._stopped = False
        loop.wake = self._wake

    def run(self) -> None:
        """Step while there is work and sleep while there is none, until `stop`."""
        loop, inbox, ranks = self._loop, self._inbox, len(self._open)
        decode = msgspec.msgpack.Decoder(Add | Abort | Call | Wake).decode
        events, readable = int(zmq.EVENTS), int(zmq.POLLIN)
        try:
            while not self._stopped:
                if not loop.busy or inbox.get(events) & readable:  # type: ignore[operator]
                    self._obey(decode(inbox.recv()))
                    continue
                output = loop.step()
                if output.ids or output.finished:
                    message = self._encode(Step(output))
                    for outbox, ids in zip(self._outboxes, self._open, strict=True):
                        if ids:
                            outbox.send(message)
                    for id in output.finished:
                        self._open[id % ranks].discard(id)
        finally:
            self._compiler.shutdown(cancel_futures=True)
            with self._waking:
                self._context.destroy()

    def stop(self) -> None:
        """End `run`, from another thread."""
        self._stopped = True
        self._wake()

    def _wake(self, _: object = None) -> None:
        with self._waking:
            if not self._waker.closed:
                self._waker.send(msgspec.msgpack.encode(Wake()))

    def _open_ids(self, id: int) -> set[int]:
        return self._open[id % len(self._open)]

    def _obey(self, command: Add | Abort | Call | Wake) -> None:
        match command:
            case Add(requests, logits_processors, processors, values):
                logits_processors = logits_processors and replace(logits_processors, processors=processors)
                requests = (
                    _sharing(requests, logits_processors, values) if logits_processors or values else requests
                )
                self._open_ids(requests[0].id).update(request.id for request in requests)
                if logits_processors and logits_processors.grammar:
                    self._compiling.append(self._compiler.submit(_compile, requests))
                    self._compiling[-1].add_done_callback(self._wake)
                else:
                    self._add(requests)
            case Wake():
                for compiled in [future for future in self._compiling if future.done()]:
                    self._compiling.remove(compiled)
                    self._add(compiled.result())
            case Abort(id):
                self._open_ids(id).discard(id)
                self._loop.abort(id)
            case Call(rank, method, arguments):
                try:
                    answer = Answer(getattr(self._loop, method)(*arguments))
                except Exception as error:  # such as stopping a profile that never started
                    answer = Answer(error=str(error))
                self._outboxes[rank].send(self._encode(answer))

    def _add(self, requests: list[Request]) -> None:
        from paceline.core.lora import UnknownAdapterError  # brings in NumPy, which front ends do without

        for request in requests:
            if request.id not in self._open_ids(request.id):  # aborted meanwhile
                continue
            try:
                self._loop.add(request)
            except UnknownAdapterError:  # unloaded meanwhile
                self._open_ids(request.id).discard(request.id)
                ending = Step(StepOutput(finished={request.id: "abort"}))
                self._outboxes[request.id % len(self._open)].send(self._encode(ending))


def _sharing(
    requests: list[Request], logits_processors: LogitsProcessors | None, values: dict[bytes, bytes]
) -> list[Request]:
    def media(request: Request) -> tuple[Media, ...]:
        return tuple(replace(each, values=values.get(each.key, b"")) for each in request.media)

    return [
        replace(request, logits_processors=logits_processors, media=media(request)) for request in requests
    ]


def _compile(requests: list[Request]) -> list[Request]:
    from paceline.matchers import with_matcher

    return list(map(with_matcher, requests))
