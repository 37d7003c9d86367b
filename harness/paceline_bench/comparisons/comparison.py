"""One metric of a row against a baseline row, with its verdict: faster, slower, or cannot tell."""

import math
import re
from dataclasses import dataclass

from paceline_bench.accuracy.stored import Question
from paceline_bench.comparisons.comparable import length_gap, unequal_work, why_not_comparable
from paceline_bench.comparisons.measurement import Measurement
from paceline_bench.comparisons.paired_answers import PairedAnswers
from paceline_bench.errors import BadInput
from paceline_bench.results.headlines import Metric, describe, score_text
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import (
    RUN_TO_RUN_DRIFT,
    Ratio,
    holm,
    mcnemar_test,
    welch_ratio,
    welch_test,
)
from paceline_bench.table import NOTHING, number

FAR_PAST_NOISE = 3
"""Two rows differ, with or without an interval, if all their samples are at least this factor apart."""
DETERMINISTIC_SCORES = re.compile("perplexity|bits_per_byte")
ROUNDING = 1e-3


@dataclass(kw_only=True)
class Comparison:
    row: Row
    baseline: Row
    metric: str
    """A key of both rows: `score` for accuracy."""
    comparable: bool = True
    obstacle: Remark | None = None
    """Why there is no statistical test."""
    ratio: Ratio | None = None
    """The row's speed over the baseline's. Above 1 is better, whichever way the metric runs.

    There is none against a baseline of zero.
    """
    answers: PairedAnswers | None = None
    worse_by: float = 0
    """How far the metric itself worsened: 0.1 for 10% more latency, or for 10% less throughput."""
    p_value: float | None = None
    significant: bool = False
    """Set at once for a difference that needs no test, and otherwise by `judge_together`."""

    @property
    def verdict(self) -> str:
        if not self.significant:
            return "cannot tell" if self.obstacle else "no clear difference"
        better, worse = ("more accurate", "less accurate") if self.answers else ("faster", "slower")
        return worse if self.worse_by > 0 else better

    @property
    def described(self) -> Metric:
        return self.row.described_score if self.answers else describe(self.metric)

    @property
    def labels(self) -> tuple[str, str]:
        """The two engines' names, each with its precision if the two differ in that."""
        row, baseline = engine_labels([self.row, self.baseline])
        return row, baseline

    def value_text(self, row: Row) -> str:
        value = row.metrics.get(self.metric)
        return (
            score_text(value, row.metrics["score_metric"])
            if self.answers and value is not None
            else number(value)
        )

    @property
    def ratio_text(self) -> str:
        if not self.ratio:
            return NOTHING
        value, interval, _ = self.ratio
        digits = _decimals(value)
        return times(value) + (f" ({interval.low:.{digits}f}–{interval.high:.{digits}f})" if interval else "")


def compare_speed(side: Measurement, baseline: Measurement, metric: str) -> Comparison:
    if reason := why_not_comparable(side, baseline):
        return Comparison(
            row=side.row, baseline=baseline.row, metric=metric, comparable=False, obstacle=reason
        )
    return compare_figures(side, baseline, metric)


def compare_figures(side: Measurement, baseline: Measurement, metric: str) -> Comparison:
    """Compare two rows that the caller knows to be comparable."""
    result = Comparison(row=side.row, baseline=baseline.row, metric=metric)
    higher_is_better = describe(metric).higher_is_better
    top, bottom = (side, baseline) if higher_is_better else (baseline, side)
    above, below = top.value(metric), bottom.value(metric)
    for each in (side, baseline):
        if (each.value(metric) or 0) < 0:
            raise BadInput(f"summary.json is damaged: {each.row.id} has a negative {metric}")
    if above is None or below is None:
        result.obstacle = Remark.of("not_measured", "one side has no figure")
        return result
    # A rate may truly be zero, as when no request meets the SLO. A latency of zero was not measured.
    if not (higher_is_better or (above and below)):
        result.obstacle = Remark.of("not_measured", "a figure of zero gives no ratio")
        return result

    speed = above / below if below else math.inf if above else 1
    tops, bottoms = top.samples(metric), bottom.samples(metric)
    result.ratio = Ratio(speed) if below else None
    result.worse_by = 1 - speed if higher_is_better else 1 / speed - 1
    if disturbance := side.disturbance or baseline.disturbance:
        result.obstacle = Remark.of("disturbed", f"a run was disturbed ({disturbance.short_text.lower()})")
    elif min(len(tops), len(bottoms)) < 2:
        result.obstacle = Remark.of("too_few_starts", "an interval needs two starts of each server")
    elif 0 in (above, below, *tops, *bottoms):
        result.p_value = welch_test(tops, bottoms)
    else:
        # Within one run the engines take turns, so they share the machine's drift.
        drift = 0 if side.run is baseline.run else RUN_TO_RUN_DRIFT
        result.ratio = welch_ratio(speed, tops, bottoms, drift, bias=length_gap(side, baseline))
        result.p_value = result.ratio.p_value
    # A disturbance only slows a server down, so it can explain away only the slower side.
    slower = side if speed < 1 else baseline
    result.significant = not slower.disturbance and _far_apart(tops or [above], bottoms or [below])
    return result


def compare_accuracy(
    side: Measurement, answers: list[Question], baseline: Measurement, baseline_answers: list[Question]
) -> Comparison:
    row = side.row
    paired = PairedAnswers.between(row, answers, baseline.row, baseline_answers)
    result = Comparison(row=row, baseline=baseline.row, metric="score", answers=paired)
    reason = why_not_comparable(side, baseline)
    if reason or paired.mismatches:
        result.comparable, result.obstacle = False, reason or unequal_work(paired.mismatches)
        return result
    before, after = baseline.row.metrics["score"], row.metrics["score"]
    fall = (before - after) / (abs(before) or 1)
    result.worse_by = fall if row.shown_score.higher_is_better else -fall
    if DETERMINISTIC_SCORES.search(row.metrics["score_metric"]):
        result.significant = abs(fall) > ROUNDING
    elif paired.scored:
        result.p_value = mcnemar_test(len(paired.gained), len(paired.lost))
    else:
        result.obstacle = Remark.of("no_scores_by_question", "the metric has no score for each question")
    return result


def judge_together(comparisons: list[Comparison]) -> None:
    """Mark the significant comparisons of one family, correcting for their number."""
    for comparison, passed in zip(comparisons, holm([each.p_value for each in comparisons]), strict=True):
        comparison.significant |= passed


def engine_name(row: Row, name: str | None = None) -> str:
    """Return the engine's name, or `name`, with the label that no figure of the row may appear without."""
    label = row.server.acceptance_label
    return (name or row.engine) + (f" ({label})" if label else "")


def engine_labels(rows: list[Row]) -> list[str]:
    """Return each row's engine name, followed by its precision if the rows' precisions differ."""
    precisions = [row.server.precision for row in rows]
    quantised = any(row.server.quantization for row in rows)
    differ = len(set(precisions) if quantised else set(filter(None, precisions))) > 1
    return [
        engine_name(row, f"{row.engine} ({precision})" if differ and precision else None)
        for row, precision in zip(rows, precisions, strict=True)
    ]


def times(ratio: float) -> str:
    return f"{ratio:.{_decimals(ratio)}f}×"


def _decimals(ratio: float) -> int:
    return max(2, 1 - math.floor(math.log10(ratio))) if ratio else 0


def _far_apart(one: list[float], other: list[float]) -> bool:
    lower, higher = sorted((one, other), key=min)
    return min(higher) > 0 and min(higher) >= FAR_PAST_NOISE * max(lower)
