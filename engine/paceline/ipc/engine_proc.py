"""The engine's end of the link: the main loop that takes commands and sends out each step's output.

Every client with open requests gets a step's whole output, and skips the ids that are not its own. The engine
thus encodes once a step, where splitting the output would cost it Python work for every request.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import zmq

from paceline.config import ConfigError
from paceline.ipc.client import EngineDeadError
from paceline.ipc.link import ENGINE, Link
from paceline.ipc.protocol import Abort, Add, ControlCall, Step, ToEngine, UtilityCall, UtilityResult, Wake
from paceline.messages import StepOutput

if TYPE_CHECKING:
    from paceline.core.control import EngineControl
    from paceline.core.engine_core import EngineCore

IDLE_MS = 1000
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class EngineCoreProc:
    """Runs an engine core for the clients of a link, in a process or a thread of its own."""

    def __init__(self, engine_core: "EngineCore", link: Link) -> None:
        from paceline.core.control import EngineControl  # imports NumPy, which front ends do without

        self._engine_core, self._control = engine_core, EngineControl(engine_core)
        # From other threads of this process: the calls that have yet to start, and all that are unanswered.
        self._submitted: deque[tuple[Callable[[EngineControl], Any], Future[Any]]] = deque()
        self._unanswered: set[Future[Any]] = set()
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

    def run(self, on_idle: Callable[[], None] | None = None) -> None:
        """Step while there is work and sleep while there is none, until `stop` is called.

        `on_idle` is called once in each sleep that lasts `IDLE_MS`.
        """
        control, inbox = self._control, self._inbox
        decode = msgspec.msgpack.Decoder(ToEngine).decode
        try:
            while not self._stopped:
                if not control.busy:
                    if on_idle and not inbox.poll(IDLE_MS):
                        on_idle()
                    self._handle(decode(inbox.recv()))
                elif inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    self._handle(decode(inbox.recv()))
                elif (output := control.step()).ids or output.finished:
                    self._broadcast(output)
        finally:
            with self._wake_lock:
                self._context.destroy()
                for result in list(self._unanswered):
                    result.set_exception(EngineDeadError())

    def submit(self, action: "Callable[[EngineControl], Any]") -> Future[Any]:
        """Run `action` between two steps. Any thread may call this, with arguments that no message holds."""
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # so that it cannot be cancelled
        with self._wake_lock:
            if self._wake_socket.closed:
                raise EngineDeadError
            self._unanswered.add(result)
            result.add_done_callback(self._unanswered.discard)
            self._submitted.append((action, result))
        self._wake()
        return result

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
                for request in command.full_requests():
                    self._open_request_ids[client_index].add(request.id)
                    self._control.add(request)
            case Abort(client_index, request_id):
                self._open_request_ids[client_index].discard(request_id)
                self._control.abort(request_id)
            case UtilityCall() | ControlCall():
                target = self._engine_core if isinstance(command, UtilityCall) else self._control
                result: Future[Any] = Future()
                result.add_done_callback(partial(self._answer, command))
                _settle(result, lambda: getattr(target, command.method)(*command.arguments))
            case Wake():
                while self._submitted:
                    action, result = self._submitted.popleft()
                    _settle(result, partial(action, self._control))

    def _answer(self, call: UtilityCall | ControlCall, result: Future[Any]) -> None:
        if error := result.exception():
            reply = UtilityResult(call.call_id, None, str(error), isinstance(error, ConfigError))
        else:
            reply = UtilityResult(call.call_id, result.result())
        self._send(call.client_index, self._encode(reply))


def _settle(result: Future[Any], call: Callable[[], Any]) -> None:
    """Give `result` the outcome of `call`, or of the future that `call` returns."""
    try:
        outcome = call()
    except Exception as error:  # such as stopping a profile that never started
        return result.set_exception(error)
    if isinstance(outcome, Future):
        return outcome.add_done_callback(lambda done: _settle(result, done.result))
    return result.set_result(outcome)
