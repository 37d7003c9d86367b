"""Runs a suite, on this machine or on a Ray cluster, and stores each pass's record as soon as it ends."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from rich.progress import Progress, TaskID

from paceline_bench.checkpoints.locate import write_if_random
from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.errors import BadInput
from paceline_bench.goal.summary import with_recommendations
from paceline_bench.outputs.folders import run_folder
from paceline_bench.results.records import Record, write_record
from paceline_bench.results.rows import Manifest, Summary
from paceline_bench.results.summary import build_row, summarize, write_summary
from paceline_bench.runner.cells import Cell, by_launch, expand, tests_by_name
from paceline_bench.runner.data_files import require_same_data
from paceline_bench.runner.manifest import begin_run, other_code_notes, resume_run
from paceline_bench.runner.measure import Measurer, Pass
from paceline_bench.runner.preflight import check_workloads, reasons_to_skip
from paceline_bench.runner.progress import named_figures, run_progress, say
from paceline_bench.runner.provenance import hardware
from paceline_bench.runner.resume import finished_passes, unfinished_passes
from paceline_bench.runner.starts import server_starts
from paceline_bench.suite.schema import Suite


def run_suite(
    suite: Suite,
    folder: Path,
    resume: bool = False,
    ray_address: str | None = None,
    command: str | None = None,
) -> Summary:
    """Run a suite into `folder`. Whatever ends the run, `summary.json` then holds the finished passes.

    `command` is stored as the way to repeat the run. By default it is this process's command line.
    """
    if ray_address and suite.goal and suite.goal.searches:
        raise BadInput("--ray cannot run a search, whose trials follow one another: remove the goal's budget")
    cells = expand(suite)
    groups = by_launch(cells, list(suite.engines))
    # On a cluster, each node finds out for itself which engines it has.
    skipped = {} if ray_address else reasons_to_skip(groups)
    runnable = [cell for cell in cells if cell.info.id not in skipped]
    progress = run_progress()
    with run_folder(folder, suite.name):
        check_workloads(runnable)
        cluster = None
        if ray_address:
            from paceline_bench.runner.cluster import Cluster

            cluster = Cluster(ray_address, cells, lambda text: say(progress, text))
        machine = cluster.hardware if cluster else hardware()
        if resume and (folder / "run.json").exists():
            manifest = resume_run(folder, suite, cells, machine)
        else:
            manifest = begin_run(
                folder, suite, cells, {cell.info.model for cell in runnable}, machine, command
            )
        try:
            starts = server_starts(suite, groups)
            finished = finished_passes(folder, starts)
            searches = bool(suite.goal and suite.goal.searches)
            all_passes = progress.add_task(
                "passes", total=None if searches else sum(map(len, starts)), completed=len(finished)
            )
            if cluster:
                records = cluster.records(suite, manifest, starts, finished, folder)
            else:
                measurer = Measurer(
                    suite=suite,
                    folder=folder,
                    prompt_seed=manifest.run.prompt_seed,
                    progress=progress,
                    notes=other_code_notes(manifest.run) if resume else [],
                )
                planned: Iterable[list[Pass]] = unfinished_passes(starts, finished)
                if suite.goal and suite.goal.searches:
                    from paceline_bench.runner.search import Search

                    planned = Search(
                        suite=suite,
                        goal=suite.goal,
                        run=manifest.run,
                        folder=folder,
                        cells=cells,
                        skipped=set(skipped),
                        score_fidelity=lambda tested: _score_against_reference(tested, folder, progress),
                        say=lambda text: say(progress, text),
                    ).starts()
                records = measurer.records(planned)
            with progress, closing(records):
                _store(records, cells, manifest, folder, progress, all_passes)
                _score_against_reference(runnable, folder, progress)
        finally:
            summary = summarize(folder)
            write_summary(folder, summary)
            if suite.goal:  # Written apart, so that the rows are safe whatever happens here.
                summary = with_recommendations(summary, folder)
                write_summary(folder, summary)
    return summary


def exit_status(summary: Summary, strict: bool) -> int:
    """Return 1 if a row is invalid, if no row ran, or if `strict` is set and a row was skipped."""
    statuses = {row.status for row in summary.rows}
    return int("invalid" in statuses or "ok" not in statuses or (strict and "skipped" in statuses))


def _store(
    records: Iterable[Record],
    cells: list[Cell],
    manifest: Manifest,
    folder: Path,
    progress: Progress,
    bar: TaskID,
) -> None:
    """Write each record as it comes, and print its headline figures."""
    tests = tests_by_name(cells)
    last_problem = ""
    for record in records:
        test = tests[record.info.cell.test_name]
        require_same_data(test, manifest.run.data_digests)  # Every pass reads its files again.
        write_record(folder, record)
        progress.update(bar, advance=1, refresh=True)
        if record.info.skipped or test.scored_afterwards:
            continue
        row = build_row(record.info.cell, [record], 1, [])
        say(
            progress,
            f"{engine_name(row, row.id)}: {', '.join([row.status, *named_figures(row, row.headline)])}",
        )
        if row.problems and row.problems[0] != last_problem:
            last_problem = row.problems[0]
            say(progress, f"  {last_problem}")


def _score_against_reference(cells: list[Cell], folder: Path, progress: Progress) -> None:
    """Finish the fidelity tests. The reference model loads only now, when no server holds the memory."""
    if models := {cell.info.model for cell in cells if cell.test.scored_afterwards}:
        from paceline_bench.accuracy.evaluate import score_fidelity

        say(progress, "scoring fidelity against the reference")
        for model in models:
            write_if_random(model)
        score_fidelity(folder)
