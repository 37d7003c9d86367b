"""Chooses the rows that belong in one plot."""

import json
from collections import defaultdict

from paceline_bench.comparisons.measurement import failed_fidelity
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import value_of
from paceline_bench.results.rows import Row
from paceline_bench.suite.workload import SWEPT_LENGTHS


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
    tests = {test["name"]: test for test in run.summary.run.suite.get("tests", [])}
    series = defaultdict(list)
    for row in sound_rows(run):
        test = tests.get(row.test_name, {"workload": {"name": row.test_name}})
        work = test.get("workload", {}) | {key: row.swept.get(key) for key in SWEPT_LENGTHS}
        work |= {"num_prompts": None, "speedup": None, "sampling": test.get("sampling")}
        if value_of(row.metrics, "request_throughput"):
            series[row.model, row.endpoint, json.dumps(work, sort_keys=True)].append(row)
    return sorted((sorted(rows, key=_in_flight) for rows in series.values()), key=count_loads, reverse=True)


def count_loads(rows: list[Row]) -> int:
    return len({row.case for row in rows})


def _in_flight(row: Row) -> float:
    """Return a measure of load, by Little's law, that orders rates and concurrency limits alike."""
    return row.metrics["request_throughput"] * (value_of(row.metrics, "mean_e2el_ms") or 1)
