"""The interface for starting workers, and its implementation with local processes."""

import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

import torch

from paceline.config import EngineConfig
from paceline.worker.distributed.worker_process import run_worker

LOOPBACK = "127.0.0.1"


class Launcher(Protocol):
    endpoint: str  # for the executor's socket to bind
    store: str
    hosts: list[str]  # by rank

    def start(self, specs: Sequence[bytes]) -> None: ...

    def wait_for_exit(self, timeout: float) -> str | None:
        """Wait up to `timeout` seconds for any worker to exit. Return what happened to it, if one did."""

    def stop(self) -> None: ...


class LocalLauncher:
    def __init__(self, config: EngineConfig) -> None:
        # Only its owner may enter it. Not under TMPDIR, which may be longer than a socket's path can be.
        self._folder = tempfile.mkdtemp(prefix="paceline-", dir="/tmp")
        self.endpoint, self.store = f"ipc://{self._folder}/executor", f"{self._folder}/store"
        self.hosts = [LOOPBACK] * config.world_size
        self._on_gpu = config.device != "cpu" and torch.cuda.is_available()
        self._processes: list[BaseProcess] = []

    def start(self, specs: Sequence[bytes]) -> None:
        # A fork server imports once for all, but any import that touched CUDA would break its children.
        context: Any = multiprocessing.get_context("spawn" if self._on_gpu else "forkserver")
        context.set_forkserver_preload(
            [__name__, "transformers.modeling_rope_utils", "transformers.models.llama.configuration_llama"]
        )
        for rank, spec in enumerate(specs):
            level = logging.getLogger("paceline").getEffectiveLevel() if not rank else logging.WARNING
            arguments = spec, self._folder, level, dict(os.environ)
            process = context.Process(target=_run, args=arguments, daemon=True)
            process.start()
            self._processes.append(process)

    def wait_for_exit(self, timeout: float) -> str | None:
        sentinels = [process.sentinel for process in self._processes]
        if not (ready := wait(sentinels, timeout)):
            return None
        rank = sentinels.index(ready[0])  # type: ignore[arg-type]
        self._processes[rank].join()
        return f"worker {rank} exited with status {self._processes[rank].exitcode}"

    def stop(self) -> None:
        for process in self._processes:
            if process.is_alive():
                process.kill()
        for process in self._processes:
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def _run(spec: bytes, folder: str, log_level: int, environment: dict[str, str]) -> None:
    """Run a worker that leaves Ctrl-C to its parent, and exits when the parent does."""

    def exit_with(parent: BaseProcess) -> None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    # A fork server has the environment of the first engine, which may name another bucket's endpoint or keys.
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("paceline").setLevel(log_level)
    run_worker(spec)
