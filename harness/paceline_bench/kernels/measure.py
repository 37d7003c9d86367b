"""Run the microbenchmarks, and store them as a run like any other, with each implementation as an engine."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from paceline_bench.comparisons.rankings import REFERENCE
from paceline_bench.errors import BadInput, select_pattern
from paceline_bench.kernels.case import BARE_GEMM, OURS, Case, Microbenchmark
from paceline_bench.kernels.microbenchmarks import cases
from paceline_bench.outputs.folders import make_room
from paceline_bench.results.ceilings import Ceilings, Device, StoredCeilings, write_ceilings
from paceline_bench.results.records import CellInfo, PassInfo, Record, write_record
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import Manifest, Row, Summary, by_case, write_manifest
from paceline_bench.results.summary import summarize, write_summary
from paceline_bench.runner.ceilings import measure_ceilings
from paceline_bench.runner.provenance import provenance
from paceline_bench.table import Table, number, percent
from paceline_kernels.launch import compile_in_background
from paceline_kernels.tune.timing import graph_seconds


@torch.inference_mode()
def measure_kernels(folder: Path, select: str) -> Summary:
    """Time the cases whose names match `select`, and store the run in `folder`, which must be locked."""
    device: Device = "cuda" if torch.cuda.is_available() else "cpu"
    selected = _select_cases(select, device)
    make_room(folder)
    run, ceilings = provenance("kernels"), measure_ceilings(device)
    run.suite = {"repeats": 1, "percentiles": []}
    if device == "cuda":
        _compile(selected)
    torch.manual_seed(0)
    progress = track(selected, "Timing", console=Console(stderr=True), transient=True)
    passes = [info for case in progress for info in _measure_case(case, ceilings, device)]

    # The manifest goes first: it is what marks the folder's other files as a run's.
    write_manifest(folder, Manifest(run=run, cells=[info.cell for info in passes]))
    write_ceilings(folder, StoredCeilings(devices={device: ceilings}))
    for info in passes:
        write_record(folder, Record(info))
    summary = summarize(folder)
    write_summary(folder, summary)
    return summary


def timing_table(rows: list[Row]) -> Table:
    def text(row: Row) -> str:
        figures = f"{number(row.metrics['time_us'])} ({percent(row.metrics['roofline_share'])})"
        return figures if row.valid else "wrong result"

    lines = ({"Case": case} | {row.engine: text(row) for row in own} for case, own in by_case(rows).items())
    return Table.of("Microseconds (share of the memory or compute ceiling)", lines)


def _select_cases(select: str, device: Device) -> list[Case]:
    pattern = select_pattern(select)
    selected = [case for case in cases(torch.device(device)) if pattern.search(case.name)]
    if not selected:
        raise BadInput(f"--select {select!r} matches no case")
    return selected


def _compile(selected: list[Case]) -> None:
    """Compile all our kernels side by side. One after another, that would take longer than timing them."""
    with compile_in_background():
        for case in selected:
            case.build().implementations[OURS](0)


def _measure_case(case: Case, ceilings: Ceilings, device: Device) -> Iterator[PassInfo]:
    benchmark = case.build()
    roofline_seconds = max(benchmark.min_bytes / ceilings.bytes_per_s, benchmark.flops / ceilings.flops_per_s)
    for engine, problems in _check_results(benchmark).items():
        if engine == REFERENCE and not benchmark.times_reference:
            continue
        seconds = _time_implementation(benchmark, engine, device)
        cell = CellInfo(
            id=f"{engine}/{case.name}",
            case=case.name,
            engine=engine,
            test_name=case.kernel,
            type="kernel",
            model="",
            headline=["time_us"],
        )
        measured = {"time_us": seconds * 1e6, "roofline_share": roofline_seconds / seconds}
        yield PassInfo(cell=cell, problems=problems, measured=measured)


def _check_results(benchmark: Microbenchmark) -> dict[str, list[Remark]]:
    """Compare each implementation's result with the reference's, and return the problems of each."""
    original = None if benchmark.overwritten is None else benchmark.overwritten.clone()

    def result(engine: str) -> Tensor:
        out = benchmark.implementations[engine](0)[benchmark.checked_rows].clone()
        if benchmark.overwritten is not None and original is not None:
            benchmark.overwritten.copy_(original)
        return out

    def problems(engine: str) -> list[Remark]:
        actual = result(engine)
        if expected.is_floating_point():
            error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        else:
            error = float((actual != expected).float().mean())
        if error <= benchmark.max_relative_error:
            return []
        return [Remark.of("wrong_result", f"Its result differs from the reference's by {error:.1%}.")]

    expected = result(REFERENCE)
    unchecked = (REFERENCE, BARE_GEMM)  # the bare GEMM does less work, so its result differs
    return {engine: [] if engine in unchecked else problems(engine) for engine in benchmark.implementations}


def _time_implementation(benchmark: Microbenchmark, engine: str, device: Device) -> float:
    """Return the seconds of one call."""
    implementation = benchmark.implementations[engine]

    def run_every_copy() -> None:
        for copy in range(benchmark.num_copies):
            implementation(copy)

    def run_once_and_wait() -> None:
        implementation(0)
        torch.cuda.synchronize()

    if device == "cpu":
        return _wall_seconds(run_every_copy) / benchmark.num_copies
    if engine == REFERENCE:  # a reference may wait for the device, so no CUDA graph can capture it
        return _wall_seconds(run_once_and_wait)
    return graph_seconds(run_every_copy, for_seconds=0.03) / benchmark.num_copies


def _wall_seconds(work: Callable[[], object]) -> float:
    """Return the median time of up to nine runs, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < 0.2:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
