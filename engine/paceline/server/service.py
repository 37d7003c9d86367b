"""What the routes of one front-end process share."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import time
from typing import TYPE_CHECKING

import msgspec

from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import RequestError
from paceline.ipc.client import EngineClient, EngineDeadError
from paceline.ipc.link import Link
from paceline.messages import EngineStats
from paceline.server.lora_registry import AdapterNames
from paceline.server.metrics import Metrics
from paceline.server.processes.replica_client import ReplicaClient
from paceline.server.processes.router import ReplicaLinks
from paceline.server.settings import ServerConfig

if TYPE_CHECKING:
    from paceline.server.tracing import Tracer

log = logging.getLogger("paceline")

LOG_SECONDS = 10


@dataclass
class Service:
    config: ServerConfig
    input_processor: InputProcessor
    client: EngineClient | ReplicaClient
    metrics: Metrics
    model: str  # where the weights came from
    adapters: AdapterNames
    tracer: "Tracer | None" = None
    created: int = field(default_factory=lambda: int(time()))

    @property
    def names(self) -> list[str]:
        return self.config.served_model_name or [self.model]

    def adapter_key(self, model: str | None) -> str:
        """Empty for the base model."""
        if not model or model in self.names:
            return ""
        if found := self.adapters.read().get(model):
            return found[0]
        raise RequestError(f"The model {model[:200]!r} does not exist.", "model", 404)

    def name_in_reply(self, model: str | None) -> str:
        return model if model and model not in self.names else self.names[0]

    async def stats(self) -> EngineStats:
        return msgspec.convert(await self.client.call("stats"), EngineStats)


@asynccontextmanager
async def open_service(
    config: ServerConfig,
    input_processor: InputProcessor,
    model: str,
    link: Link | ReplicaLinks,
    cells: "memoryview[float]",
    rank: int = 0,
) -> AsyncIterator[Service]:
    metrics = Metrics(cells, rank)
    client = (
        EngineClient(link, rank, metrics) if isinstance(link, Link) else ReplicaClient(link, rank, metrics)
    )
    service = Service(
        config, input_processor, client, metrics, model, AdapterNames(config, input_processor, link.folder)
    )
    if config.otlp_traces_endpoint:
        from paceline.server.tracing import Tracer

        service.tracer = Tracer(config.otlp_traces_endpoint, service.names[0])
    logging_stats = None if rank or config.disable_log_stats else asyncio.create_task(_log_stats(service))
    try:
        yield service
    finally:
        if logging_stats:
            logging_stats.cancel()
        service.client.close()
        if service.tracer:
            service.tracer.close()


async def _log_stats(service: Service) -> None:
    """One line for all front ends, and none while the server is idle."""
    before = (0.0, 0.0)
    with suppress(EngineDeadError):
        while True:
            await asyncio.sleep(LOG_SECONDS)
            totals = service.metrics.total("prompt_tokens"), service.metrics.total("generation_tokens")
            if totals == before and not service.metrics.total("open"):
                continue
            stats = await service.stats()
            log.info(
                "Tokens/s: %.0f in, %.0f out. Running %d, waiting %d. KV cache %.0f%%, prefix hits %.0f%%",
                *((now - then) / LOG_SECONDS for now, then in zip(totals, before, strict=True)),
                stats.running,
                stats.waiting,
                100 * stats.used_blocks / max(stats.total_blocks, 1),
                100 * stats.prefix_hit_tokens / max(stats.prefix_queried_tokens, 1),
            )
            before = totals
