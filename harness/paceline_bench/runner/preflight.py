"""Finds what is missing or wrong in a suite before any server starts."""

from collections.abc import Iterator
from pathlib import Path

from paceline_bench.checkpoints.locate import load_vocabulary, model_config, weights_path
from paceline_bench.client.pool import check_open_files
from paceline_bench.engines.support import why_not_here, why_not_this_test
from paceline_bench.errors import BadInput
from paceline_bench.results.records import CHAT_ENDPOINTS
from paceline_bench.runner.cells import Cell, tests_by_name
from paceline_bench.runner.sender import seeded_rng
from paceline_bench.workloads.build import build_requests
from paceline_bench.workloads.factory import RequestFactory


def reasons_to_skip(groups: list[list[Cell]]) -> dict[str, str]:
    """Return, by cell id, why each cell that cannot run here is skipped. A group shares one server."""
    reasons = {}
    for group in groups:
        engine_reason = why_not_here(group[0].launch)
        for cell in group:
            if reason := engine_reason or why_not_this_test(cell.launch, cell.test):
                reasons[cell.info.id] = reason
    return reasons


def missing_files(cells: list[Cell]) -> list[str]:
    """Return a sentence for each data file and model that is not on this machine. Uses no network."""
    paths = dict.fromkeys(path for cell in cells for path in cell.test.input_files())
    missing = [f"The data file {path} does not exist." for path in paths if not path.exists()]
    for model in dict.fromkeys(name for cell in cells for name in (cell.launch.weights, cell.tokenizer)):
        if not Path(weights_path(model)).exists() and model_config(model, download=False) is None:
            missing.append(f"The model {model} is not on this machine.")
    return missing


def unreachable_loads(cells: list[Cell]) -> Iterator[str]:
    """Yield a sentence for each cell that has too few requests to fill its concurrency."""
    for cell in cells:
        load, cap = cell.test.load(), cell.info.swept.get("concurrency")
        count = load.num_requests if load and cell.info.swept.get("qps") == "inf" else None
        if cap and count and count < cap:
            yield f"{cell.info.case} cannot reach its concurrency with {count} requests: raise num_prompts."


def check_workloads(cells: list[Cell]) -> None:
    """Build each workload once, so that a bad file is found now and not after a server's slow start."""
    for test in tests_by_name(cells).values():
        test.check_files()
    built = set()
    for cell in cells:
        if not (load := cell.test.load()):
            continue
        if load.connections:
            check_open_files(load.connections)
        # Generating images is slow and cannot fail, and only the chat routes change what a file may hold.
        workload = load.workload.model_copy(update={"images": 0})
        endpoint = "chat" if cell.info.endpoint in CHAT_ENDPOINTS else "completions"
        key = (cell.tokenizer, repr(workload), load.num_requests, endpoint)
        if key in built:
            continue
        built.add(key)
        try:
            factory = RequestFactory(
                workload=workload,
                count=load.num_requests,
                vocabulary=load_vocabulary(cell.tokenizer),
                shape_rng=seeded_rng(cell.seed),
                content_rng=seeded_rng(),
            )
            build_requests(factory, endpoint, token_ids=True)
        except BadInput as error:
            raise BadInput(f"test {cell.test.name}: {error}") from None
