"""The messages between a prefill and a decode instance, and the base class of their engine cores."""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Protocol

import numpy as np
import zmq
from msgspec import Meta, Struct

from paceline.core.disaggregation.settings import KVTransferConfig
from paceline.core.engine_core import EngineCore, Executor
from paceline.core.kv_cache.block_pool import BlockKey
from paceline.core.scheduler import Scheduler
from paceline.messages import EngineInfo
from paceline.step import Swaps

HEARTBEAT_MS = 1000
HEARTBEAT_TIMEOUT_MS = 5000  # after this much silence the other instance counts as gone
MAX_MESSAGE_BYTES = 64 << 20


class PrefillRequest(Struct, array_like=True):
    """Asks the producer to prefill a prompt and send the blocks of `keys`. Signatures follow as frames."""

    identity: dict[str, str]
    prompt: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    cache_salt: str
    priority: int
    keys: list[BlockKey]


class PrefillResponse(Struct, array_like=True):
    """The producer's reply. A frame with the block's bytes follows it for each key."""

    keys: list[BlockKey]
    refusal: str = ""


class HostCache(Protocol):
    """The worker's KV cache in host memory."""

    block_bytes: int

    def swap(self, swaps: Swaps) -> None: ...

    def fence(self) -> list[Callable[[], None]]: ...

    def bytes_of(self, host_block: int) -> np.ndarray: ...


class DisaggregatedEngineCore(EngineCore, ABC):
    """An engine core that exchanges KV blocks with another instance."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        info: EngineInfo,
        host_cache: HostCache,
        config: KVTransferConfig,
        identity: dict[str, str],
    ) -> None:
        """Two instances exchange blocks only if they have the same `identity`."""
        super().__init__(scheduler, executor, info)
        assert scheduler.kv_cache.offload
        self._pool = scheduler.kv_cache.offload
        self._host_cache = host_cache
        self._config = config
        sizes = {"block size": str(scheduler.limits.block_size), "bytes a block": str(host_cache.block_bytes)}
        self._identity = identity | {"device": info.device, "dtype": info.dtype} | sizes
        self._context = zmq.Context()
        self._start()

    @abstractmethod
    def close(self) -> None:
        """Stop the threads and close the sockets, in a process that outlives this engine."""

    @abstractmethod
    def _start(self) -> None:
        """Set up the role's own state, sockets and threads."""

    def _signatures(self, message: bytes) -> list[bytes]:
        """Return the message's HMAC under each API key. The link is not encrypted, so no key travels."""
        return [hmac.digest(key.encode(), message, "sha256") for key in self._config.api_key]

    def _open_socket(self, kind: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.ipv6 = 0, ":" in self._config.kv_ip
        socket.heartbeat_ivl, socket.heartbeat_timeout = HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS
        socket.maxmsgsize = max(self._host_cache.block_bytes, MAX_MESSAGE_BYTES)
        return socket
