"""The real client, pointed at the server of known timing."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline_bench.calibration import truth_server
from paceline_bench.client.pool import ClientPool
from paceline_bench.engines.launch import start
from paceline_bench.engines.running import Running
from paceline_bench.results.records import PassInfo, Record
from paceline_bench.results.rows import Row
from paceline_bench.results.summary import build_row
from paceline_bench.runner.cells import expand
from paceline_bench.runner.sender import Sender
from paceline_bench.runner.timed import run_pass
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Engine, Suite
from paceline_bench.suite.timed import TimedTest
from paceline_bench.suite.validation import validate

MODEL = "random:tiny"
COMMAND = [sys.executable, "-P", truth_server.__file__, "--port", "{port}"]


@dataclass
class Reading:
    record: Record
    row: Row
    truth: dict[str, Any]
    """What the server saw."""


@dataclass
class Rig:
    running: Running
    pool: ClientPool

    def truth(self) -> dict[str, Any]:
        """Since it was last asked."""
        return self.running.server.json("/truth")

    def measure(self, count: int, output_len: int, **settings: Any) -> Reading:
        workload = {"num_prompts": count, "input_len": 32, "output_len": output_len}
        test = {
            "name": "calibration",
            "type": "serving",
            "workload": workload,
            "client_processes": 1,
        } | settings
        engines = {"truth": {"kind": "openai", "url": self.running.server.url}}
        (cell,) = expand(
            validate(Suite, {"model": MODEL, "engines": engines, "tests": [test]}, "calibration")
        )
        assert isinstance(cell.test, TimedTest)
        sender = Sender(cell.test, self.running, self.pool, MODEL, 0, (0,), lambda finished, total: None)
        self.truth()
        record = run_pass(sender, PassInfo(cell=cell.info))
        return Reading(record, build_row(cell.info, [record], 1, [99]), self.truth())


@contextlib.contextmanager
def rig(pool: ClientPool, **flags: Any) -> Iterator[Rig]:
    launch = Launch("truth", Engine(kind="openai", command=COMMAND, args=flags), MODEL)
    with tempfile.TemporaryDirectory() as folder, start(launch, "completions", Path(folder)) as running:
        yield Rig(running, pool)
