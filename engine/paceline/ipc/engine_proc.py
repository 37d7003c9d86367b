"""The engine's end of the link: the main loop that takes commands and sends out each step's output.

Every client with open requests gets a step's whole output, and skips the ids that are not its own. The engine
thus encodes once a step, where splitting the output would cost it Python work for every request.
"""

import threading
from collections import defaultdict
from typing import TYPE_CHECKING

import msgspec
import zmq

from paceline.ipc.link import ENGINE, Link
from paceline.ipc.protocol import Abort, Add, Step, ToEngine, UtilityCall, UtilityResult, Wake
from paceline.messages import Request, StepOutput

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class EngineCoreProc:
    """Runs an engine core for the clients of a link, in a process or a thread of its own."""

    def __init__(self, engine_core: "EngineCore", link: Link) -> None:
        self._engine_core = engine_core
        self._link = link
        self._context = zmq.Context()
        self._inbox = link.bind_inbox(self._context, ENGINE)
        self._outboxes: dict[int, zmq.Socket] = {}  # by client index
        self._open_request_ids: dict[int, set[int]] = defaultdict(set)  # by client index
        self._encode = msgspec.msgpack.Encoder().encode
        self._wake_socket = link.connect_to_inbox(self._context, ENGINE)
        self._wake_lock = threading.Lock()
        self._stopped = False
        engine_core.wake = self._wake

    def run(self) -> None:
        """Step while there is work and sleep while there is none, until `stop` is called."""
        engine_core, inbox = self._engine_core, self._inbox
        decode = msgspec.msgpack.Decoder(ToEngine).decode
        try:
            while not self._stopped:
                if not engine_core.busy or inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    self._handle(decode(inbox.recv()))
                    continue
                output = engine_core.step()
                if output.ids or output.finished:
                    self._broadcast(output)
        finally:
            with self._wake_lock:
                self._context.destroy()

    def stop(self) -> None:
        """End `run`. Any thread may call this."""
        self._stopped = True
        self._wake()

    def _wake(self) -> None:
        with self._wake_lock:
            if not self._wake_socket.closed:
                self._wake_socket.send(msgspec.msgpack.encode(Wake()))

    def _broadcast(self, output: StepOutput) -> None:
        message = self._encode(Step(output))
        for client_index, request_ids in self._open_request_ids.items():
            if request_ids:
                self._send(client_index, message)
                request_ids.difference_update(output.finished)

    def _send(self, client_index: int, message: bytes) -> None:
        if client_index not in self._outboxes:
            self._outboxes[client_index] = self._link.connect_to_inbox(self._context, client_index)
        self._outboxes[client_index].send(message)

    def _handle(self, command: ToEngine) -> None:
        match command:
            case Add(client_index):
                self._add(client_index, command.full_requests())
            case Abort(client_index, request_id):
                self._open_request_ids[client_index].discard(request_id)
                self._engine_core.abort(request_id)
            case UtilityCall(client_index, method, arguments):
                try:
                    result = UtilityResult(getattr(self._engine_core, method)(*arguments))
                except Exception as error:  # such as stopping a profile that never started
                    result = UtilityResult(error=str(error))
                self._send(client_index, self._encode(result))

    def _add(self, client_index: int, requests: list[Request]) -> None:
        from paceline.core.lora import UnknownAdapterError  # imports NumPy, which front ends do without

        for request in requests:
            try:
                self._engine_core.add(request)
                self._open_request_ids[client_index].add(request.id)
            except UnknownAdapterError:
                cause = "The request's LoRA adapter was unloaded before the request started."
                failure = StepOutput(finished={request.id: "error"}, errors={request.id: cause})
                self._send(client_index, self._encode(Step(failure)))
