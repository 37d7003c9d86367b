"""Starts each data-parallel replica's engine core in a process of its own."""

import gc
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.host import available_cores
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.link import Link
from paceline.messages import EngineInfo
from paceline.server.processes.allocator import limit_malloc_arenas, release_free_memory
from paceline.server.processes.devices import replica_environments
from paceline.server.processes.router import ReplicaLinks, Router
from paceline.server.settings import ServerConfig

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

StartEngine = Callable[[EngineConfig], "EngineCore"]


def fork(name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Run `target` in a child process that leaves signals to its parent, and never outlives it."""

    def exit_with_parent(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(
            target=exit_with_parent, args=[multiprocessing.parent_process()], daemon=True
        ).start()
        try:
            target(*arguments)
        except Exception:
            # multiprocessing's own exit would wait for this process's children, which ignore its SIGTERM.
            traceback.print_exc()
            os._exit(1)

    process = multiprocessing.get_context("fork").Process(target=run, name=name)
    process.start()
    return process


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """End the process when a thread fails, as the workers' monitor may while the main loop sleeps."""
    logging.getLogger("paceline").error("%s", failure.exc_value)
    os._exit(1)


class EngineProcess:
    """The parent's handle on one engine core's process."""

    def __init__(self, name: str, start: Callable[[], "EngineCore"], folder: str) -> None:
        self._pipe, childs_pipe = multiprocessing.Pipe(duplex=False)
        self.process = fork(name, self._run, start, Link(folder), childs_pipe)
        self.link = Link(folder, sentinel=self.process.sentinel)
        childs_pipe.close()

    def wait_until_loaded(self) -> EngineInfo:
        try:
            info_or_error = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=EngineInfo | str)
        except EOFError:
            self.process.join()
            raise SystemExit(
                f"paceline: the engine exited with status {self.process.exitcode} at start"
            ) from None
        if isinstance(info_or_error, str):
            raise ConfigError(info_or_error)
        return info_or_error

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    @staticmethod
    def _run(start: Callable[[], "EngineCore"], link: Link, pipe: Connection) -> None:
        threading.excepthook = _exit_on_thread_error
        limit_malloc_arenas(available_cores())
        try:
            engine_core = start()
        except ConfigError as error:
            pipe.send_bytes(msgspec.msgpack.encode(str(error)))
            return
        engine_proc = EngineCoreProc(engine_core, link)
        pipe.send_bytes(msgspec.msgpack.encode(engine_core.info))
        gc.freeze()
        engine_proc.run(on_idle=release_free_memory)


class Replicas:
    """The server's engine processes, one for each data-parallel replica."""

    def __init__(self, engines: list[EngineProcess], round_robin: bool, prefix_caching: bool) -> None:
        self.processes = [engine.process for engine in engines]
        self._engines = engines
        self._round_robin = round_robin
        self._prefix_caching = prefix_caching
        self._kv_cache_tokens: list[int] = []

    def wait_until_loaded(self) -> EngineInfo:
        """Return the info of the replica with the shortest context, with all replicas' KV cache size."""
        infos = [engine.wait_until_loaded() for engine in self._engines]
        self._kv_cache_tokens = [info.kv_cache_tokens for info in infos]
        shortest = min(infos, key=lambda info: info.max_model_len)
        return msgspec.structs.replace(shortest, kv_cache_tokens=sum(self._kv_cache_tokens))

    def link(self, num_clients: int) -> Link | ReplicaLinks:
        """Return what the front ends connect to. A single replica needs no router."""
        links = [engine.link for engine in self._engines]
        if len(links) == 1:
            return links[0]
        prefix_cache_tokens = [tokens if self._prefix_caching else 0 for tokens in self._kv_cache_tokens]
        return ReplicaLinks(links, Router(prefix_cache_tokens, num_clients, self._round_robin))


@contextmanager
def start_replicas(config: EngineConfig, server: ServerConfig, start: StartEngine) -> Iterator[Replicas]:
    """Fork the engine processes and yield at once, while they load the model."""

    def start_replica(environment: dict[str, str]) -> "EngineCore":
        os.environ.update(environment)
        return start(replace(config, data_parallel_size=1))

    engines = []
    with ExitStack() as stack:
        for index, environment in enumerate(replica_environments(config)):
            # Not under TMPDIR, which may be longer than a socket's path can be.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-", dir="/tmp"))
            engines.append(
                EngineProcess(f"paceline-engine-{index}", partial(start_replica, environment), folder)
            )
            stack.callback(engines[-1].stop)
        round_robin = server.data_parallel_routing == "round_robin"
        yield Replicas(engines, round_robin, config.enable_prefix_caching)
