"""`bench history`"""

from pathlib import Path
from typing import Annotated

import typer

RUNS_IN_A_TERMINAL = 4


def history(
    folder: Annotated[Path, typer.Argument(help="A folder that holds the folders of runs.")],
    threshold: Annotated[str, typer.Option(help="The smallest step to mark.")] = "3%",
    out: Annotated[Path | None, typer.Option(help="The page to write [default: FOLDER/history.html]")] = None,
    engine: Annotated[str | None, typer.Option(help="Judge only this engine against the baselines.")] = None,
    with_report: Annotated[
        bool, typer.Option("--with-report", help="End the page with the latest run's report.")
    ] = False,
) -> None:
    """Show each headline metric by date and commit, with its baseline and where it stepped."""
    from paceline_bench.comparisons.baselines import series_statuses
    from paceline_bench.comparisons.history import read_history
    from paceline_bench.comparisons.regression import parse_threshold
    from paceline_bench.outputs.files import refuse_foreign_report, write_report
    from paceline_bench.report.history_page import history_page, recent_table, steps_table
    from paceline_bench.results.statistics import MIN_RUNS_FOR_NOISE
    from paceline_bench.runner.terminal import terminal_width

    refuse_foreign_report(page := out or folder / "history.html")
    found = read_history(folder, smallest := parse_threshold(threshold))
    for why in found.unread:
        typer.echo(f"Left out {why}", err=True)
    for table in (recent_table(found, RUNS_IN_A_TERMINAL), steps_table(found)):
        table.print(terminal_width())
    if short := sum(each.is_too_short for each in found.series):
        typer.echo(
            f"{short} series cannot show a step yet: that takes repeats, or {MIN_RUNS_FOR_NOISE} runs."
        )
    write_report(page, history_page(found, series_statuses(found, smallest, engine), with_report))
    print(page)
