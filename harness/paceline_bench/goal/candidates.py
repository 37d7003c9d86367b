"""The settings that compete in one timed test, and the reasons for which one does not qualify."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import geometric_mean

from paceline_bench.comparisons.comparable import why_not_comparable, why_unusable
from paceline_bench.comparisons.measurement import Measurement, measurements, rivals_by_case
from paceline_bench.comparisons.rankings import anchor_of, named_baseline
from paceline_bench.goal.accuracy import AccuracyCheck, AccuracyVerdict
from paceline_bench.goal.axes import setting_key, stated_load, values_text
from paceline_bench.goal.slo import attainment, bounded_metric, latency_over_limit, share_text
from paceline_bench.results.headlines import LATENCY, describe
from paceline_bench.results.remarks import (
    EMPTY_REPLIES,
    LOAD_NOT_REACHED,
    SYNTHETIC_ACCEPTANCE,
    Remark,
    has_code,
)
from paceline_bench.results.rows import Provenance, Row, Summary
from paceline_bench.results.summary import SEARCH_TRIAL
from paceline_bench.suite.goal import Goal

MIN_SHARE_OF_RATE = 0.9


@dataclass(eq=False, kw_only=True)
class Candidate(Measurement):
    """One setting. If the workload sweeps its lengths, it has a row for each, and their geometric mean."""

    name: str
    parts: list[Measurement]
    accuracy: AccuracyVerdict = field(default_factory=AccuracyVerdict)
    objection: Remark | None = None
    """Why it does not qualify."""

    @property
    def rows(self) -> list[Row]:
        return [part.row for part in self.parts]

    @property
    def server(self) -> tuple[str, str]:
        return self.row.engine, self.row.model

    @property
    def attainment(self) -> float | None:
        return min((share for row in self.rows if (share := attainment(row)) is not None), default=None)

    @property
    def is_trial(self) -> bool:
        """Whether a search measured it once, and nothing has measured it since."""
        return self.has_remark(SEARCH_TRIAL)

    def has_remark(self, code: str) -> bool:
        return any(has_code(row.remarks, code) for row in self.rows)

    def value(self, metric: str) -> float | None:
        values = [value for part in self.parts if (value := part.value(metric)) is not None]
        if len(values) < len(self.parts):
            return None
        return figure_over_lengths(values)

    def samples(self, metric: str) -> list[float]:
        by_start = zip(*(part.samples(metric) for part in self.parts), strict=False)
        return [figure_over_lengths(list(values)) for values in by_start]

    @property
    def disturbance(self) -> Remark | None:
        return next(filter(None, (part.disturbance for part in self.parts)), None)


def figure_over_lengths(values: list[float]) -> float:
    """Return a setting's figure from those of its rows: their geometric mean, or zero if one is zero."""
    return geometric_mean(values) if len(values) > 1 and min(values) > 0 else min(values)


def required_attainment(run: Provenance, test_name: str, goal: Goal) -> float:
    """A capacity test has searched with an `attainment` of its own, which by default is the goal's."""
    return run.stored_test(test_name).get("attainment", goal.attainment)


def candidates(summary: Summary, test_name: str, goal: Goal) -> list[Candidate]:
    """Return the settings of a test, each with its objection if it has one. The best figure comes first."""
    sides = [side for side in measurements(summary) if side.row.test_name == test_name]
    by_setting = defaultdict(list)
    for side in sides:
        by_setting[setting_key(side.row)].append(side)
    models = {side.row.model for side in sides}
    accuracy = AccuracyCheck(summary, models, goal.max_accuracy_drop)
    unlike = _unlike_their_case(sides, named_baseline(summary))
    required = required_attainment(summary.run, test_name, goal)

    found = []
    for parts in by_setting.values():
        first = parts[0].row
        name = first.engine + (f" with {first.model}" if len(models) > 1 else "")
        name += f" at {values_text(load)}" if (load := stated_load(first)) else ""
        each = Candidate(first, summary.run, name=name, parts=parts)
        each.accuracy = accuracy.judge(first)
        each.objection = (
            next(filter(None, (_unusable(part) or unlike.get(part.row.id) for part in parts)), None)
            or _misses_slo(each, required)
            or _hides_its_queue(each, goal)
            or each.accuracy.objection
            or _has_no_figure(each, goal)
        )
        found.append(each)
    sign = -1 if goal.maximize else 1
    return sorted(
        found, key=lambda each: math.inf if (value := each.value(goal.metric)) is None else sign * value
    )


