"""Run the microbenchmarks, and store them as a run like any other: each implementation is an engine."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from paceline_bench.compare.rankings import REFERENCE, by_case
from paceline_bench.errors import BadInput
from paceline_bench.kernels.microbenchmarks import BARE_PRODUCT, Microbenchmark, microbenchmarks
from paceline_bench.report.ceilings import Ceilings, Device, measure_ceilings
from paceline_bench.report.roofline import StoredCeilings
from paceline_bench.results.records import CellInfo, PassInfo, Record, write_record, write_whole
from paceline_bench.results.rows import Manifest, Row, Summary
from paceline_bench.results.summary import summarize, write_summary
from paceline_bench.runner.provenance import provenance
from paceline_bench.table import Table, number, percent
from paceline_kernels.tune.timing import graph_seconds

MOST_ERROR = 0.03  # relative to the twin, which rounds to bfloat16 too


@torch.inference_mode()
def measure_kernels(folder: Path, select: str) -> Summary:
    device: Device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = [
            each
            for each in microbenchmarks(torch.device(device))
            if re.search(select, f"{each[0]}/{each[1]}")
        ]
    except re.error as error:
        raise BadInput(f"--select {select!r} is not a regular expression: {error}") from None
    if not chosen:
        raise BadInput(f"--select {select!r} matches no case")
    if (folder / "run.json").exists():
        raise BadInput(f"{folder} already holds a run")
    run, cells, ceilings = provenance("kernels"), [], measure_ceilings(device)
    run.suite = {"repeats": 1, "percentiles": []}
    torch.manual_seed(0)
    for kernel, name, build in track(chosen, "Timing", console=Console(stderr=True), transient=True):
        benchmark, case = build(), f"{kernel}/{name}"
        for engine, problems in _disagreements(benchmark).items():
            cell = CellInfo(
                id=f"{engine}/{case}", case=case, engine=engine, test_name=kernel, type="kernel", model=""
            )
            cell.headline = ["time_us"]
            figures = _figures(benchmark, engine, ceilings, device)
            write_record(folder, Record(PassInfo(cell=cell, problems=problems, measured=figures)))
            cells.append(cell)
    write_whole(
        folder / "ceilings.json",
        StoredCeilings(devices={device: ceilings}).model_dump_json(indent=1).encode(),
    )
    write_whole(folder / "run.json", Manifest(run=run, cells=cells).model_dump_json(indent=1).encode())
    write_summary(folder, summary := summarize(folder))
    return summary


def timing_table(rows: list[Row]) -> Table:
    def text(row: Row) -> str:
        figures = f"{number(row.metrics['time_us'])} ({percent(row.metrics['roofline_share'])})"
        return figures if row.valid else "wrong result"

    lines = (
        {"Case": case} | {row.engine: text(row) for row in rivals} for case, rivals in by_case(rows).items()
    )
    return Table.of("Microseconds (share of the memory or compute ceiling)", lines)


def _disagreements(benchmark: Microbenchmark) -> dict[str, list[str]]:
    before = None if benchmark.overwritten is None else benchmark.overwritten.clone()

    def result(engine: str) -> Tensor:
        out = benchmark.entries[engine](0).clone()
        if benchmark.overwritten is not None and before is not None:
            benchmark.overwritten.copy_(before)
        return out

    def problems(engine: str) -> list[str]:
        actual = result(engine)
        if expected.is_floating_point():
            error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        else:
            error = float((actual != expected).float().mean())
        return [] if error <= MOST_ERROR else [f"Its result differs from the twin's by {error:.1%}."]

    expected = result(REFERENCE)
    return {
        engine: [] if engine in (REFERENCE, BARE_PRODUCT) else problems(engine)
        for engine in benchmark.entries
    }


def _figures(benchmark: Microbenchmark, engine: str, ceilings: Ceilings, device: Device) -> dict[str, float]:
    def every_copy() -> None:
        for copy in range(benchmark.copies):
            benchmark.entries[engine](copy)

    def one_copy_awaited() -> None:
        benchmark.entries[engine](0)
        torch.cuda.synchronize()

    if device == "cpu":
        seconds = _wall_seconds(every_copy) / benchmark.copies
    elif engine == REFERENCE:  # a twin may wait for the device, so it runs eagerly, at the host's pace
        seconds = _wall_seconds(one_copy_awaited)
    else:
        seconds = graph_seconds(every_copy, 0.03) / benchmark.copies
    least = max(benchmark.least_bytes / ceilings.bytes_per_s, benchmark.operations / ceilings.flops_per_s)
    return {"time_us": seconds * 1e6, "roofline_share": least / seconds}


def _wall_seconds(work: Callable[[], object]) -> float:
    """The median of up to nine runs, fewer if they are slow."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < 0.2:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
