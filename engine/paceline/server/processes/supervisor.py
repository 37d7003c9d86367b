"""Runs the front-end processes beside the step loops, until a signal comes or serving cannot go on."""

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
from paceline.server.processes.engines import Replicas, fork
from paceline.server.service import open_service
from paceline.server.settings import ServerConfig

log = logging.getLogger("paceline")

EXIT_SECONDS = 5  # after the drain; a front end that takes longer is killed


def serve(replicas: Replicas, engine: EngineConfig, frontend: FrontendConfig, config: ServerConfig) -> int:
    """Returns the exit status."""
    _check_before_loading(config)
    assets = Assets(engine, frontend)
    info = replicas.wait_until_loaded()
    check_adapter_names(config, engine.model, info)
    ranks = config.api_server_count or _default_front_ends(info, engine.data_parallel_size)
    link = replicas.connect(ranks)
    sockets = listen(config.host, config.port, ranks)
    port = sockets[0].getsockname()[1]
    cells = shared_cells(ranks)
    _raise_open_file_limit()

    async def run_front_end(rank: int) -> None:
        for other in sockets[rank + 1 :]:
            other.close()
        input_processor = InputProcessor(assets, info, engine.seed, rank, ranks)
        async with open_service(config, input_processor, engine.model, link, cells, rank) as service:
            await http_server(service).serve([sockets[rank]])

    gc.freeze()
    gc.set_threshold(20_000)  # requests make few cycles, and a collection stalls every stream
    front_ends: list[BaseProcess] = []
    try:
        for rank in range(ranks):
            front_ends.append(
                fork(f"paceline-http-{rank}", lambda rank: uvloop.run(run_front_end(rank)), rank)
            )
            sockets[rank].close()
        scheme, host = "https" if config.ssl_certfile else "http", config.host
        log.info("Serving %s at %s://%s:%d", engine.model, scheme, f"[{host}]" if ":" in host else host, port)
        return _supervise(replicas.processes, front_ends, config.shutdown_timeout)
    finally:
        for process in front_ends:
            process.kill()
            process.join()


def _supervise(loops: list[BaseProcess], front_ends: list[BaseProcess], drain_seconds: int) -> int:
    try:
        ended = _wait_for_the_end(loops, front_ends)
        # A signal to the whole group may end an idle front end before it is seen here.
        failed = ended in loops or ended.exitcode != 0
        if failed:
            log.error("%s exited with status %s: shutting down", ended.name, ended.exitcode)
        if ended in loops:  # nothing can finish, so wait for no client that is slow to take its error
            drain_seconds = 0
    except KeyboardInterrupt:
        log.info("Shutting down: open requests have %d s to finish", drain_seconds)
        failed = False
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    deadline = monotonic() + drain_seconds + EXIT_SECONDS
    while (left := [process for process in front_ends if process.is_alive()]) and monotonic() < deadline:
        for process in left:
            process.terminate()  # again and again, as one that was still starting has ignored it
        left[0].join(1)
    return int(failed)


def _wait_for_the_end(loops: list[BaseProcess], front_ends: list[BaseProcess]) -> BaseProcess:
    """The first front end to exit, or the last loop."""
    running = {process.sentinel: process for process in [*loops, *front_ends]}
    while True:
        ended = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
        ended.join()
        if ended in front_ends or not (left := len(running) - len(front_ends)):
            return ended
        log.error("%s exited with status %s: serving on with %d left", ended.name, ended.exitcode, left)


def _default_front_ends(info: EngineInfo, replicas: int) -> int:
    """A GPU can outrun one front end. A CPU cannot, and needs its cores for the model."""
    if info.device.startswith("cpu"):
        return 1
    return max(1, min(4 * replicas, 64, available_cores() // 3))


def _check_before_loading(config: ServerConfig) -> None:
    listen(config.host, config.port, 0)
    check_tls(config)
    if config.otlp_traces_endpoint:
        import paceline.server.tracing  # noqa: F401 (which names its extra, if that is missing)
    try:
        if config.trace_folder:
            Path(config.trace_folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"torch_profiler_dir cannot be made: {error}") from None


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 10240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
