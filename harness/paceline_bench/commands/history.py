from pathlib import Path
from typing import Annotated

import typer


def history(
    folder: Annotated[Path, typer.Argument(help="A folder that holds the folders of runs.")],
    threshold: Annotated[str, typer.Option(help="The smallest step to mark.")] = "3%",
    out: Annotated[Path | None, typer.Option(help="The page to write [default: FOLDER/history.html]")] = None,
) -> None:
    """Show each headline metric by date and commit, and mark where it stepped."""
    from paceline_bench.comparisons.history import read_history
    from paceline_bench.comparisons.regression import parse_threshold
    from paceline_bench.outputs.files import refuse_foreign_report, write_report
    from paceline_bench.report.history_page import history_page, recent_table, steps_table

    refuse_foreign_report(page := out or folder / "history.html")
    found = read_history(folder, parse_threshold(threshold))
    for why in found.unread:
        typer.echo(f"Left out {why}", err=True)
    for table in (recent_table(found), steps_table(found)):
        table.print()
    write_report(page, history_page(found))
    print(page)
