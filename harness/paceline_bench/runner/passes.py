"""Runs one pass of one cell on a server that is up."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paceline_bench.checkpoints.locate import write_if_random
from paceline_bench.client.pool import ClientPool
from paceline_bench.engines.probes import check_adapters
from paceline_bench.engines.running import RunningServer
from paceline_bench.errors import NO_SUCH_ROUTE, BadInput
from paceline_bench.results.records import PassInfo, Record
from paceline_bench.results.remarks import Remark
from paceline_bench.runner.cells import Cell
from paceline_bench.runner.sender import Sender
from paceline_bench.runner.timed import SenderLoad
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest, ToolCallsTest
from paceline_bench.suite.timed_base import TimedTest

OPTIONAL_ENDPOINTS = ("responses", "messages", "embeddings", "rerank", "transcriptions")
"""A server that lacks one of these is skipped for it, not failed."""


@dataclass(kw_only=True)
class ServerPass:
    """The `PassRunner` that the runner hands to a test."""

    cell: Cell
    info: PassInfo
    running: RunningServer
    pool: ClientPool
    folder: Path
    prompt_seed: int
    suite_tokenizer: str | None
    warmed_up: dict[str, list[Remark]]
    """The cells that have warmed up on this start of the server, by id, each with its warm-up's notes."""
    on_progress: Callable[[int, int], None]

    def time_load(self, test: TimedTest) -> Record:
        cell, info = self.cell, self.info
        content_seed = (self.prompt_seed, cell.info.case, info.repeat)
        sender = Sender(
            test, self.running, self.pool, cell.tokenizer, cell.seed, content_seed, self.on_progress
        )
        load = SenderLoad(sender, info, self.warmed_up.get(cell.info.id, []))
        try:
            check_adapters(self.running, test.workload.adapter_names)
            if cell.info.id not in self.warmed_up:
                test.warm_up(load)
                self.warmed_up[cell.info.id] = load.warm_up_notes
            record = test.measure(load)
        except BadInput as error:
            info.problems.append(Remark.of("test_could_not_run", f"The test could not run: {error}."))
            return Record(info)
        refusals = {f"http_{status}" for status in NO_SUCH_ROUTE}
        if test.endpoint in OPTIONAL_ENDPOINTS and record.requests and set(record.requests.error) <= refusals:
            info.skipped = f"{cell.launch.name} has no {test.endpoint} endpoint."
            return Record(info)
        return record

    def collect_answers(self, test: AccuracyTest) -> Record:
        from paceline_bench.accuracy.evaluate import collect_answers

        write_if_random(self.cell.launch.model)  # Its tokenizer is needed, even if we launched no server.
        collect_answers(test, self.running.server, self.info, self.folder, self.suite_tokenizer)
        return Record(self.info)

    def collect_tool_calls(self, test: ToolCallsTest) -> Record:
        from paceline_bench.accuracy.evaluate import collect_tool_calls

        collect_tool_calls(test, self.running.server, self.info, self.folder)
        return Record(self.info)

    def collect_generations(self, test: FidelityTest) -> Record:
        from paceline_bench.accuracy.evaluate import collect_generations

        write_if_random(self.cell.launch.model)
        collect_generations(test, self.running.server, self.info, self.folder)
        return Record(self.info)
