"""`run`, `load` and `compare`: what `bench` does, for a script or a notebook."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, overload

import pandas as pd

from paceline_bench.comparisons.regression import check_regression
from paceline_bench.errors import BadInput
from paceline_bench.outputs.folders import run_folder
from paceline_bench.report import write_reports
from paceline_bench.report.changes import changes_frame
from paceline_bench.report.notebook import DisplayedRun
from paceline_bench.report.run import Run
from paceline_bench.report.runs import Runs
from paceline_bench.suite.allow_list import AllowList
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.secrets import short_paths

Location = str | os.PathLike[str]


def run(
    suite: Location | Mapping[str, Any],
    out: Location | None = None,
    *,
    select: str | None = None,
    engines: str | list[str] | None = None,
    model: str | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Run:
    """Run a suite as `bench run` does, write its reports, and return what `load` would.

    `suite` is a file, a stock suite's name, or a dict, whose relative paths start at the working folder.
    The other arguments are the options of `bench run`; `settings` is `--set`. An invalid row raises nothing.
    """
    from paceline_bench.runner.ceilings import record_ceilings
    from paceline_bench.runner.run import run_suite
    from paceline_bench.suite_reader import Choices, read_document, read_suite

    assignments = [f"{key}={_as_json(value)}" for key, value in (settings or {}).items()]
    choices = Choices(select, list(as_list(engines or [])), model, assignments)
    if isinstance(suite, Mapping):
        chosen = read_document(json.loads(_as_json(dict(suite))), Path("suite"), choices)
        command = "# paceline_bench.run was given a dict. run.json holds it, as `suite`."
    else:
        chosen = read_suite(Path(suite).expanduser(), choices)
        words = AllowList(public=[chosen.name, "run"]).command(["bench", "run", str(suite), *choices.flags()])
        command = short_paths(shlex.join(words))
    with run_folder(None if out is None else Path(out).expanduser(), chosen.name, resume) as folder:
        try:
            run_suite(chosen, folder, resume, command=command)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Finished passes are in {folder}; resume=True runs the rest.")
            raise
        record_ceilings(folder)
        write_reports(folder)
    return DisplayedRun.open(folder)


@overload
def load(folder: Location) -> Run: ...  # type: ignore[overload-overlap]  # A str is an iterable too.
@overload
def load(folder: Iterable[Location | Run]) -> Runs: ...
def load(folder: Location | Iterable[Location | Run]) -> Run | Runs:
    """Open the folder of a run. Given several, return their frames joined, with a column `run`."""
    if isinstance(folder, str | os.PathLike):
        return DisplayedRun.open(folder)
    if not (runs := list(map(_opened, folder))):
        raise BadInput("load was given no folder")
    return Runs(runs)


def compare(
    old: Location | Run,
    new: Location | Run,
    threshold: float = 0.03,
    *,
    engine: str | None = None,
    select: str = "",
    every_metric: bool = False,
) -> pd.DataFrame:
    """Compare two runs as `bench compare` does, and return a line for each metric of each row.

    `threshold` is the smallest worsening that counts as a regression, as a share.
    """
    if not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise BadInput(f"threshold is a share below 1, such as 0.03 for 3%, not {threshold!r}")
    before, after = _opened(old), _opened(new)
    check = check_regression(
        before.folder, after.folder, threshold, engine=engine, select=select, every_metric=every_metric
    )
    return changes_frame(check, [*before.summary.rows, *after.summary.rows])


def _opened(run: Location | Run) -> Run:
    return run if isinstance(run, Run) else DisplayedRun.open(run)


def _as_json(value: Any) -> str:
    def plain(unusual: Any) -> Any:
        if isinstance(unusual, os.PathLike):
            return os.fspath(unusual)
        if isinstance(unusual, range):
            return list(unusual)
        if hasattr(unusual, "tolist"):  # NumPy's arrays and numbers
            return unusual.tolist()
        raise TypeError(f"it holds a {type(unusual).__name__}")

    try:
        return json.dumps(value, default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"a suite must be plain JSON values: {error}") from None
