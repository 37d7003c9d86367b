"""The KV producer: prefills the prompts that decode instances send, beside any requests of its own."""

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
from paceline.core.disaggregation.link import (
    DisaggregatedEngineCore,
    PrefillRequest,
    PrefillResponse,
)
from paceline.core.kv_cache.block_pool import BlockKey
from paceline.messages import Request, StepOutput

_WAKE_ADDRESS = "inproc://wake"


class PrefillEngineCore(DisaggregatedEngineCore):
    """A network thread owns the socket and copies the blocks. Only the main loop touches the scheduler."""

    def _start(self) -> None:
        socket = self._open_socket(zmq.ROUTER)
        try:
            socket.bind(self._config.address)
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(
                f"kv_transfer_config cannot listen on {self._config.address}: {error}"
            ) from None
        self._wake_socket, listener = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._wake_socket.sndhwm = listener.rcvhwm = 0
        self._wake_socket.bind(_WAKE_ADDRESS)
        listener.connect(_WAKE_ADDRESS)
        self._request_ids = count(-1, -1)  # negative, so that they clash with no front end's
        self._running: dict[int, tuple[bytes, PrefillRequest]] = {}
        self._deadlines: deque[tuple[float, int]] = deque()  # when the consumer stops waiting, by request id
        # Queues between the threads: incoming requests, blocks to send, and sent blocks to release.
        self._incoming: deque[tuple[bytes, PrefillRequest]] = deque()
        self._outgoing: deque[tuple[bytes, dict[BlockKey, int], list[Callable[[], None]]]] = deque()
        self._sent: deque[list[int]] = deque()
        self._thread = threading.Thread(target=self._run_network_thread, args=(socket, listener), daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return bool(self._incoming) or super().busy

    def step(self) -> StepOutput:
        while self._incoming:
            peer, prefill = self._incoming.popleft()
            request = Request(
                next(self._request_ids),
                prefill.prompt,
                1,
                priority=prefill.priority,
                cache_salt=prefill.cache_salt,
            )
            self._running[request.id] = peer, prefill
            deadline = time.monotonic() + self._config.kv_connector_extra_config.timeout_s
            self._deadlines.append((deadline, request.id))
            self.add(request)
        while self._deadlines and self._deadlines[0][0] < time.monotonic():
            if self._running.pop(late := self._deadlines.popleft()[1], None):
                self.abort(late)
        output = super().step()
        while self._sent:
            self._pool.host.release(reversed(self._sent.popleft()))
        for request_id in output.finished.keys() & self._running.keys():
            self._send_blocks(*self._running.pop(request_id))
        return output

    def close(self) -> None:
        self._wake_socket.send(b"stop")
        self._thread.join()
        self._context.destroy(0)

    def _send_blocks(self, peer: bytes, prefill: PrefillRequest) -> None:
        """Swap a finished prompt's blocks out for the network thread, before a new step can reuse them."""
        host_blocks = {
            key: host_block for key in dict.fromkeys(prefill.keys) if (host_block := self._pool.save(key))
        }
        if swaps := self._pool.take_swaps():
            self._host_cache.swap(swaps)
        self._outgoing.append((peer, host_blocks, self._host_cache.fence()))
        self._wake_socket.send(b"")

    def _run_network_thread(self, socket: zmq.Socket, wake_socket: zmq.Socket) -> None:
        while True:
            if wake_socket not in zmq.select([socket, wake_socket], [], [])[0]:
                self._receive(socket)
                continue
            if wake_socket.recv():
                return
            peer, host_blocks, fence = self._outgoing.popleft()
            for wait in fence:
                wait()
            blocks = [
                self._host_cache.bytes_of(host_block).copy().data for host_block in host_blocks.values()
            ]
            self._sent.append(list(host_blocks.values()))
            socket.send_multipart(
                [peer, msgspec.msgpack.encode(PrefillResponse(list(host_blocks))), *blocks], copy=False
            )

    def _receive(self, socket: zmq.Socket) -> None:
        peer, message, *signatures = socket.recv_multipart()
        refusal = "the API key is missing or wrong"
        if self._is_authorized(message, signatures):
            refusal = "it cannot read the request"
            with suppress(ValueError, RecursionError, msgspec.DecodeError):
                refusal = self._refusal(prefill := msgspec.msgpack.decode(message, type=PrefillRequest))
        if refusal:
            socket.send_multipart([peer, msgspec.msgpack.encode(PrefillResponse([], refusal))])
        else:
            self._incoming.append((peer, prefill))
            self.wake()

    def _is_authorized(self, message: bytes, signatures: list[bytes]) -> bool:
        valid = self._signatures(message)
        return not valid or any(hmac.compare_digest(given, each) for given in signatures for each in valid)

    def _refusal(self, prefill: PrefillRequest) -> str:
        """Return why the request cannot be served, for the consumer's log, or "" if it can."""
        if differences := [
            name for name, value in self._identity.items() if prefill.identity.get(name) != value
        ]:
            return f"it differs in {', '.join(differences)}"
        if len(prefill.prompt) >= self.info.max_model_len:
            return f"its max_model_len is {self.info.max_model_len}"
        return "a token is not in its vocabulary" if max(prefill.prompt) >= self.info.vocab_size else ""
