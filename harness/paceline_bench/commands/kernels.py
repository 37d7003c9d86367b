"""`bench kernels`"""

from pathlib import Path
from typing import Annotated

import typer


def kernels(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/kernels-TIME.")
    ] = None,
    select: Annotated[
        str, typer.Option(metavar="REGEX", help="Time only the cases whose name matches.")
    ] = "",
) -> None:
    """Time each kernel beside its PyTorch reference and the best library, against the device's ceilings."""
    from paceline_bench.kernels.measure import measure_kernels, timing_table
    from paceline_bench.outputs.folders import run_folder
    from paceline_bench.report import write_reports

    with run_folder(out, "kernels") as folder:
        summary = measure_kernels(folder, select)
        timing_table(summary.rows).print()
        typer.echo(f"Report: {write_reports(folder)}")
    raise typer.Exit(any(row.status == "invalid" for row in summary.rows))
