"""The regression verdict of `bench compare`: one run against an earlier one, row by row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline_bench.comparisons.comparable import why_unusable
from paceline_bench.comparisons.comparison import Comparison, compare_accuracy, compare_speed, judge_together
from paceline_bench.comparisons.measurement import Measurement, measurements
from paceline_bench.comparisons.paired_answers import read_answers
from paceline_bench.errors import BadInput, select_pattern
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Summary, read_summary
from paceline_bench.results.summary import was_searched
from paceline_bench.table import NOTHING

OTHER_METRICS = (
    *("output_throughput", "request_goodput", "median_ttft_ms", "p99_ttft_ms"),
    *("median_tpot_ms", "p99_itl_ms", "median_e2el_ms"),
)
"""What `--all` adds to each row's headline metrics."""


@dataclass(kw_only=True)
class RegressionCheck:
    threshold: float
    differences: dict[str, tuple[Any, Any]]
    """Each setting that differs between the runs, with its old and new value."""
    has_valid_rows: bool
    """Whether the new run has a valid row among those that the old run has too."""
    comparisons: list[Comparison] = field(default_factory=list)
    uncompared: dict[str, str] = field(default_factory=dict)
    """By row id, why it was not compared."""
    newly_invalid: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    """The rows that were valid, and are now missing, skipped, or without a headline figure that they had."""

    @property
    def headlines(self) -> list[Comparison]:
        return list(filter(is_headline, self.comparisons))

    def regressed(self, comparison: Comparison) -> bool:
        return is_headline(comparison) and comparison.significant and comparison.worse_by > self.threshold

    @property
    def in_doubt(self) -> list[str]:
        """The rows that may hide a regression: they look worse than the threshold, or cannot be compared."""
        doubtful = (
            each.row.id
            for each in self.headlines
            if not self.regressed(each)
            and (
                each.worse_by > self.threshold
                or not each.comparable
                or not {*each.baseline.headline} <= {*each.row.headline}
            )
        )
        return list(dict.fromkeys(doubtful))

    @property
    def failed(self) -> bool:
        lost_rows = self.newly_invalid or self.vanished or not self.has_valid_rows
        return bool(lost_rows) or any(map(self.regressed, self.comparisons))


def is_headline(comparison: Comparison) -> bool:
    return bool(comparison.answers) or comparison.metric in comparison.row.headline


def parse_threshold(text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)):
        raise BadInput(f"--threshold must be a percentage such as 3 or 2.5%, not {text!r}")
    if not found[2] and 0 < (value := float(found[1])) < 1:
        raise BadInput(f"--threshold {text} is ambiguous: write {100 * value:g}% or {value:g}%")
    return float(found[1]) / 100


def check_regression(
    old_folder: Path,
    new_folder: Path,
    threshold: float,
    *,
    engine: str | None = None,
    select: str = "",
    every_metric: bool = False,
) -> RegressionCheck:
    """Compare the rows that have the same id. `engine` and `select`, a pattern of test names, limit them."""
    old, new = read_summary(old_folder), read_summary(new_folder)
    before, after = _chosen(old, engine, select), _chosen(new, engine, select)
    if not before or not {row.id for row in old.rows} & {row.id for row in new.rows}:
        which = f" of engine {engine!r}" * bool(engine) + f" whose test matches {select!r}" * bool(select)
        examples = " and ".join(dict.fromkeys(row.id for run in (old, new) for row in run.rows[:1]))
        raise BadInput(
            f"{old_folder} and {new_folder} have no row in common{which}; their rows begin with {examples}"
        )
    check = RegressionCheck(
        threshold=threshold,
        differences=differences(old, new),
        has_valid_rows=any(side.row.valid for key, side in after.items() if key in before),
    )
    searched_tests = {row.test_name for row in new.rows} if was_searched(new.run.suite) else set()
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if now and now.row.status == "invalid" and not (was and was.row.status == "invalid"):
            check.newly_invalid.append(key)
        elif was and _has_vanished(was, now) and (now or was.row.test_name not in searched_tests):
            check.vanished.append(key)
        if was is None or now is None:
            check.uncompared[key] = f"only in the {'old' if was else 'new'} run"
        elif reason := _why_unusable(now, "new") or _why_unusable(was, "old"):
            check.uncompared[key] = reason
        elif "score" in now.row.metrics and "score" in was.row.metrics:
            answers, old_answers = read_answers(now.row, new_folder), read_answers(was.row, old_folder)
            check.comparisons.append(compare_accuracy(now, answers, was, old_answers))
        elif now.row.type not in QUALITY_TYPES:
            others = [name for name in OTHER_METRICS if every_metric and (was.value(name) or now.value(name))]
            metrics = dict.fromkeys([*now.row.headline, *others])
            check.comparisons += [compare_speed(now, was, metric) for metric in metrics]
    judge_together(check.headlines)
    judge_together([each for each in check.comparisons if not is_headline(each)])
    return check


def _chosen(summary: Summary, engine: str | None, select: str) -> dict[str, Measurement]:
    pattern = select_pattern(select)
    return {
        side.row.id: side
        for side in measurements(summary)
        if engine in (None, side.row.engine) and pattern.search(side.row.test_name)
    }


def _has_vanished(was: Measurement, now: Measurement | None) -> bool:
    if not was.row.valid:
        return False
    if now is None or now.row.status == "skipped":
        return True
    figures = [*now.row.headline, "score"]
    return any(was.value(name) is not None and now.value(name) is None for name in figures)


def _why_unusable(side: Measurement, which: str) -> str | None:
    if not (reason := why_unusable(side)):
        return None
    details = "" if side.row.valid else f": {' '.join(side.row.problems or side.row.notes)}"
    return f"{reason.text} in the {which} run{details}"


def differences(old: Summary, new: Summary) -> dict[str, tuple[Any, Any]]:
    """Return what differs in the commit, the hardware, the versions, the servers and the suite."""
    before, after = (dict(_flatten("", _circumstances(summary))) for summary in (old, new))
    pairs = {key: (before.get(key, NOTHING), after.get(key, NOTHING)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _circumstances(summary: Summary) -> dict[str, Any]:
    found = summary.run.model_dump(include={"commit", "hardware", "versions", "suite"})
    found["suite"]["tests"] = {test.get("name"): test for test in summary.run.suite.get("tests", [])}
    stable = {"version", "device", "dtype", "quantization", "gpus"}
    found["server"] = {row.engine: row.server.model_dump(include=stable) for row in summary.rows if row.valid}
    return found


def _flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{prefix}.{key}" if prefix else key, inner)
    elif value is not None:
        yield prefix, value
