"""A launched server's process tree, its log and its GPUs."""

import contextlib
import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Self, cast

import psutil

from paceline_bench.engines import supervisor
from paceline_bench.engines.command import HOST, Command
from paceline_bench.engines.gpus import Device, visible_gpus
from paceline_bench.errors import ServerError
from paceline_bench.suite.secrets import Redactor

GPU_RELEASE_TIMEOUT_S = 60
GPU_SLACK_MIB = 512
"""A GPU counts as released when it uses no more than this beyond what it used before the server."""
CUDA_CONTEXT_MIB = 128
"""A process that computes on a GPU takes at least this much of its memory."""
TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def free_ports(wanted: dict[str, int | None]) -> dict[str, int]:
    """Return a distinct free port for each name, or the port that is asked for.

    A port in use is an error, since whatever listens there would be measured in the engine's place.
    """
    ports = {}
    with contextlib.ExitStack() as held:
        for name, port in wanted.items():
            try:
                ports[name] = held.enter_context(socket.create_server((HOST, port or 0))).getsockname()[1]
            except OSError as error:
                raise ServerError(f"port {port} cannot be used: {os.strerror(error.errno or 0)}") from None
    return ports


class ServerProcess:
    """Runs a command under a supervisor for as long as the context lasts."""

    def __init__(self, command: Command, log: Path, redactor: Redactor) -> None:
        self.command, self.log, self.redactor = command, log, redactor
        self.env = {**os.environ, **command.env}
        self.visible_gpus = visible_gpus(command.env)

    def __enter__(self) -> Self:
        self.used_before = {gpu.uuid: gpu.used_mib() for gpu in self.visible_gpus}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        container = self.command.container
        job = {
            "command": self.command.words,
            "env": self.env,
            "cleanup": container and ["docker", "rm", "--force", container],
            "redactions": self.redactor.rules,
        }
        self.pipe = cast(IO[bytes], self.supervisor.stdin)
        self.pipe.write(json.dumps(job).encode() + b"\n")
        self.pipe.flush()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the server, and wait for its GPU memory, which the next server will need."""
        self.request_stop()
        self.supervisor.wait()
        deadline = time.monotonic() + GPU_RELEASE_TIMEOUT_S
        for gpu in self.visible_gpus:
            while self._growth_mib(gpu) > GPU_SLACK_MIB and time.monotonic() < deadline:
                time.sleep(0.1)

    def request_stop(self) -> None:
        self.pipe.close()

    def exit_status(self, within_s: float = 0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.supervisor.wait(within_s)
        return self.supervisor.returncode

    def tree(self) -> list[psutil.Process]:
        """Return the server's processes. For a container, that is only Docker's client."""
        try:
            return psutil.Process(self.supervisor.pid).children(recursive=True)
        except psutil.Error:
            return []

    def gpus_in_use(self, expected: int) -> list[Device]:
        """Return the GPUs on which the server computes. Call it once the server has generated.

        NVML names processes by the host's ids, which match ours only if neither the server nor the harness
        is in a container. Otherwise they are the GPUs whose memory has grown since the start. Where that
        cannot be read either, they are the first `expected` ones.
        """
        process_ids = {process.pid for process in self.tree()}
        if by_process := [gpu for gpu in self.visible_gpus if gpu.process_ids() & process_ids]:
            return by_process
        if any(map(math.isnan, self.used_before.values())):
            return self.visible_gpus[:expected]
        return [gpu for gpu in self.visible_gpus if self._growth_mib(gpu) >= CUDA_CONTEXT_MIB]

    def _growth_mib(self, gpu: Device) -> float:
        return gpu.used_mib() - self.used_before[gpu.uuid]

    def log_text(self) -> str:
        return self.log.read_text(errors="replace")

    def log_tail(self) -> str:
        """Return a sentence that names the log and quotes its last lines."""
        lines = TERMINAL_ESCAPE.sub("", self.log_text()[-4000:]).strip().splitlines()
        tail = "\n".join(lines[-8:])[-1200:]
        return f"Its log, logs/{self.log.name}, " + (f"ends:\n{tail}" if tail else "is empty.")
