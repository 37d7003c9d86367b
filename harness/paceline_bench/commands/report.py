"""`bench report`"""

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
        Literal["png", "svg"] | None, typer.Option(help="Also write each plot to plots/, as png or svg.")
    ] = None,
) -> None:
    """Write report.md and report.html again from a run's stored records."""
    from paceline_bench.outputs.folders import lock_folder
    from paceline_bench.report import export
    from paceline_bench.report.run import Run

    for folder in folders:
        if not (folder / "run.json").exists():  # A run converted from vLLM's has only a summary.
            Run.open(folder)  # Refuses a folder that holds no run, before the lock would create it.
        with lock_folder(folder):
            if (folder / "run.json").exists():
                _summarize_again(folder)
            print(export.write_pages(run := Run.open(folder)))
            if csv:
                print(export.write_csv(run))
            if plots:
                print(export.write_plots(run, plots))


def _summarize_again(folder: Path) -> None:
    """Derive `summary.json` again, unless it counts passes whose records have been lost."""
    from paceline_bench.goal.summary import with_recommendations
    from paceline_bench.report.run import Run
    from paceline_bench.results.summary import summarize, write_summary

    summary, before = summarize(folder), None
    with suppress(BadInput):
        before = Run.open(folder)
    if before:
        before.require_passes({row.id: len(row.repeats) for row in summary.rows})
    write_summary(folder, with_recommendations(summary, folder))
