"""The routes for running a server: health, version, metrics, the prefix cache and the profiler."""

from pathlib import Path
from time import time_ns

from paceline.frontend.params import RequestError
from paceline.server.openai.schemas import Json
from paceline.server.processes.replica_client import ReplicaClient
from paceline.server.service import Service
from paceline.version import __version__

# The fields of `EngineInfo` that `/version` reports.
VERSION_FIELDS = (
    "device",
    "dtype",
    "quantization",
    "vocab_size",
    "max_model_len",
    "kv_cache_tokens",
    "task",
    "media",
)


async def health(service: Service) -> str:
    if service.client.dead:
        raise RequestError("The engine has stopped.", status=503)
    return service.client.health() if isinstance(service.client, ReplicaClient) else ""


async def version(service: Service) -> Json:
    info = service.input_processor.info
    return {"version": __version__} | {name: getattr(info, name) for name in VERSION_FIELDS}


async def metrics(service: Service) -> str:
    page = await service.metrics.page(service.names[0], service.input_processor.info, await service.stats())
    return page + service.client.metrics_page() if isinstance(service.client, ReplicaClient) else page


async def reset_prefix_cache(service: Service) -> str:
    await service.client.call("reset_prefix_cache")
    return ""


async def start_profile(service: Service) -> str:
    await service.client.call("start_profile")
    return ""


async def stop_profile(service: Service) -> Json:
    path = Path(service.config.profiler_dir or "", f"paceline-{time_ns()}.trace.json").absolute()
    await service.client.call("stop_profile", str(path))
    return {"trace": str(path)}
