"""The producer: it runs the prompts that decode instances send, beside any requests of its own."""

import hmac
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import msgspec
import zmq

from paceline.config import ConfigError
from paceline.core.disaggregation.link import Answer, Ask, Key, PairedLoop
from paceline.messages import Request, StepOutput

_BELL = "inproc://answers"


class PrefillLoop(PairedLoop):
    """A thread has the socket and copies the blocks. Only the loop's own thread touches the scheduler."""

    def _start(self) -> None:
        socket = self._open(zmq.ROUTER)
        try:
            socket.bind(self._pairing.address)
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(
                f"kv_transfer_config cannot listen on {self._pairing.address}: {error}"
            ) from None
        self._bell, listener = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._bell.sndhwm = listener.rcvhwm = 0
        self._bell.bind(_BELL)
        listener.connect(_BELL)
        self._ids = count(-1, -1)  # no front end has these
        self._running: dict[int, tuple[bytes, Ask]] = {}
        self._deadlines: deque[tuple[float, int]] = deque()  # after which nobody awaits a request's blocks
        # Between the threads: peers and what they ask; what to send them; slots that have been sent.
        self._asked: deque[tuple[bytes, Ask]] = deque()
        self._ready: deque[tuple[bytes, dict[Key, int], list[Callable[[], None]]]] = deque()
        self._sent: deque[list[int]] = deque()
        self._thread = threading.Thread(target=self._serve, args=(socket, listener), daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return bool(self._asked) or super().busy

    def step(self) -> StepOutput:
        while self._asked:
            peer, ask = self._asked.popleft()
            request = Request(
                next(self._ids), ask.prompt, 1, priority=ask.priority, cache_salt=ask.cache_salt
            )
            self._running[request.id] = peer, ask
            self._deadlines.append(
                (time.monotonic() + self._pairing.kv_connector_extra_config.timeout_s, request.id)
            )
            self.add(request)
        while self._deadlines and self._deadlines[0][0] < time.monotonic():
            if self._running.pop(late := self._deadlines.popleft()[1], None):
                self.abort(late)
        output = super().step()
        while self._sent:
            self._pool.host.release(reversed(self._sent.popleft()))
        for request_id in output.finished.keys() & self._running.keys():
            self._hand_over(*self._running.pop(request_id))
        return output

    def close(self) -> None:
        self._bell.send(b"stop")
        self._thread.join()
        self._context.destroy(0)

    def _hand_over(self, peer: bytes, ask: Ask) -> None:
        """The prompt's blocks are free by now, but no step has been planned since."""
        slots = {key: slot for key in dict.fromkeys(ask.keys) if (slot := self._pool.save(key))}
        if swaps := self._pool.take_swaps():
            self._slots.swap(swaps)
        self._ready.append((peer, slots, self._slots.fence()))
        self._bell.send(b"")

    def _serve(self, socket: zmq.Socket, bell: zmq.Socket) -> None:
        while True:
            if bell not in zmq.select([socket, bell], [], [])[0]:
                self._receive(socket)
                continue
            if bell.recv():
                return
            peer, slots, fence = self._ready.popleft()
            for wait in fence:
                wait()
            blocks = [self._slots.bytes_of(slot).copy().data for slot in slots.values()]
            self._sent.append(list(slots.values()))
            socket.send_multipart([peer, msgspec.msgpack.encode(Answer(list(slots))), *blocks], copy=False)

    def _receive(self, socket: zmq.Socket) -> None:
        peer, message, *signatures = socket.recv_multipart()
        refusal = "the API key is missing or wrong"
        if self._is_authorized(message, signatures):
            refusal = "it cannot read the request"
            with suppress(ValueError, RecursionError, msgspec.DecodeError):
                refusal = self._refusal(ask := msgspec.msgpack.decode(message, type=Ask))
        if refusal:
            socket.send_multipart([peer, msgspec.msgpack.encode(Answer([], refusal))])
        else:
            self._asked.append((peer, ask))
            self.wake()

    def _is_authorized(self, message: bytes, signatures: list[bytes]) -> bool:
        valid = self._signatures(message)
        return not valid or any(hmac.compare_digest(given, each) for given in signatures for each in valid)

    def _refusal(self, ask: Ask) -> str:
        if others := [name for name, value in self._identity.items() if ask.identity.get(name) != value]:
            return f"it differs in {', '.join(others)}"
        if len(ask.prompt) >= self.info.max_model_len:
            return f"its max_model_len is {self.info.max_model_len}"
        return "a token is not in its vocabulary" if max(ask.prompt) >= self.info.vocab_size else ""
