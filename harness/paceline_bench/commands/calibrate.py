"""`bench calibrate`"""

import json
from pathlib import Path
from typing import Annotated

import typer


def calibrate(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file for the figures, as JSON.")
    ] = None,
) -> None:
    """Check the load client against a server of known timing. Needs two quiet cores."""
    from paceline_bench.calibration.checks import all_checks
    from paceline_bench.outputs.files import refuse_existing, write_new
    from paceline_bench.runner.provenance import provenance

    if out:
        refuse_existing(out)
    run, checks = provenance("calibration"), []
    for check in all_checks():
        typer.echo(
            f"{'ok' if check.passed else 'FAILED':7}{check.name:38}{check.measured:30}must: {check.limit}"
        )
        checks.append(check._replace(passed=bool(check.passed)))
    if out:
        stored = {"version": 1, "run": run.model_dump(), "checks": [check._asdict() for check in checks]}
        typer.echo(f"Figures: {write_new(out, json.dumps(stored, indent=1).encode())}")
    raise typer.Exit(not all(check.passed for check in checks))
