"""A launched server's process, kept by a supervisor, and its log."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Self, cast

from paceline_bench.engines import supervisor
from paceline_bench.engines.command import HOST, Command
from paceline_bench.engines.gpus import visible_gpus
from paceline_bench.errors import ServerError

GPU_RETURN_S = 60
GPU_SLACK_MIB = 512


def free_ports(wanted: dict[str, int | None]) -> dict[str, int]:
    """All differ. Refuses a port in use: whatever listens there would be measured in the engine's place."""
    ports = {}
    with contextlib.ExitStack() as held:
        for name, port in wanted.items():
            try:
                ports[name] = held.enter_context(socket.create_server((HOST, port or 0))).getsockname()[1]
            except OSError as error:
                raise ServerError(f"port {port} cannot be used: {os.strerror(error.errno or 0)}") from None
    return ports


class ServerProcess:
    def __init__(self, command: Command, log: Path, secrets: list[str]) -> None:
        self.command, self.log, self.secrets = command, log, secrets
        self.env = {**os.environ, **command.env}
        self.gpus = visible_gpus(command.env)

    def __enter__(self) -> Self:
        self.used_before = [gpu.used_mib() for gpu in self.gpus]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        orders = {
            "command": self.command.words,
            "env": self.env,
            "cleanup": self.command.cleanup,
            "secrets": self.secrets,
        }
        self.orders = cast(IO[bytes], self.supervisor.stdin)
        self.orders.write(json.dumps(orders).encode() + b"\n")
        self.orders.flush()
        return self

    def __exit__(self, *_: object) -> None:
        self.orders.close()
        self.supervisor.wait()
        deadline = time.monotonic() + GPU_RETURN_S
        for gpu, before in zip(self.gpus, self.used_before, strict=True):
            while gpu.used_mib() > before + GPU_SLACK_MIB and time.monotonic() < deadline:
                time.sleep(0.1)

    def exit_status(self, within_s: float = 0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.supervisor.wait(within_s)
        return self.supervisor.returncode

    def log_text(self) -> str:
        return self.log.read_text(errors="replace")

    def log_tail(self) -> str:
        lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.log_text()[-4000:]).strip().splitlines()
        ending = "\n".join(lines[-8:])[-1200:]
        return f"Its log, logs/{self.log.name}, " + (f"ends:\n{ending}" if ending else "is empty.")
