"""Starts each replica's step loop in a process of its own."""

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
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.link import Link
from paceline.messages import EngineInfo
from paceline.server.processes.devices import replica_environments
from paceline.server.processes.router import ReplicaLinks, Router
from paceline.server.settings import ServerConfig

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

StartEngine = Callable[[EngineConfig], "EngineCore"]


def fork(name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Run `target` in a child that leaves signals to its parent, and never outlives it."""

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
        except Exception:  # multiprocessing would first wait for our children, which ignore its signal
            traceback.print_exc()
            os._exit(1)

    process = multiprocessing.get_context("fork").Process(target=run, name=name)
    process.start()
    return process


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Such as the one that watches the workers, which may fail while the loop sleeps."""
    logging.getLogger("paceline").error("%s", failure.exc_value)
    os._exit(1)


class EngineProcess:
    def __init__(self, name: str, start: Callable[[], "EngineCore"], folder: str) -> None:
        self._folder = folder
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = fork(name, self._run, start, theirs)
        theirs.close()

    def wait_until_loaded(self) -> EngineInfo:
        try:
            outcome = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=EngineInfo | str)
        except EOFError:
            self.process.join()
            raise SystemExit(
                f"paceline: the engine exited with status {self.process.exitcode} at start"
            ) from None
        if isinstance(outcome, str):
            raise ConfigError(outcome)
        return outcome

    def connect(self, ranks: int) -> Link:
        """Have the loop serve this many front ends."""
        self._pipe.send_bytes(bytes([ranks]))
        self._pipe.recv_bytes()
        return Link(self._folder, ranks, self.process.sentinel)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def _run(self, start: Callable[[], "EngineCore"], pipe: Connection) -> None:
        threading.excepthook = _exit_with_thread
        try:
            loop = start()
        except ConfigError as error:
            return pipe.send_bytes(msgspec.msgpack.encode(str(error)))
        pipe.send_bytes(msgspec.msgpack.encode(loop.info))
        host = EngineCoreProc(loop, Link(self._folder, pipe.recv_bytes()[0]))
        pipe.send_bytes(b"listening")
        gc.freeze()
        return host.run()


class Replicas:
    """The server's step loops. Front ends talk to a lone one directly, with no router."""

    def __init__(self, loops: list[EngineProcess], round_robin: bool, caching: bool) -> None:
        self.processes = [loop.process for loop in loops]
        self._loops, self._round_robin, self._caching = loops, round_robin, caching
        self._cache_tokens: list[int] = []

    def wait_until_loaded(self) -> EngineInfo:
        """What any of them can serve, and what their caches hold together."""
        infos = [loop.wait_until_loaded() for loop in self._loops]
        self._cache_tokens = [info.kv_cache_tokens for info in infos]
        least = min(infos, key=lambda info: info.max_model_len)
        return msgspec.structs.replace(least, kv_cache_tokens=sum(self._cache_tokens))

    def connect(self, ranks: int) -> Link | ReplicaLinks:
        links = [loop.connect(ranks) for loop in self._loops]
        if len(links) == 1:
            return links[0]
        held = [tokens if self._caching else 0 for tokens in self._cache_tokens]
        return ReplicaLinks(links, Router(held, ranks, self._round_robin))


@contextmanager
def start_replicas(config: EngineConfig, server: ServerConfig, start: StartEngine) -> Iterator[Replicas]:
    """Returns at once; the model loads meanwhile."""

    def start_one(environment: dict[str, str]) -> "EngineCore":
        os.environ.update(environment)
        return start(replace(config, data_parallel_size=1))

    loops = []
    with ExitStack() as stack:
        for index, environment in enumerate(replica_environments(config)):
            # Not under TMPDIR, which may be longer than a socket's path can be.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-", dir="/tmp"))
            loops.append(EngineProcess(f"paceline-loop-{index}", partial(start_one, environment), folder))
            stack.callback(loops[-1].stop)
        yield Replicas(loops, server.data_parallel_routing == "round_robin", config.enable_prefix_caching)
