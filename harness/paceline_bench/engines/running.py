"""A running server as the runner sees it: its handle, its kind, its processes and its GPUs."""

from dataclasses import dataclass, field
from typing import Any

from paceline_bench.engines.gpus import Device
from paceline_bench.engines.kind import Kind
from paceline_bench.engines.process import ServerProcess
from paceline_bench.engines.server import Server
from paceline_bench.results.remarks import Remark


@dataclass
class RunningServer:
    server: Server
    kind: Kind
    args: dict[str, Any]
    """The settings that the suite gives it. A server at a URL was started without them."""
    process: ServerProcess | None = None
    """None for a server at a URL."""
    notes: list[Remark] = field(default_factory=list)
    """For every row that it serves."""
    parts: list["RunningServer"] = field(default_factory=list)
    gpus: list[Device] = field(default_factory=list)
    """The GPUs that it and its parts compute on."""

    @property
    def processes(self) -> list[ServerProcess]:
        return [member.process for member in (self, *self.parts) if member.process]

    def request_stop(self) -> None:
        """Tell all its processes to stop, without waiting for them."""
        for process in self.processes:
            process.request_stop()

    def count_compiles(self) -> int:
        """Return how often its logs have said that requests waited for a kernel to compile."""
        return sum(
            member.process.log_text().count(member.kind.compile_notice)
            for member in (self, *self.parts)
            if member.process and member.kind.compile_notice
        )

    def exit_message(self, within_s: float = 0) -> str | None:
        """If one of its processes has exited, or does within `within_s`, return a message that says so."""
        for member in (self, *self.parts):
            if member.process and (status := member.process.exit_status(within_s)) is not None:
                name = "The server" if member is self else f"Its part {member.server.engine}"
                return f"{name} exited with status {status}. {member.process.log_tail()}"
        return None
