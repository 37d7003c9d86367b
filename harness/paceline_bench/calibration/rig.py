"""Runs the real load client against the mock server whose timings are known."""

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
from paceline_bench.engines.running import RunningServer
from paceline_bench.results.records import PassInfo, Record
from paceline_bench.results.rows import Row
from paceline_bench.results.summary import build_row
from paceline_bench.runner.cells import expand
from paceline_bench.runner.sender import Sender
from paceline_bench.runner.timed import run_pass
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Engine, Suite
from paceline_bench.suite.timed_base import TimedTest
from paceline_bench.suite.validation import validate

MODEL = "random:tiny"
COMMAND = [sys.executable, "-P", truth_server.__file__, "--port", "{port}"]


@dataclass
class Reading:
    """One pass, as the client measured it and as the server saw it."""

    record: Record
    row: Row
    truth: dict[str, Any]
    """The server's own account, from its /truth route."""


@dataclass
class Rig:
    running: RunningServer
    pool: ClientPool

    def truth(self) -> dict[str, Any]:
        """Return the server's account of the requests since this was last called."""
        return self.running.server.json("/truth")

    def measure(self, count: int, output_len: int, **settings: Any) -> Reading:
        """Send one pass of a serving test. `settings` are further keys of that test."""
        workload = {"num_prompts": count, "input_len": 32, "output_len": output_len}
        test = {
            "name": "calibration",
            "type": "serving",
            "workload": workload,
            "client_processes": 1,
            "sample_server_s": None,
        } | settings
        engines = {"truth": {"kind": "openai", "url": self.running.server.url}}
        (cell,) = expand(
            validate(Suite, {"model": MODEL, "engines": engines, "tests": [test]}, "calibration")
        )
        assert isinstance(cell.test, TimedTest)
        sender = Sender(
            test=cell.test,
            running=self.running,
            pool=self.pool,
            tokenizer=MODEL,
            seed=0,
            content_seed=(0,),
            on_progress=lambda finished, total: None,
        )
        self.truth()  # Discards the readiness probes.
        record = run_pass(sender, PassInfo(cell=cell.info))
        return Reading(record, build_row(cell.info, [record], 1, [99]), self.truth())


@contextlib.contextmanager
def rig(pool: ClientPool, **flags: Any) -> Iterator[Rig]:
    """Start the mock server with these flags, and stop it afterwards."""
    launch = Launch("truth", Engine(kind="openai", command=COMMAND, args=flags), MODEL)
    with tempfile.TemporaryDirectory() as folder, start(launch, "completions", Path(folder)) as running:
        yield Rig(running, pool)
