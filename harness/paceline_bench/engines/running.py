"""A server with what the harness knows beside its handle: its kind, its processes, its GPUs."""

from dataclasses import dataclass, field
from itertools import chain

from paceline_bench.engines.gpus import Device
from paceline_bench.engines.kind import Kind
from paceline_bench.engines.process import ServerProcess
from paceline_bench.engines.server import Server


@dataclass
class Running:
    server: Server
    kind: Kind
    process: ServerProcess | None = None
    notes: list[str] = field(default_factory=list)
    parts: list["Running"] = field(default_factory=list)

    @property
    def processes(self) -> list[ServerProcess]:
        return [each.process for each in (self, *self.parts) if each.process]

    @property
    def gpus(self) -> list[Device]:
        used = self.process.gpus[: self.server.facts.gpus] if self.process else []
        return list({gpu.uuid: gpu for gpu in chain(used, *(part.gpus for part in self.parts))}.values())

    def count_compiles(self) -> int:
        return sum(
            each.process.log_text().count(each.kind.compile_notice)
            for each in (self, *self.parts)
            if each.process and each.kind.compile_notice
        )

    def death(self, within_s: float = 0) -> str | None:
        for each in (self, *self.parts):
            if each.process and (status := each.process.exit_status(within_s)) is not None:
                name = "The server" if each is self else f"Its part {each.server.engine}"
                return f"{name} exited with status {status}. {each.process.log_tail()}"
        return None
