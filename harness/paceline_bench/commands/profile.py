"""`bench profile`"""

from pathlib import Path
from typing import Annotated

import typer


def profile(
    trace: Annotated[Path, typer.Argument(help="A Chrome trace of a server on a GPU: .json or .json.gz.")],
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many steps the trace holds. Default: its number of cudaEventSynchronize calls."
        ),
    ] = None,
) -> None:
    """Split the mean step of a trace into kernels, gaps between them, and host time."""
    from paceline_bench.kernels.trace import break_down_trace, breakdown_table

    breakdown_table(break_down_trace(trace, steps)).print()
