"""`paceline serve`'s parent process: starts the front ends, watches them and the engines, and shuts down."""

import gc
import logging
import resource
import signal
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic

import uvloop

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.settings import FrontendConfig
from paceline.host import available_cores
from paceline.messages import EngineInfo
from paceline.server.http import check_tls, http_server, listen
from paceline.server.lora_registry import check_adapter_names
from paceline.server.metrics import shared_cells
from paceline.server.processes.allocator import limit_malloc_arenas
from paceline.server.processes.engines import Replicas, fork
from paceline.server.service import open_service
from paceline.server.settings import ServerConfig
from paceline.server.store import SharedStore
from paceline.startup import freeze_heap

log = logging.getLogger("paceline")

EXIT_SECONDS = 5  # after the shutdown timeout, how long a front end has to exit before it is killed


def serve(replicas: Replicas, engine: EngineConfig, frontend: FrontendConfig, config: ServerConfig) -> int:
    """Serve until a signal comes, a front end exits or every engine has. Return the exit status."""
    _check_before_loading(config)
    store = SharedStore(config.response_store_bytes, config.response_store_seconds)
    assets = Assets(engine, frontend)
    info = replicas.wait_until_loaded()
    check_adapter_names(config, engine.model, info)
    num_front_ends = config.api_server_count or _default_front_ends(info, engine.data_parallel_size)
    link = replicas.link(num_front_ends)
    sockets = listen(config.host, config.port, num_front_ends)
    port = sockets[0].getsockname()[1]
    cells = shared_cells(num_front_ends)
    _raise_open_file_limit()

    async def run_front_end(index: int) -> None:
        for other in sockets[index + 1 :]:
            other.close()
        input_processor = InputProcessor(assets, info, engine.seed, index, num_front_ends)
        async with open_service(config, input_processor, engine.model, link, cells, store, index) as service:
            await http_server(service).serve([sockets[index]])

    freeze_heap()
    gc.set_threshold(20_000)  # a collection stalls every stream, so no cycle may hold a request
    limit_malloc_arenas(1)  # a front end's threads mostly take turns with the GIL
    front_ends: list[BaseProcess] = []
    try:
        for index in range(num_front_ends):
            front_ends.append(
                fork(f"paceline-http-{index}", lambda index: uvloop.run(run_front_end(index)), index)
            )
            sockets[index].close()
        scheme, host = "https" if config.ssl_certfile else "http", config.host
        if assets.template.exists:
            log.info("Chat format: %s", assets.chat_format.describe())
        log.info("Serving %s at %s://%s:%d", engine.model, scheme, f"[{host}]" if ":" in host else host, port)
        return _supervise(replicas.processes, front_ends, config.shutdown_timeout)
    finally:
        for process in front_ends:
            process.kill()
            process.join()


def _supervise(engines: list[BaseProcess], front_ends: list[BaseProcess], shutdown_timeout: int) -> int:
    try:
        ended = _wait_for_fatal_exit(engines, front_ends)
        # A signal to the whole group may end an idle front end before it is seen here.
        failed = ended in engines or ended.exitcode != 0
        if failed:
            log.error("%s exited with status %s: shutting down", ended.name, ended.exitcode)
        if ended in engines:  # no request can finish, so do not wait for clients that read their error slowly
            shutdown_timeout = 0
    except KeyboardInterrupt:
        log.info("Shutting down: open requests have %d s to finish", shutdown_timeout)
        failed = False
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    deadline = monotonic() + shutdown_timeout + EXIT_SECONDS
    while (left := [process for process in front_ends if process.is_alive()]) and monotonic() < deadline:
        for process in left:
            process.terminate()  # repeatedly, since a front end that is still starting ignores it
        left[0].join(1)
    return int(failed)


def _wait_for_fatal_exit(engines: list[BaseProcess], front_ends: list[BaseProcess]) -> BaseProcess:
    """Wait for any front end to exit, or for the last engine, and return that process."""
    running = {process.sentinel: process for process in [*engines, *front_ends]}
    while True:
        ended = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
        ended.join()
        if ended in front_ends or not (left := len(running) - len(front_ends)):
            return ended
        log.error(
            "%s exited with status %s: still serving with %d replicas", ended.name, ended.exitcode, left
        )


def _default_front_ends(info: EngineInfo, replicas: int) -> int:
    """A GPU can outrun one front end. A CPU cannot, and needs its cores for the model."""
    if info.device.startswith("cpu"):
        return 1
    return max(1, min(4 * replicas, 64, available_cores() // 3))


def _check_before_loading(config: ServerConfig) -> None:
    listen(config.host, config.port, 0)
    check_tls(config)
    if config.otlp_traces_endpoint:
        import paceline.server.tracing  # noqa: F401 (raises if the extra is not installed)
    try:
        if config.profiler_dir:
            Path(config.profiler_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"torch_profiler_dir cannot be made: {error}") from None


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 10240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
