"""What both instances of a pair have, and the messages between them."""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Protocol

import numpy as np
import zmq
from msgspec import Meta, Struct

from paceline.core.disaggregation.settings import Pairing
from paceline.core.engine_core import EngineCore, Executor
from paceline.core.scheduler import Scheduler
from paceline.messages import EngineInfo
from paceline.step import Swaps

Key = tuple[int, bytes]  # a group of layers, and a block's hash
HEARTBEAT_MS = 1000
SILENCE_MS = 5000  # after which the other instance counts as gone
MOST_HEADER_BYTES = 64 << 20


class Ask(Struct, array_like=True):
    identity: dict[str, str]
    prompt: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    cache_salt: str
    priority: int
    keys: list[Key]


class Answer(Struct, array_like=True):
    """A frame follows it for each key, with that block's bytes."""

    keys: list[Key]
    refusal: str = ""


class HostSlots(Protocol):
    block_bytes: int

    def swap(self, swaps: Swaps) -> None: ...

    def fence(self) -> list[Callable[[], None]]: ...

    def bytes_of(self, slot: int) -> np.ndarray: ...


class PairedLoop(EngineCore, ABC):
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        info: EngineInfo,
        slots: HostSlots,
        pairing: Pairing,
        identity: dict[str, str],
    ) -> None:
        """Two instances exchange blocks only if they have the same `identity`."""
        super().__init__(scheduler, executor, info)
        assert scheduler.kv_cache.offload
        self._pool, self._slots, self._pairing = scheduler.kv_cache.offload, slots, pairing
        shape = scheduler.limits.block_size, slots.block_bytes
        self._identity = identity | {"device": info.device, "dtype": info.dtype, "block size": str(shape)}
        self._context = zmq.Context()
        self._start()

    @abstractmethod
    def close(self) -> None:
        """End the threads and sockets, for a process that goes on without this loop."""

    @abstractmethod
    def _start(self) -> None: ...

    def _signatures(self, message: bytes) -> list[bytes]:
        """Return the message's HMAC under each API key. The link is not encrypted, so no key travels."""
        return [hmac.digest(key.encode(), message, "sha256") for key in self._pairing.api_key]

    def _open(self, kind: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.ipv6 = 0, ":" in self._pairing.kv_ip
        socket.heartbeat_ivl, socket.heartbeat_timeout = HEARTBEAT_MS, SILENCE_MS
        socket.maxmsgsize = max(self._slots.block_bytes, MOST_HEADER_BYTES)
        return socket
