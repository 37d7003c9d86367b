from pathlib import Path
from typing import Annotated

import typer


def profile(
    trace: Annotated[Path, typer.Argument(help="A Chrome trace of a server on a GPU: .json or .json.gz.")],
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps in the trace; by default, the host's waits for an event.")
    ] = None,
) -> None:
    """Split the mean step of a trace into kernels, gaps between them, and host time."""
    from paceline_bench.kernels.trace import split_table, split_trace

    split_table(split_trace(trace, steps)).print()
