"""One run against an earlier one: what changed, and whether that is a regression."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline_bench.compare.answers import Flips, questions_of
from paceline_bench.compare.rankings import unfaithful
from paceline_bench.compare.speed import Speedup
from paceline_bench.errors import BadInput
from paceline_bench.results.headlines import describe, score_text, value_of
from paceline_bench.results.rows import Row, Summary, read_summary
from paceline_bench.results.statistics import significant
from paceline_bench.results.verdicts import note_unequal_work
from paceline_bench.table import NOTHING, number

OTHER_METRICS = (
    *("output_throughput", "request_goodput", "median_ttft_ms", "p99_ttft_ms"),
    *("median_tpot_ms", "p99_itl_ms", "median_e2el_ms"),
)


@dataclass
class Change:
    row: Row
    metric: str
    before: str
    after: str
    size: str
    p_value: float | None
    """None where no test is possible."""
    worse_by: float
    words: tuple[str, str] = ("faster", "slower")
    headline: bool = True
    notes: list[str] = field(default_factory=list)
    significant: bool = False

    @property
    def verdict(self) -> str:
        if self.p_value is None:
            return "cannot tell"
        return self.words[self.worse_by > 0] if self.significant else "no clear difference"


@dataclass
class Comparison:
    changes: list[Change]
    uncompared: dict[str, str]
    """Why, by row id."""
    newly_invalid: list[Row]
    differences: dict[str, tuple[Any, Any]]
    threshold: float
    has_valid_rows: bool
    """The new run, among the rows that both have."""

    def regressed(self, change: Change) -> bool:
        return change.headline and change.significant and change.worse_by > self.threshold

    @property
    def failed(self) -> bool:
        return not self.has_valid_rows or bool(self.newly_invalid) or any(map(self.regressed, self.changes))


def parse_threshold(text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)):
        raise BadInput(f"--threshold must be a percentage such as 3 or 2.5%, not {text!r}")
    if not found[2] and 0 < (value := float(found[1])) < 1:
        raise BadInput(f"--threshold {text} is ambiguous: write {100 * value:g}% or {value:g}%")
    return float(found[1]) / 100


def compare_runs(
    old_folder: Path,
    new_folder: Path,
    threshold: float,
    engine: str | None = None,
    every_metric: bool = False,
) -> Comparison:
    old, new = read_summary(old_folder), read_summary(new_folder)
    before, after = ({row.id: row for row in run.rows if engine in (None, row.engine)} for run in (old, new))
    if not before.keys() & after.keys():
        whose = f" of engine {engine!r}" if engine else ""
        examples = " and ".join(row.id for run in (old, new) for row in run.rows[:1])
        raise BadInput(
            f"{old_folder} and {new_folder} have no row{whose} in common; they begin with {examples}"
        )
    has_valid_rows = any(row.valid for key, row in after.items() if key in before)
    result = Comparison([], {}, [], differences(old, new), threshold, has_valid_rows)
    wrong = unfaithful(old.rows) | unfaithful(new.rows)
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if was is None or now is None:
            result.uncompared[key] = f"only in the {'old' if was else 'new'} run"
        elif not (was.valid and now.valid):
            which, bad = ("old", was) if now.valid else ("new", now)
            result.uncompared[key] = f"{bad.status} in the {which} run: {' '.join(bad.problems or bad.notes)}"
        elif was.timed != now.timed:
            result.uncompared[key] = "one was timed in process, the other over HTTP"
        elif "score" in now.metrics and "score" in was.metrics:
            flips = Flips.between(now, questions_of(now, new_folder), was, questions_of(was, old_folder))
            result.changes.append(_accuracy_change(flips))
        elif (now.engine, now.model) in wrong:
            result.uncompared[key] = "its engine failed the fidelity test"
        elif now.type != "fidelity":
            names = dict.fromkeys([*now.headline, *(OTHER_METRICS if every_metric else ())])
            result.changes += _speed_changes(was, now, list(names), _work(old, was), _work(new, now))
        if now and now.status == "invalid" and not (was and was.status == "invalid"):
            result.newly_invalid.append(now)
    for headline in (True, False):
        family = [change for change in result.changes if change.headline == headline]
        found = significant([change.p_value for change in family], sides=1)
        for change, passed in zip(family, found, strict=True):
            change.significant = passed
    return result


def _work(summary: Summary, row: Row) -> dict[str, Any]:
    """What the row asked of its server. An id holds only the values that tell one row from another."""
    test = _tests(summary).get(row.test_name, {})
    load = {key: test.get(key) for key in ("qps", "burstiness", "ramp") if "qps" in test}
    slo = {"slo": row.slo} if {"request_goodput", "capacity_qps"} & set(row.headline) else {}
    return test.get("workload", {}) | load | slo | row.swept | {"endpoint": row.endpoint, "path": None}


def _speed_notes(was: Row, now: Row) -> list[str]:
    pair = [row.model_copy(update={"engine": "the old run", "notes": []}) for row in (was, now)]
    note_unequal_work(pair)
    model = [f"Another model: {now.model} against {was.model}."] if was.model != now.model else []
    return model + pair[1].notes + was.notes + now.notes


def _speed_changes(
    was: Row, now: Row, names: list[str], old_work: dict[str, Any], new_work: dict[str, Any]
) -> Iterator[Change]:
    unlike = [f"{k} {v} against {old_work[k]}" for k, v in new_work.items() if old_work.get(k, v) != v]
    notes = [f"Not like for like: {'; '.join(unlike)}."] * bool(unlike) + _speed_notes(was, now)
    for name in names:
        metric, before, after = describe(name), value_of(was.metrics, name), value_of(now.metrics, name)
        change = Change(now, metric.axis, number(before), number(after), NOTHING, None, 0)
        if speedup := Speedup.between(now, was, name):
            change.size = f"{speedup.text} as fast"
            change.p_value, change.worse_by = speedup.ratio.p_value, speedup.worse_by
        elif metric.higher_is_better and before and after == 0:
            change.size, change.p_value, change.worse_by = "0×", 0, 1  # as when no request meets the SLO
        change.headline = name in now.headline
        change.p_value = None if unlike else change.p_value
        change.notes = notes if name == names[0] else []
        if change.headline or before or after:
            yield change


def _accuracy_change(flips: Flips) -> Change:
    now, metric = flips.first, flips.first.metrics["score_metric"]
    after, before = now.metrics["score"], flips.second.metrics["score"]
    fall = (before - after) / (abs(before) or 1)
    worse_by = fall if now.shown_score.higher_is_better else -fall
    p_value, size = flips.p_value, f"{len(flips.first_better)} gained, {len(flips.second_better)} lost"
    if not flips.shared:
        size = f"{-fall:+.1%}"
    if not flips.mismatches and re.search("perplexity|bits_per_byte", metric):
        p_value = 0 if abs(fall) > 1e-3 else 1  # the same text gives the same perplexity, but for rounding
    notes = [f"Not like for like: {'; '.join(flips.mismatches)}."] if flips.mismatches else []
    texts = score_text(before, metric), score_text(after, metric)
    return Change(
        now, metric, *texts, size, p_value, worse_by, ("more accurate", "less accurate"), notes=notes
    )


def differences(old: Summary, new: Summary) -> dict[str, tuple[Any, Any]]:
    """In commit, hardware, versions, servers and the suite's settings."""
    before, after = (dict(_flatten("", _circumstances(summary))) for summary in (old, new))
    pairs = {key: (before.get(key, NOTHING), after.get(key, NOTHING)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _tests(summary: Summary) -> dict[str, dict[str, Any]]:
    return {test.get("name"): test for test in summary.run.suite.get("tests", [])}


def _circumstances(summary: Summary) -> dict[str, Any]:
    found = summary.run.model_dump(include={"commit", "hardware", "versions", "suite"})
    found["suite"]["tests"] = _tests(summary)
    stable = {"version", "device", "dtype", "quantization", "gpus"}
    return found | {
        "server": {row.engine: row.server.model_dump(include=stable) for row in summary.rows if row.valid}
    }


def _flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{prefix}.{key}" if prefix else key, inner)
    elif value is not None:
        yield prefix, value
