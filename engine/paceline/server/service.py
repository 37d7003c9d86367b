"""What the routes of one front-end process share."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import time
from typing import TYPE_CHECKING

import msgspec
from anyio import CapacityLimiter

from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import RequestError
from paceline.host import available_cores
from paceline.ipc.client import EngineClient, EngineDeadError
from paceline.ipc.link import Link
from paceline.messages import EngineStats
from paceline.server.lora_registry import LoRARegistry
from paceline.server.metrics import Metrics
from paceline.server.processes.replica_client import ReplicaClient
from paceline.server.processes.router import ReplicaLinks
from paceline.server.settings import ServerConfig
from paceline.server.store import SharedStore

if TYPE_CHECKING:
    from paceline.server.tracing import Tracer

log = logging.getLogger("paceline")


@dataclass
class Service:
    config: ServerConfig
    input_processor: InputProcessor
    client: EngineClient | ReplicaClient
    metrics: Metrics
    model: str  # where the weights came from
    adapters: LoRARegistry
    store: SharedStore  # of responses
    tracer: "Tracer | None" = None
    created: int = field(default_factory=lambda: int(time()))
    # Checking a grammar can take seconds, so such requests do not use up the threads for text and media.
    threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(min(available_cores() + 4, 32)))
    slow_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(32))

    @property
    def names(self) -> list[str]:
        """The base model's names in the API."""
        return self.config.served_model_name or [self.model]

    def adapter_key(self, model: str | None) -> str:
        """Return the key of the adapter that a request's `model` names, or "" for the base model."""
        if not model or model in self.names:
            return ""
        if adapter := self.adapters.read().get(model):
            return adapter.key
        if self.config.skip_model_name_validation:
            return ""
        raise self.unknown_model(model)

    def unknown_model(self, model: str) -> RequestError:
        served = ", ".join(map(repr, [*self.names, *self.adapters.read()]))
        text = f"The model {model[:200]!r} does not exist. This server has {served}."
        return RequestError(text, "model", 404)

    def name_in_reply(self, model: str | None) -> str:
        """Return the adapter's name if the request named one, and otherwise the base model's first."""
        return model if model and self.adapter_key(model) else self.names[0]

    async def stats(self) -> EngineStats:
        return msgspec.convert(await self.client.call("stats"), EngineStats)


@asynccontextmanager
async def open_service(
    config: ServerConfig,
    input_processor: InputProcessor,
    model: str,
    link: Link | ReplicaLinks,
    cells: "memoryview[float]",
    store: SharedStore,
    client_index: int = 0,
) -> AsyncIterator[Service]:
    """Connect one front end to the engines. All front ends share `store`, and the metrics' `cells`."""
    metrics = Metrics(cells, client_index)
    stream_interval = input_processor.assets.config.stream_interval
    client: EngineClient | ReplicaClient
    if isinstance(link, Link):
        client = EngineClient(link, client_index, metrics, stream_interval)
    else:
        client = ReplicaClient(link, client_index, metrics, stream_interval)
    adapters = LoRARegistry(config, input_processor, link.folder)
    service = Service(config, input_processor, client, metrics, model, adapters, store)
    if config.otlp_traces_endpoint:
        from paceline.server.tracing import Tracer

        service.tracer = Tracer(config.otlp_traces_endpoint, service.names[0])
    logs_stats = client_index == 0 and not config.disable_log_stats
    stats_task = asyncio.create_task(_log_stats(service)) if logs_stats else None
    try:
        yield service
    finally:
        if stats_task:
            stats_task.cancel()
        service.client.close()
        if service.tracer:
            service.tracer.close()


async def _log_stats(service: Service) -> None:
    """Log the throughput of all front ends at intervals, unless the server is idle."""
    interval, before = service.config.log_stats_interval, (0.0, 0.0)
    with suppress(EngineDeadError):
        while True:
            await asyncio.sleep(interval)
            totals = service.metrics.total("prompt_tokens"), service.metrics.total("generation_tokens")
            if totals == before and not service.metrics.total("open"):
                continue
            stats = await service.stats()
            log.info(
                "Tokens/s: %.0f in, %.0f out. Running %d, waiting %d. KV cache %.0f%%, prefix hits %.0f%%",
                *((now - then) / interval for now, then in zip(totals, before, strict=True)),
                stats.running,
                stats.waiting,
                100 * stats.kv_cache_usage,
                100 * stats.prefix_hit_tokens / max(stats.prefix_queried_tokens, 1),
            )
            before = totals
