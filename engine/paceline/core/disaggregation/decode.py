"""The KV consumer: a request waits outside the scheduler while a thread fetches its prompt's blocks."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from uuid import uuid4

import msgspec
import numpy as np
import zmq

from paceline.core.disaggregation.link import (
    HEARTBEAT_TIMEOUT_MS,
    DisaggregatedEngineCore,
    PrefillRequest,
    PrefillResponse,
)
from paceline.core.kv_cache.block_pool import BlockKey
from paceline.core.sequence import Sequence
from paceline.messages import EngineStats, Request, StepOutput

log = logging.getLogger("paceline")

MAX_FETCHES = 64
IDLE_WAIT_SECONDS = 0.002  # with nothing to run, how long a new request may go unseen


@dataclass
class Fetch:
    """One prompt's blocks on their way from the producer."""

    requests: list[Request]  # their prompts differ at most in the last block
    host_blocks: dict[BlockKey, int]  # the host block that each missing key goes to
    held: list[int]  # those, and the host blocks that the prompt already had
    future: Future[list[BlockKey]]


class DecodeEngineCore(DisaggregatedEngineCore):
    def _start(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_FETCHES, "fetches")
        self._waiting_for_blocks: set[int] = set()  # request ids that have yet to reach the scheduler
        self._queue: OrderedDict[int, tuple[Request, list[BlockKey]]] = OrderedDict()  # not yet fetching
        self._fetches: dict[BlockKey, Fetch] = {}  # by the prompt's last key
        self._held_host_blocks: dict[int, list[int]] = {}  # host blocks by request id, until its first token
        self._last_error = ""  # so that a repeated failure is logged once

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._fetches) or super().busy

    def add(self, request: Request) -> None:
        sequence = Sequence(request)
        transferable = not (request.media or request.adapter or sequence.needs_prompt_logprobs)
        keys = self._scheduler.kv_cache.prefix_keys(sequence) if transferable else []
        if all(map(self._pool.find, keys)):
            super().add(request)
        else:
            self._waiting_for_blocks.add(request.id)
            self._queue[request.id] = request, keys

    def abort(self, request_id: int) -> None:
        self._waiting_for_blocks.discard(request_id)
        self._queue.pop(request_id, None)
        self._release_host_blocks(request_id)
        super().abort(request_id)

    def step(self) -> StepOutput:
        if self._fetches and not super().busy:
            wait([fetch.future for fetch in self._fetches.values()], IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for key in [key for key, fetch in self._fetches.items() if fetch.future.done()]:
            self._finish_fetch(self._fetches.pop(key))
        while self._queue and self._try_start_fetch(*next(iter(self._queue.values()))):
            self._queue.popitem(last=False)
        output = super().step()
        for request_id in (*output.started, *output.finished):  # one may fail before its first token
            self._release_host_blocks(request_id)
        return output

    def stats(self) -> EngineStats:
        stats = super().stats()
        return msgspec.structs.replace(stats, waiting=stats.waiting + len(self._waiting_for_blocks))

    def close(self) -> None:
        self._context.term()  # each thread's socket fails, and is closed
        self._threads.shutdown()

    def _try_start_fetch(self, request: Request, keys: list[BlockKey]) -> bool:
        """Start fetching the request's blocks. Return False if it must wait for host blocks or a thread."""
        if fetch := self._fetches.get(keys[-1]):
            fetch.requests.append(request)
            return True
        host, missing = self._pool.host, [key for key in keys if not self._pool.find(key)]
        held = [host_block for key in keys if (host_block := host.find(key))]
        num_free = host.num_free_blocks - sum(not host.in_use(host_block) for host_block in held)
        if len(self._fetches) == MAX_FETCHES or (
            len(missing) > num_free and (self._fetches or self._held_host_blocks)
        ):
            return False
        if not (missing := missing[:num_free]):
            self._add_to_scheduler(request, [])
            return True
        for host_block in held:
            host.share(host_block)
        host_blocks = {key: host.take() for key in missing}
        prefill = PrefillRequest(
            self._identity, request.prompt, request.cache_salt, request.priority, missing
        )
        future = self._threads.submit(self._fetch, prefill, host_blocks, self._host_cache.fence())
        self._fetches[keys[-1]] = Fetch([request], host_blocks, [*held, *host_blocks.values()], future)
        return True

    def _finish_fetch(self, fetch: Fetch) -> None:
        """Publish the blocks that came, and schedule the requests. After a failure they prefill here."""
        error = fetch.future.exception()
        for key in [] if error else fetch.future.result():
            self._pool.host.publish(fetch.host_blocks[key], key)
        if error and repr(error) != self._last_error:
            log.warning("Prefilling here, not at %s: %s", self._config.address, error)
        self._last_error = repr(error)
        for request in fetch.requests:
            self._add_to_scheduler(request, [] if error else fetch.held)
        self._pool.host.release(reversed(fetch.held))
        # With the producer unreachable, each queued request would only wait for its own timeout.
        while isinstance(error, ConnectionError) and self._queue:
            self._add_to_scheduler(self._queue.popitem(last=False)[1][0], [])

    def _add_to_scheduler(self, request: Request, host_blocks: list[int]) -> None:
        if request.id in self._waiting_for_blocks:
            self._waiting_for_blocks.remove(request.id)
            for host_block in host_blocks:
                self._pool.host.share(host_block)
            self._held_host_blocks[request.id] = host_blocks
            super().add(request)

    def _release_host_blocks(self, request_id: int) -> None:
        self._pool.host.release(reversed(self._held_host_blocks.pop(request_id, [])))

    def _fetch(
        self, prefill: PrefillRequest, host_blocks: dict[BlockKey, int], fence: list[Callable[[], None]]
    ) -> list[BlockKey]:
        """Fetch blocks in a pool thread. Each fetch has its own connection, so a late reply is dropped."""
        header, *blocks = self._exchange(msgspec.msgpack.encode(prefill))
        response = msgspec.msgpack.decode(header.buffer, type=PrefillResponse)
        if response.refusal:
            raise ValueError(response.refusal)
        if any(len(block) != self._host_cache.block_bytes for block in blocks):
            raise ValueError("it sent a block of another size")
        for wait_for_swaps in fence:  # a swap may still be using these blocks
            wait_for_swaps()
        for key, block in zip(response.keys, blocks, strict=True):
            self._host_cache.bytes_of(host_blocks[key])[:] = np.frombuffer(block.buffer, np.uint8)
        return response.keys

    def _exchange(self, message: bytes) -> list[zmq.Frame]:
        timeout_s = self._config.kv_connector_extra_config.timeout_s
        failures = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
        with self._open_socket(zmq.DEALER) as socket:
            with socket.get_monitor_socket(failures, f"inproc://{uuid4()}") as failed:
                socket.connect_timeout = socket.handshake_ivl = HEARTBEAT_TIMEOUT_MS
                socket.connect(self._config.address)
                socket.send_multipart([message, *self._signatures(message)])
                ready = zmq.select([socket, failed], [], [], timeout_s)[0]
                socket.disable_monitor()
            if socket in ready:
                return socket.recv_multipart(copy=False)
        raise ConnectionError("it cannot be reached" if ready else f"no answer came in {timeout_s} s")
