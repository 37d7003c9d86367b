"""The engine process's main loop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import msgspec
import zmq
from msgspec.structs import replace

from paceline.ipc.link import Link
from paceline.ipc.protocol import Abort, Add, Answer, Call, Step, Wake, with_shared_parts
from paceline.messages import Request, StepOutput

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore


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
                    with_shared_parts(requests, logits_processors, values)
                    if logits_processors or values
                    else requests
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


def _compile(requests: list[Request]) -> list[Request]:
    from paceline.matchers import with_matcher

    return list(map(with_matcher, requests))
