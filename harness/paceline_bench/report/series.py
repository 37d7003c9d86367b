"""Chooses the rows that belong in one plot or chart."""

import json
from collections import defaultdict
from typing import TypeVar

import numpy as np

from paceline_bench.comparisons.measurement import failed_fidelity
from paceline_bench.errors import BadInput
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import value_of
from paceline_bench.results.metrics import measured
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row, by_case
from paceline_bench.suite.workload import SWEPT_LENGTHS

T = TypeVar("T")


class NothingToPlot(BadInput):
    pass


def sound_rows(run: Run) -> list[Row]:
    """Return the valid timed rows of the engines that did not fail the fidelity test."""
    wrong = failed_fidelity(run.summary.rows)
    return [
        r
        for r in run.summary.rows
        if r.valid and "completed" in r.metrics and (r.engine, r.model) not in wrong
    ]


def load_series(run: Run) -> list[list[Row]]:
    """Group the rows that differ only in engine and load, even across tests. Most loads come first."""
    series = defaultdict(list)
    for row in sound_rows(run):
        test = run.summary.run.stored_test(row.test_name) or {"workload": {"name": row.test_name}}
        work = test.get("workload", {}) | {key: row.swept.get(key) for key in SWEPT_LENGTHS}
        work |= {"num_prompts": None, "speedup": None, "sampling": test.get("sampling")}
        if value_of(row.metrics, "request_throughput"):
            series[row.model, row.endpoint, json.dumps(work, sort_keys=True)].append(row)
    return sorted(map(sorted_by_load, series.values()), key=count_loads, reverse=True)


def count_loads(rows: list[Row]) -> int:
    return len({row.case for row in rows})


def sorted_by_load(rows: list[Row]) -> list[Row]:
    """Order rows by the requests in flight, which by Little's law ranks rates and concurrencies alike."""

    def in_flight(row: Row) -> float:
        return row.metrics["request_throughput"] * (value_of(row.metrics, "mean_e2el_ms") or 1)

    return sorted(rows, key=in_flight)


def latencies_ms(run: Run, row: Row, name: str) -> np.ndarray:
    """Return every `ttft`, `tpot`, `itl` or `e2el` of a row, over all its passes."""
    passes = [measured(record) for record in run.records.get(row.id, []) if record.requests is not None]
    values = np.concatenate([[], *(getattr(requests, name) for requests in passes)])
    return 1000 * values[np.isfinite(values)]


def speed_and_quality(run: Run, case: str | None, accuracy_case: str | None) -> list[tuple[Row, Row]]:
    """Pair each engine's timed row with its accuracy or fidelity row."""
    judged = (r for r in run.summary.rows if "mean_error" in r.metrics or (r.valid and "score" in r.metrics))
    quality = pick_case(by_case(judged), accuracy_case, "accuracy or fidelity results")
    engines = {row.engine: row for row in quality}
    timed = by_case(
        row
        for row in run.summary.rows
        if row.valid
        and row.type not in QUALITY_TYPES
        and row.engine in engines
        and row.model == quality[0].model
        if row.headline and value_of(row.metrics, row.headline[0])
    )
    # By default, of the cases that most engines have, the one with the greatest output.
    ordered = sorted(
        timed.values(), key=lambda rows: (-len(rows), -rows[0].metrics.get("output_throughput", 0))
    )
    rows = pick_case({rows[0].case: rows for rows in ordered}, case, "valid timings of those engines")
    return [(row, engines[row.engine]) for row in rows]


def quality_and_errors(row: Row) -> tuple[float, float, float]:
    """Return a row's score or fidelity error, and how far its interval reaches below and above that."""
    if "score" not in row.metrics:
        return row.metrics["mean_error"], 0.0, 0.0
    score = row.metrics["score"]
    low, high = row.shown_score.interval or (score, score)
    return score, max(score - low, 0), max(high - score, 0)


def pick_case(cases: dict[str, list[Row]], case: str | None, wanted: str) -> list[Row]:
    if case is not None and cases and case not in cases:
        raise NothingToPlot(f"no case {case!r} has {wanted}; these do: {', '.join(map(repr, cases))}")
    return cases.get(case or "") or first_of(list(cases.values()), wanted)


def first_of(found: list[T], wanted: str) -> T:
    if not found:
        raise NothingToPlot(f"this plot needs {wanted}, and the run has none")
    return found[0]
