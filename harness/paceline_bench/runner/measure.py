"""Starts each server in turn on this machine, and yields a record as each of its passes ends."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from rich.progress import Progress

from paceline_bench.client.pool import ClientPool
from paceline_bench.engines.launch import start
from paceline_bench.engines.probes import why_unresponsive
from paceline_bench.engines.running import RunningServer
from paceline_bench.errors import NO_SUCH_ROUTE, ServerError
from paceline_bench.results.records import QUALITY_TYPES, PassInfo, Record, ServerFacts
from paceline_bench.results.remarks import Remark
from paceline_bench.runner.cells import Cell
from paceline_bench.runner.passes import OPTIONAL_ENDPOINTS, ServerPass
from paceline_bench.runner.preflight import reasons_to_skip
from paceline_bench.runner.progress import say
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.secrets import Redactor
from paceline_bench.table import plain

Pass = tuple[Cell, int]
"""A cell, and the number of its repeat."""


def empty_pass(cell: Cell, repeat: int, skipped: str | None = None) -> PassInfo:
    server = ServerFacts(kind=cell.launch.engine.kind)
    return PassInfo(cell=cell.info.model_copy(), repeat=repeat, server=server, skipped=skipped)


def failed(cell: Cell, repeat: int, problem: Remark) -> Record:
    return Record(empty_pass(cell, repeat).model_copy(update={"server_failed": True, "problems": [problem]}))


@dataclass(kw_only=True)
class Measurer:
    suite: Suite
    folder: Path
    prompt_seed: int
    progress: Progress
    notes: list[Remark]
    """The notes that every pass gets."""
    pool: ClientPool = field(default_factory=ClientPool)

    def records(self, starts: Iterable[list[Pass]]) -> Generator[Record, None, None]:
        """Run each list of passes on one start of its server. Closing the generator stops the server."""
        self.bar = self.progress.add_task("", total=1)
        self.redactor = Redactor(self.suite)
        self.keeps_prompts = any(test.scored_afterwards for test in self.suite.tests)
        with self.pool:
            for passes in filter(None, starts):
                skipped = reasons_to_skip([[cell for cell, _ in passes]])
                for cell, repeat in passes:
                    if reason := skipped.get(cell.info.id):
                        yield self.cleaned(Record(empty_pass(cell, repeat, reason)))
                queue = deque(each for each in passes if each[0].info.id not in skipped)
                while queue:
                    with closing(self.serve(queue)) as served:
                        yield from map(self.cleaned, served)

    def cleaned(self, record: Record) -> Record:
        """Remove what no file should hold: secrets in free text, and prompts that nothing will read."""

        def scrubbed(remark: Remark) -> Remark:
            return Remark(code=remark.code, text=scrub(remark.text), details=scrub(remark.details))

        info, scrub = record.info, self.redactor.scrub
        info.problems, info.notes = list(map(scrubbed, info.problems)), list(map(scrubbed, info.notes))
        info.error_messages, info.skipped = scrub(info.error_messages), scrub(info.skipped)
        if not self.keeps_prompts:
            for sample in info.samples:
                sample.prompt = sample.prompt_token_ids = None
        return record

    def show(self, text: str) -> None:
        self.progress.reset(self.bar, description=plain(text), total=1)

    def serve(self, passes: deque[Pass]) -> Generator[Record, None, None]:
        """Start one server, and take passes from the queue until it is empty or the server is lost."""
        first = passes[0][0]
        endpoints = (cell.info.endpoint or "completions" for cell, _ in passes)
        endpoint = min(endpoints, key=OPTIONAL_ENDPOINTS.__contains__)
        say(
            self.progress, f"{'connecting to' if first.launch.engine.url else 'starting'} {first.launch.name}"
        )
        self.show(f"waiting for {first.launch.name}")
        try:
            with start(first.launch, endpoint, self.folder, self.redactor) as running:
                warmed_up: dict[str, list[Remark]] = {}
                while passes:
                    cell, repeat = passes.popleft()
                    record = self.measure(running, cell, repeat, warmed_up)
                    info = record.info
                    if info.problems or info.error_messages or cell.test.may_overload:
                        lost = why_unresponsive(running, endpoint, cell.test.timeout_s)
                    else:
                        lost = running.exit_message()
                    if lost:
                        info.problems.insert(0, Remark.of("server_lost", lost))
                        info.server_failed = True
                    yield record
                    if lost:
                        return
        except ServerError as error:
            # The other cells may use an endpoint that this server does have.
            lacks_route = error.status in NO_SUCH_ROUTE and endpoint in OPTIONAL_ENDPOINTS
            for cell, repeat in [passes.popleft() for _ in range(len(passes))]:
                if not lacks_route:
                    yield failed(
                        cell, repeat, Remark.of("server_did_not_start", f"The server did not start. {error}")
                    )
                elif cell.info.endpoint == endpoint:
                    yield Record(empty_pass(cell, repeat, f"{first.launch.name} has no {endpoint} endpoint."))
                else:
                    passes.append((cell, repeat))

    def measure(
        self, running: RunningServer, cell: Cell, repeat: int, warmed_up: dict[str, list[Remark]]
    ) -> Record:
        def advance(finished: int, total: int) -> None:
            self.progress.update(self.bar, completed=finished, total=total)

        info = empty_pass(cell, repeat)
        info.server, info.notes = running.server.facts, [*self.notes, *running.notes]
        if info.server.synthetic_acceptance_length and cell.info.type in QUALITY_TYPES:
            text = "The test was refused: with synthetic acceptance, the server's output is not the model's."
            info.problems.append(Remark.of("output_is_synthetic", text))
            return Record(info)
        self.show(cell.info.id)
        runner = ServerPass(
            cell=cell,
            info=info,
            running=running,
            pool=self.pool,
            folder=self.folder,
            prompt_seed=self.prompt_seed,
            suite_tokenizer=self.suite.tokenizer,
            warmed_up=warmed_up,
            on_progress=advance,
        )
        return cell.test.run(runner)
