"""Finds what is missing or wrong before any server starts."""

from pathlib import Path

from paceline_bench.checkpoints.locate import load_vocabulary, model_config, weights_path
from paceline_bench.client.pool import check_open_files
from paceline_bench.engines.command import why_not_here
from paceline_bench.engines.kind import find_kind
from paceline_bench.errors import BadInput
from paceline_bench.runner.sender import generator
from paceline_bench.suite.accuracy import AccuracyTest
from paceline_bench.suite.cells import Cell
from paceline_bench.suite.schema import Test, TimedTest
from paceline_bench.workloads.build import build_requests
from paceline_bench.workloads.source import Source


def reasons_to_skip(groups: list[list[Cell]]) -> dict[str, str]:
    """By cell id."""
    reasons = {}
    for group in groups:
        launch = group[0].launch
        absent, kind = why_not_here(launch), find_kind(launch.engine.kind)
        for cell in group:
            workload = getattr(cell.test, "workload", None)
            if absent:
                reasons[cell.info.id] = absent
            elif (endpoint := cell.info.endpoint or "completions") not in kind.routes:
                reasons[cell.info.id] = f"{launch.name} has no {endpoint} endpoint."
            elif lacking := [key for key in kind.lacks if getattr(workload, key, None) not in (None, 0)]:
                reasons[cell.info.id] = f"{launch.name} takes no {lacking[0]}."
    return reasons


def _data_of(test: Test) -> list[Path | None]:
    if isinstance(test, TimedTest):
        return [test.workload.path]
    if isinstance(test, AccuracyTest):
        return [test.include_path, *(test.data_files or {}).values()]
    return [test.text_file]


def missing_files(cells: list[Cell]) -> list[str]:
    """Looks only at this machine."""
    data = [path for cell in cells for path in _data_of(cell.test)]
    missing = [
        f"The data file {path} does not exist." for path in dict.fromkeys(data) if path and not path.exists()
    ]
    for model in dict.fromkeys(name for cell in cells for name in (cell.launch.weights, cell.tokenizer)):
        if not Path(weights_path(model)).exists() and model_config(model, download=False) is None:
            missing.append(f"The model {model} is not on this machine.")
    return missing


def try_workloads(cells: list[Cell], seed: int) -> None:
    """Builds each workload once, so that a bad file is not found after a server's slow start."""
    for cell in {cell.tokenizer + repr(getattr(cell.test, "workload", "")): cell for cell in cells}.values():
        if isinstance(test := cell.test, TimedTest):
            count = getattr(test, "batch_size", test.workload.num_prompts)
            workload = test.workload.model_copy(update={"images": 0})
            try:
                source = Source(
                    workload, count, load_vocabulary(cell.tokenizer), generator(seed), generator()
                )
                build_requests(source, "completions", token_ids=True)
            except BadInput as error:
                raise BadInput(f"test {test.name}: {error}") from None
    for cell in cells:
        if isinstance(test := cell.test, TimedTest) and (concurrency := cell.info.swept.get("concurrency")):
            check_open_files(
                min(concurrency, test.workload.num_prompts or concurrency) // (test.client_processes or 1)
            )
