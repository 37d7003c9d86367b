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
    every_metric: Annotated[
        bool, typer.Option("--all", help="Also show metrics that are no headline.")
    ] = False,
    markdown: Annotated[Path | None, typer.Option(help="Also write the result to this file.")] = None,
) -> None:
    """Compare two runs, with intervals. Exits 1 on a regression."""
    from paceline_bench.compare.runs import compare_runs, parse_threshold
    from paceline_bench.outputs.files import write_whole
    from paceline_bench.report.comparison import comparison_markdown, comparison_tables, conclusion

    old, new = (path.parent if path.name == "summary.json" else path for path in (old, new))
    result = compare_runs(old, new, parse_threshold(threshold), engine, every_metric)
    for table in comparison_tables(result):
        table.print()
    print(conclusion(result))
    if markdown:
        write_whole(markdown, comparison_markdown(result).encode())
    raise typer.Exit(int(result.failed))
