"""`bench compare`"""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    old: Annotated[Path, typer.Argument(help="The earlier run's folder.")],
    new: Annotated[Path, typer.Argument(help="The later run's folder.")],
    threshold: Annotated[
        str, typer.Option(help="The smallest worsening that counts as a regression.")
    ] = "3%",
    engine: Annotated[str | None, typer.Option(help="Only this engine's rows.")] = None,
    select: Annotated[str, typer.Option(metavar="REGEX", help="Only tests whose name matches.")] = "",
    every_metric: Annotated[
        bool, typer.Option("--all", help="Also show the metrics that are not headlines.")
    ] = False,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Also exit 1 if a row looks worse but unproven, or its test was changed."
        ),
    ] = False,
    markdown: Annotated[Path | None, typer.Option(help="Also write the result to this file.")] = None,
) -> None:
    """Compare two runs, with intervals. Exits 1 on a regression, or if a row vanished or became invalid."""
    from paceline_bench.comparisons.regression import check_regression, parse_threshold
    from paceline_bench.outputs.files import refuse_foreign_report, write_report
    from paceline_bench.report.regression import (
        conclusion,
        regression_markdown,
        regression_tables,
        rows_by_note,
    )
    from paceline_bench.results.rows import as_run_folder
    from paceline_bench.runner.terminal import print_wrapped, terminal_width

    if markdown:
        refuse_foreign_report(markdown)
    old, new = as_run_folder(old), as_run_folder(new)
    check = check_regression(
        old, new, parse_threshold(threshold), engine=engine, select=select, every_metric=every_metric
    )
    for table in regression_tables(check, with_notes=False):
        table.print(terminal_width())
    for note, ids in rows_by_note(check).items():
        print_wrapped("note: ", f"{ids[0]}{f' and {len(ids) - 1} more' if ids[1:] else ''}: {note}", "dim")
    for sentence in conclusion(check):
        print_wrapped("", sentence)
    if doubts := check.in_doubt if strict else []:
        print_wrapped(
            "", f"Rows that may hide a regression, and so fail --strict: {len(doubts)}, such as {doubts[0]}."
        )
    if markdown:
        write_report(markdown, regression_markdown(check))
    raise typer.Exit(int(check.failed or bool(doubts)))
