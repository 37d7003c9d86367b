"""Runs a suite, here or on a cluster, and stores each pass's record as it comes."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from paceline_bench.checkpoints.locate import write_if_random
from paceline_bench.errors import BadInput
from paceline_bench.outputs.folders import run_folder
from paceline_bench.results.records import Record, read_record, record_path, write_record
from paceline_bench.results.rows import Summary
from paceline_bench.results.summary import build_row, passes_of, summarize, write_summary
from paceline_bench.runner.manifest import open_run, other_code_notes, suite_secrets
from paceline_bench.runner.measure import Measurer, Pass
from paceline_bench.runner.preflight import reasons_to_skip, try_workloads
from paceline_bench.runner.provenance import hardware
from paceline_bench.runner.terminal import named_figures, progress_bar, say
from paceline_bench.suite.cells import Cell, by_launch, expand
from paceline_bench.suite.schema import Suite


def server_starts(suite: Suite, groups: list[list[Cell]]) -> list[list[Pass]]:
    """The passes that each start of a server serves."""
    every = [
        [(cell, repeat) for cell in group for repeat in range(passes_of(cell.info.type, suite.repeats))]
        for group in groups
    ]
    if suite.order == "grouped":
        return every
    rounds = [[list[Pass]() for _ in groups] for _ in range(suite.repeats)]
    for place, passes in enumerate(every):
        for cell, repeat in passes:
            rounds[repeat][place].append((cell, repeat))
    # Every other round runs backwards, so that a drifting machine favours no engine.
    return [passes for repeat, starts in enumerate(rounds) for passes in starts[:: -1 if repeat % 2 else 1]]


def _unfinished(starts: list[list[Pass]], folder: Path, whole_cases: bool) -> list[list[Pass]]:
    """With `whole_cases`, a case begins again, so that its engines still meet on one node."""

    def path(each: Pass) -> Path:
        return record_path(folder, each[0].info.id, each[1])

    def is_finished(each: Pass) -> bool:
        try:
            info = read_record(path(each)).info
        except (FileNotFoundError, BadInput):  # A power cut can leave a file empty.
            return False
        return not (info.skipped or info.server_failed)

    waiting = [[each for each in passes if not is_finished(each)] for passes in starts]
    if whole_cases:
        cases = {cell.info.case for passes in waiting for cell, _ in passes}
        waiting = [[each for each in passes if each[0].info.case in cases] for passes in starts]
        for each in (each for passes in waiting for each in passes):
            path(each).unlink(missing_ok=True)
    return waiting


def _store(records: Iterable[Record], folder: Path, progress: Progress) -> None:
    last_problem = ""
    for record in records:
        write_record(folder, record)
        if record.info.skipped or record.info.cell.type == "fidelity":
            continue
        row = build_row(record.info.cell, [record], 1, [])
        say(progress, f"{row.id}: {', '.join([row.status, *named_figures(row, row.headline)])}")
        if row.problems and row.problems[0] != last_problem:
            last_problem = row.problems[0]
            say(progress, f"  {last_problem}")


def run_suite(suite: Suite, folder: Path, resume: bool = False, ray_address: str | None = None) -> Summary:
    """Run a suite into `folder`. Whatever ends the run, `summary.json` then holds the finished passes."""
    with run_folder(folder, suite.name):
        return _run_in_locked_folder(suite, folder, resume, ray_address)


def _run_in_locked_folder(suite: Suite, folder: Path, resume: bool, ray_address: str | None) -> Summary:
    cells, secrets = expand(suite), suite_secrets(suite)
    groups = by_launch(cells, list(suite.engines))
    # What is installed on a cluster's nodes is theirs to say.
    skipped = {} if ray_address else reasons_to_skip(groups)
    runnable = [cell for cell in cells if cell.info.id not in skipped]
    progress, cluster = progress_bar(Console(stderr=True)), None
    try_workloads(runnable, suite.seed)
    if ray_address:
        from paceline_bench.runner.cluster import Cluster

        cluster = Cluster(ray_address, cells, lambda text: say(progress, text))
    models = {cell.info.model for cell in runnable}
    manifest = open_run(folder, suite, cells, resume, models, cluster.hardware if cluster else hardware())
    try:
        starts = _unfinished(server_starts(suite, groups), folder, whole_cases=bool(cluster))
        if cluster:
            records = cluster.records(suite, manifest, starts, folder, secrets)
        else:
            notes = other_code_notes(manifest.run) if resume else []
            records = Measurer(suite, folder, manifest.run.prompt_seed, secrets, progress, notes).records(
                starts
            )
        with progress, closing(records):
            _store(records, folder, progress)
            if judged := {cell.info.model for cell in runnable if cell.info.type == "fidelity"}:
                from paceline_bench.accuracy.evaluate import score

                say(progress, "scoring fidelity against the reference")
                for model in judged:
                    write_if_random(model)
                score(folder)
    finally:
        summary = summarize(folder)
        write_summary(folder, summary)
    return summary


def exit_status(summary: Summary, strict: bool) -> int:
    statuses = {row.status for row in summary.rows}
    return int("invalid" in statuses or "ok" not in statuses or (strict and "skipped" in statuses))
