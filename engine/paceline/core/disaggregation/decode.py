"""The consumer: a request waits outside the scheduler while a thread fetches its prompt's blocks."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from uuid import uuid4

import msgspec
import numpy as np
import zmq

from paceline.core.disaggregation.link import SILENCE_MS, Answer, Ask, Key, PairedLoop
from paceline.core.sequence import Sequence
from paceline.messages import EngineStats, Request, StepOutput

log = logging.getLogger("paceline")

MOST_FETCHES = 64
IDLE_WAIT_S = 0.002  # with nothing to run, how long a new request may go unseen


@dataclass
class Fetch:
    requests: list[Request]  # their prompts differ at most in the last block
    slots: dict[Key, int]  # where the missing blocks go
    held: list[int]  # those, and the slots of blocks that the host already had
    arrived: Future[list[Key]]


class DecodeLoop(PairedLoop):
    def _start(self) -> None:
        self._threads = ThreadPoolExecutor(MOST_FETCHES, "fetches")
        self._outside: set[int] = set()  # ids that have yet to reach the scheduler
        self._queue: OrderedDict[int, tuple[Request, list[Key]]] = OrderedDict()  # for slots or a thread
        self._fetches: dict[Key, Fetch] = {}  # by the prompt's last key
        self._held: dict[int, list[int]] = {}  # slots by id, until the request's first token
        self._complaint = ""

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._fetches) or super().busy

    def add(self, request: Request) -> None:
        sequence = Sequence(request)
        plain = not (request.media or request.adapter or sequence.needs_prompt_logprobs)
        keys = self._scheduler.kv_cache.prefix_keys(sequence) if plain else []
        if all(map(self._pool.find, keys)):
            super().add(request)
        else:
            self._outside.add(request.id)
            self._queue[request.id] = request, keys

    def abort(self, request_id: int) -> None:
        self._outside.discard(request_id)
        self._queue.pop(request_id, None)
        self._let_go(request_id)
        super().abort(request_id)

    def step(self) -> StepOutput:
        if self._fetches and not super().busy:
            wait([fetch.arrived for fetch in self._fetches.values()], IDLE_WAIT_S, FIRST_COMPLETED)
        for key in [key for key, fetch in self._fetches.items() if fetch.arrived.done()]:
            self._land(self._fetches.pop(key))
        while self._queue and self._launch(*next(iter(self._queue.values()))):
            self._queue.popitem(last=False)
        output = super().step()
        for request_id in output.started:
            self._let_go(request_id)
        return output

    def stats(self) -> EngineStats:
        stats = super().stats()
        return msgspec.structs.replace(stats, waiting=stats.waiting + len(self._outside))

    def close(self) -> None:
        self._context.term()  # each thread's socket fails, and is closed
        self._threads.shutdown()

    def _launch(self, request: Request, keys: list[Key]) -> bool:
        """Send the request on its way, unless it must wait for others to give up slots or a thread."""
        if fetch := self._fetches.get(keys[-1]):
            fetch.requests.append(request)
            return True
        host, missing = self._pool.host, [key for key in keys if not self._pool.find(key)]
        held = [slot for key in keys if (slot := host.find(key))]
        room = host.free - sum(not host.in_use(slot) for slot in held)
        if len(self._fetches) == MOST_FETCHES or (len(missing) > room and (self._fetches or self._held)):
            return False
        if not (missing := missing[:room]):
            self._enter(request, [])
            return True
        for slot in held:
            host.share(slot)
        slots = {key: host.take() for key in missing}
        ask = Ask(self._identity, request.prompt, request.cache_salt, request.priority, missing)
        arrived = self._threads.submit(self._fetch, ask, slots, self._slots.fence())
        self._fetches[keys[-1]] = Fetch([request], slots, [*held, *slots.values()], arrived)
        return True

    def _land(self, fetch: Fetch) -> None:
        error = fetch.arrived.exception()
        for key in [] if error else fetch.arrived.result():
            self._pool.host.publish(fetch.slots[key], key)
        if error and repr(error) != self._complaint:
            log.warning("Prefilling here, not at %s: %s", self._pairing.address, error)
        self._complaint = repr(error)
        for request in fetch.requests:
            self._enter(request, [] if error else fetch.held)
        self._pool.host.release(reversed(fetch.held))
        while isinstance(error, ConnectionError) and self._queue:  # or each would wait as long in its turn
            self._enter(self._queue.popitem(last=False)[1][0], [])

    def _enter(self, request: Request, slots: list[int]) -> None:
        if request.id in self._outside:
            self._outside.remove(request.id)
            for slot in slots:
                self._pool.host.share(slot)
            self._held[request.id] = slots
            super().add(request)

    def _let_go(self, request_id: int) -> None:
        self._pool.host.release(reversed(self._held.pop(request_id, [])))

    def _fetch(self, ask: Ask, slots: dict[Key, int], fence: list[Callable[[], None]]) -> list[Key]:
        """Each fetch has its own connection, so a late answer reaches nobody."""
        header, *blocks = self._exchange(msgspec.msgpack.encode(ask))
        answer = msgspec.msgpack.decode(header.buffer, type=Answer)
        if answer.refusal:
            raise ValueError(answer.refusal)
        if any(len(block) != self._slots.block_bytes for block in blocks):
            raise ValueError("it sent a block of another size")
        for wait_for_swaps in fence:  # the slots' last contents may still be on the bus
            wait_for_swaps()
        for key, block in zip(answer.keys, blocks, strict=True):
            self._slots.bytes_of(slots[key])[:] = np.frombuffer(block.buffer, np.uint8)
        return answer.keys

    def _exchange(self, message: bytes) -> list[zmq.Frame]:
        timeout_s = self._pairing.kv_connector_extra_config.timeout_s
        failures = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
        with self._open(zmq.DEALER) as socket:
            with socket.get_monitor_socket(failures, f"inproc://{uuid4()}") as failed:
                socket.connect_timeout = socket.handshake_ivl = SILENCE_MS
                socket.connect(self._pairing.address)
                socket.send_multipart([message, *self._signatures(message)])
                ready = zmq.select([socket, failed], [], [], timeout_s)[0]
                socket.disable_monitor()
            if socket in ready:
                return socket.recv_multipart(copy=False)
        raise ConnectionError("it cannot be reached" if ready else f"no answer came in {timeout_s} s")
