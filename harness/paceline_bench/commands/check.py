"""`bench check`"""

import shlex
from pathlib import Path

import typer

from paceline_bench.commands.run import Engines, Model, Select, Settings, SuiteFile


def check(
    suite: SuiteFile,
    select: Select = None,
    engine: Engines = None,
    model: Model = None,
    settings: Settings = None,
) -> None:
    """Validate a suite, and print the commands and cells that it would run."""
    from paceline_bench.engines.command import build_command, public_launch
    from paceline_bench.runner.cells import by_launch, expand
    from paceline_bench.runner.preflight import missing_files, reasons_to_skip, unreachable_loads
    from paceline_bench.suite.secrets import Redactor
    from paceline_bench.suite_reader import Choices, read_suite
    from paceline_bench.table import plain

    chosen = read_suite(suite, Choices(select, engine or [], model, settings or []))
    cells = expand(chosen)
    groups = by_launch(cells, list(chosen.engines))
    warnings = [*reasons_to_skip(groups).values(), *missing_files(cells), *unreachable_loads(cells)]
    lines = []
    for group in groups:
        launch = group[0].launch
        for member in map(public_launch, [launch, *launch.parts.values()]):
            if member.engine.url:
                lines.append(f"{member.name}: {member.engine.url}")
                continue
            command = build_command(member, member.engine.port or "PORT", Path("/SCRATCH"))
            variables = [f"{name}={shlex.quote(value)}" for name, value in command.env.items()]
            lines.append(f"{member.name}: {' '.join(variables)} {shlex.join(command.words)}")
            warnings += [f"{member.name} has no flag for {name}." for name in command.unapplied]
        lines += [f"  {cell.info.id} ({cell.info.type})" for cell in group]
    lines += [f"warning: {warning}" for warning in Redactor(chosen).scrub(list(dict.fromkeys(warnings)))]
    if chosen.goal and chosen.goal.searches:
        lines.append("The goal searches these cells, and runs only some of them.")
    lines.append(
        f"The suite is valid. Cells: {len(cells)}. Servers: {len(groups)}. Repeats: {chosen.repeats}."
    )
    typer.echo(plain("\n".join(lines)))
