from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from paceline_bench.errors import BadInput


def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that `bench run` wrote.")],
    csv: Annotated[
        bool, typer.Option("--csv", help="Also write rows, requests and samples to csv/.")
    ] = False,
    plots: Annotated[
        Literal["png", "svg"] | None, typer.Option(help="Also write each plot to plots/.")
    ] = None,
) -> None:
    """Write report.md and report.html again from a run's stored records."""
    from paceline_bench.report import export
    from paceline_bench.report.run import load

    for folder in folders:
        if (folder / "run.json").exists():  # results converted from vLLM's files have only a summary
            _summarize_again(folder)
        print(export.write_pages(run := load(folder)))
        if csv:
            print(export.write_csv(run))
        if plots:
            print(export.write_plots(run, plots))


def _summarize_again(folder: Path) -> None:
    """Mends a damaged summary, but never replaces one that knows of more passes than the records hold."""
    from paceline_bench.report.run import load
    from paceline_bench.results.summary import summarize, write_summary

    summary, before = summarize(folder), None
    with suppress(BadInput):
        before = load(folder)
    if before:
        before.require_passes({row.id: len(row.repeats) for row in summary.rows})
    write_summary(folder, summary)
