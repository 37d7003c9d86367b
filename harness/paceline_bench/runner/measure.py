"""Starts each server in turn on this machine, and gives a record as each of its passes ends."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from rich.progress import Progress

from paceline_bench.checkpoints.locate import write_if_random
from paceline_bench.client.pool import ClientPool
from paceline_bench.engines.launch import start
from paceline_bench.engines.probes import STILL_ANSWERS_S, check_adapters, why_lost
from paceline_bench.engines.running import Running
from paceline_bench.errors import NO_SUCH_ROUTE, BadInput, ServerError
from paceline_bench.results.records import PassInfo, Record, ServerFacts
from paceline_bench.runner.preflight import reasons_to_skip
from paceline_bench.runner.provenance import short_paths
from paceline_bench.runner.sender import Sender
from paceline_bench.runner.terminal import say
from paceline_bench.runner.timed import run_pass, warm_up
from paceline_bench.suite.cells import Cell
from paceline_bench.suite.schema import Suite, TimedTest
from paceline_bench.suite.secrets import without_secrets
from paceline_bench.table import plain

Pass = tuple[Cell, int]
OPTIONAL_ENDPOINTS = ("embeddings", "rerank", "transcriptions")


def blank(cell: Cell, repeat: int, skipped: str | None = None) -> PassInfo:
    server = ServerFacts(kind=cell.launch.engine.kind)
    return PassInfo(cell=cell.info.model_copy(), repeat=repeat, server=server, skipped=skipped)


def failed(cell: Cell, repeat: int, problem: str) -> Record:
    return Record(blank(cell, repeat).model_copy(update={"server_failed": True, "problems": [problem]}))


@dataclass
class Measurer:
    suite: Suite
    folder: Path
    prompt_seed: int
    secrets: list[str]
    progress: Progress
    notes: list[str]
    """For every pass."""
    pool: ClientPool = field(default_factory=ClientPool)

    def records(self, starts: list[list[Pass]]) -> Generator[Record, None, None]:
        """Closing it stops the server that is up."""
        self.bar = self.progress.add_task("", total=1)
        self.keeps_prompts = any(test.type == "fidelity" for test in self.suite.tests)
        with self.pool:
            for passes in filter(None, starts):
                skipped = reasons_to_skip([[cell for cell, _ in passes]])
                for cell, repeat in passes:
                    if reason := skipped.get(cell.info.id):
                        yield self.cleaned(Record(blank(cell, repeat, reason)))
                queue = deque(each for each in passes if each[0].info.id not in skipped)
                while queue:
                    with closing(self.serve(queue)) as served:
                        yield from map(self.cleaned, served)

    def cleaned(self, record: Record) -> Record:
        """Without what no file should hold: secrets, this machine's paths, prompts that nothing reads."""
        told = record.info.model_dump(include={"server", "problems", "notes", "error_messages", "skipped"})
        told = without_secrets(told, self.secrets)
        told["server"] = short_paths(told["server"])
        if not self.keeps_prompts:
            for sample in record.info.samples:
                sample.prompt = sample.prompt_token_ids = None
        return Record(PassInfo(**vars(record.info) | told), record.requests)

    def show(self, text: str) -> None:
        self.progress.reset(self.bar, description=plain(text), total=1)

    def serve(self, passes: deque[Pass]) -> Generator[Record, None, None]:
        """Starts one server and takes passes from the queue until it is empty or the server is lost."""
        first = passes[0][0]
        endpoints = (cell.info.endpoint or "completions" for cell, _ in passes)
        endpoint = min(endpoints, key=OPTIONAL_ENDPOINTS.__contains__)
        say(self.progress, f"starting {first.launch.name}")
        self.show(f"waiting for {first.launch.name}")
        try:
            with start(first.launch, endpoint, self.folder, self.secrets) as running:
                notes: dict[str, list[str]] = {}
                while passes:
                    cell, repeat = passes.popleft()
                    record = self.measure(running, cell, repeat, notes)
                    info, limit = record.info, getattr(cell.test, "timeout_s", STILL_ANSWERS_S)
                    # A capacity search expects failures, and keeps only its best probe.
                    in_doubt = info.problems or info.error_messages or cell.info.type == "capacity"
                    if lost := why_lost(running, endpoint, limit) if in_doubt else running.death():
                        info.problems.insert(0, lost)
                        info.server_failed = True
                    yield record
                    if lost:
                        return
        except ServerError as error:
            # The other cells may use an endpoint that this server does have.
            lacks_route = error.status in NO_SUCH_ROUTE and endpoint in OPTIONAL_ENDPOINTS
            for cell, repeat in [passes.popleft() for _ in range(len(passes))]:
                if not lacks_route:
                    yield failed(cell, repeat, f"The server did not start. {error}")
                elif cell.info.endpoint == endpoint:
                    yield Record(blank(cell, repeat, f"{first.launch.name} has no {endpoint} endpoint."))
                else:
                    passes.append((cell, repeat))

    def measure(
        self, running: Running, cell: Cell, repeat: int, warm_up_notes: dict[str, list[str]]
    ) -> Record:
        info, test = blank(cell, repeat), cell.test
        info.server, info.notes = running.server.facts, self.notes + running.notes
        self.show(cell.info.id)
        if not isinstance(test, TimedTest):
            from paceline_bench.accuracy.evaluate import collect

            write_if_random(cell.launch.model)  # lm-eval reads its tokenizer, even if no server of ours did
            collect(test, running.server, info, self.folder, self.suite.tokenizer)
            return Record(info)

        def advance(finished: int, total: int) -> None:
            self.progress.update(self.bar, completed=finished, total=total)

        content_seed = (self.prompt_seed, cell.info.case, repeat)
        sender = Sender(test, running, self.pool, cell.tokenizer, self.suite.seed, content_seed, advance)
        try:
            check_adapters(running, test.workload.adapter_names)
            if cell.info.id not in warm_up_notes:
                warm_up_notes[cell.info.id] = warm_up(sender)
            info.notes += warm_up_notes[cell.info.id]
            record = run_pass(sender, info)
        except BadInput as error:
            info.problems.append(f"The test could not run: {error}.")
            return Record(info)
        refusals = {f"http_{status}" for status in NO_SUCH_ROUTE}
        if test.endpoint in OPTIONAL_ENDPOINTS and record.requests and set(record.requests.error) <= refusals:
            info.skipped = f"{cell.launch.name} has no {test.endpoint} endpoint."
            return Record(info)
        return record
