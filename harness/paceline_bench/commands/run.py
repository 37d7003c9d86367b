"""`bench run`, and the options that `bench check` shares with it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from paceline_bench.results.rows import Summary

SuiteFile = Annotated[
    Path, typer.Argument(metavar="SUITE", help="A native or vLLM suite, or a stock suite's name.")
]
Select = Annotated[
    str | None,
    typer.Option(metavar="REGEX", help="Only tests whose name matches. By default $TEST_SELECTOR."),
]
Engines = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An engine of the suite, a kind or a URL; repeatable."),
]
Model = Annotated[str | None, typer.Option(help="Use this model in place of the suite's.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key wherever it appears; repeatable."),
]


def run(
    suite: SuiteFile,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. By default runs/NAME-TIME.")
    ] = None,
    select: Select = None,
    engine: Engines = None,
    model: Model = None,
    settings: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an interrupted run.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if a row is skipped.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Spread the run over this Ray cluster.")
    ] = None,
) -> None:
    """Launch each engine of a suite, run its tests, and write the report."""
    from paceline_bench.outputs.folders import run_folder
    from paceline_bench.report import write_reports
    from paceline_bench.runner.ceilings import record_ceilings
    from paceline_bench.runner.run import exit_status, run_suite
    from paceline_bench.runner.terminal import print_rows
    from paceline_bench.suite_reader import Choices, read_suite

    chosen = read_suite(suite, Choices(select, engine or [], model, settings or []))
    with run_folder(out, chosen.name, resume) as folder:
        advice = f"Finished passes are in {folder}; --resume runs the rest."
        try:
            summary = run_suite(chosen, folder, resume, ray)
            print_rows(summary.rows, [chosen.goal.metric] if chosen.goal else [])
            _print_answers(summary)
            record_ceilings(folder)
            typer.echo(f"Report: {write_reports(folder)}")
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. {advice}", err=True)
            raise typer.Exit(130) from None
        except OSError as error:
            if (folder / "run.json").exists():
                raise OSError(f"{error}. {advice}") from None
            raise
    raise typer.Exit(exit_status(summary, strict))


def _print_answers(summary: "Summary") -> None:
    from paceline_bench.report.answer import answers
    from paceline_bench.runner.terminal import print_wrapped
    from paceline_bench.table import plain

    for answer in answers(summary):
        typer.echo()
        print_wrapped(f"{answer.recommendation.test_name}: {answer.full_headline}", "", "bold")
        print_wrapped("", f"{answer.question} {answer.reason}")
        for name, text in answer.points:
            print_wrapped(f"- {name}: ", text, "dim")
        if answer.recommendation.command:  # Not wrapped, so that it can be pasted.
            typer.echo(f"Serve it with:\n{plain(answer.recommendation.command)}")
