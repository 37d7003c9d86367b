from pathlib import Path
from typing import Annotated

import typer

SuiteFile = Annotated[
    Path, typer.Argument(metavar="SUITE", help="A native or vLLM suite, or a stock suite's name.")
]
Select = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Only tests whose name matches [TEST_SELECTOR].")
]
Engines = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An engine of the suite, a kind or a URL; repeatable."),
]
Model = Annotated[str | None, typer.Option(help="Swaps the model.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a key wherever it appears.")
]


def run(
    suite: SuiteFile,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default runs/NAME-TIME.")] = None,
    select: Select = None,
    engine: Engines = None,
    model: Model = None,
    settings: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finishes an interrupted run.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fails when a row is skipped.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Spreads the cells over this Ray cluster.")
    ] = None,
) -> None:
    """Launch each engine of a suite, run its tests, and write the report."""
    from paceline_bench.outputs.folders import run_folder
    from paceline_bench.report import write_reports
    from paceline_bench.runner.run import exit_status, run_suite
    from paceline_bench.runner.terminal import print_rows
    from paceline_bench.suite.reader import Choices, read_suite

    chosen = read_suite(suite, Choices(select, engine or [], model, settings or []))
    with run_folder(out, chosen.name, resume) as folder:
        try:
            summary = run_suite(chosen, folder, resume, ray)
            print_rows(summary.rows)
            typer.echo(f"Report: {write_reports(folder)}")
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. Finished cells are in {folder}; --resume runs the rest.", err=True)
            raise typer.Exit(130) from None
        except OSError as error:
            advice = f". Finished cells are in {folder}; --resume runs the rest."
            raise OSError(f"{error}{advice if (folder / 'run.json').exists() else ''}") from None
    raise typer.Exit(exit_status(summary, strict))