def _unusable(side: Measurement) -> Remark | None:
    row = side.row
    if not (reason := why_unusable(side)):
        if label := row.server.acceptance_label:
            text = f"It ran with {label}, which is for timing only: its output is not the model's."
            return Remark.of(SYNTHETIC_ACCEPTANCE, text, row=row.id)
        return next((each for each in row.remarks if each.code == LOAD_NOT_REACHED), None)
    if row.valid:
        return Remark.of(reason.code, reason.as_sentence, row=row.id)
    return Remark.of(row.status, " ".join(row.problems or row.notes), row=row.id)


def _unlike_their_case(sides: list[Measurement], baseline: str | None) -> dict[str, Remark]:
    """Return, by row id, why a row did other work than the rest of those that got the same requests."""
    found = {}
    for rivals in rivals_by_case(side for side in sides if not _unusable(side)):
        anchor = anchor_of(rivals, baseline)
        for side in rivals:
            if reason := why_not_comparable(side, anchor):
                text = f"It cannot be compared with {anchor.row.engine}: {reason.text}."
                found[side.row.id] = Remark.of(reason.code, text, row=side.row.id, against=anchor.row.id)
    return found


def _misses_slo(candidate: Candidate, required: float) -> Remark | None:
    if (share := candidate.attainment) is None or share >= required:
        return None
    row = next(row for row in candidate.rows if attainment(row) == share)
    text = f"{share_text(share)} of requests met the SLO, and {share_text(required)} must."
    over, details = latency_over_limit(row, required), {}
    if over and over[limit := max(over, key=over.__getitem__)] > 1:
        name = bounded_metric(row, limit, required) or limit
        latency = describe(name).text(row.metrics[name])
        text = f"{describe(name).label} is {latency}, over {row.slo[limit]:,.10g} ms: {text}"
        details = {"limit": limit, "latency_ms": row.metrics[name]}
    elif "ttft_ms" in row.slo and has_code(row.remarks, EMPTY_REPLIES):
        text += " Some replies had no text, and so meet no limit on TTFT: try the chat endpoint."
    elif "target_qps" in row.metrics and (wait := bounded_metric(row, "client_wait_ms", required)):
        text += f" The limits count the wait in the client: {describe(wait).text(row.metrics[wait])}."
    return Remark.of("misses_slo", text, row=row.id, attainment=share, required=required, **details)


def _hides_its_queue(candidate: Candidate, goal: Goal) -> Remark | None:
    """Under a limit on concurrency, requests wait in the client, and latencies leave that out."""
    if not LATENCY.fullmatch(goal.metric) or "from_due" in goal.metric or "client_wait" in goal.metric:
        return None
    for row in candidate.rows:
        sent, wanted = row.metrics.get("achieved_qps"), row.metrics.get("target_qps")
        if sent and wanted and sent < MIN_SHARE_OF_RATE * wanted:
            text = (
                f"It took {sent:.3g} of {wanted:.3g} requests/s, and its latency leaves out the others' wait."
            )
            return Remark.of("falls_behind", text, row=row.id, achieved_qps=sent, target_qps=wanted)
    return None


def _has_no_figure(candidate: Candidate, goal: Goal) -> Remark | None:
    """Zero is the best figure to minimise. A rate of zero, as of an embedding's output, measures nothing."""
    value, metric = candidate.value(goal.metric), goal.metric
    if value or (value == 0 and goal.minimize):
        return None
    text = f"It has no figure for {metric}." if value is None else f"Its {metric} is zero."
    return Remark.of("not_measured", text, metric=metric)
