"""Decides whether an engine keeps accuracy: its scores against the baseline's, or else against the best."""

from dataclasses import dataclass

from paceline_bench.comparisons.comparable import asked_precision
from paceline_bench.comparisons.rankings import named_baseline
from paceline_bench.results.headlines import score_text
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import Row, Summary

ROUNDING = 1e-9


@dataclass
class AccuracyVerdict:
    drop: float | None = None
    """In the engine's worst test. None if it took no test."""
    objection: Remark | None = None
    questions: int | None = None
    """In the engine's smallest test."""
    lacks_reference: bool = False
    """Whether the baseline has no score in one of its tests, or with no baseline, no other engine has."""


class AccuracyCheck:
    """Judges the engines of one timed test. `models` are that test's, which all share one reference."""

    def __init__(self, summary: Summary, models: set[str], max_drop: float) -> None:
        self.max_drop = max_drop
        self.rows = [
            row
            for row in summary.rows
            if row.type in QUALITY_TYPES and row.type != "fidelity" and row.model in models
        ]
        self.has_baseline = bool(summary.run.suite.get("baseline"))
        self.baseline = named_baseline(summary.model_copy(update={"rows": self.rows}))
        scored = [row for row in self.rows if row.valid and "score" in row.metrics]
        scored.sort(key=lambda row: (row.engine == self.baseline, _signed_score(row)))
        self.references = {row.test_name: row for row in scored}

    def judge(self, timed: Row) -> AccuracyVerdict:
        own = [row for row in self.rows if (row.engine, row.model) == (timed.engine, timed.model)]
        if unscored := next((row for row in own if not row.valid or "score" not in row.metrics), None):
            why = " ".join(unscored.problems or unscored.notes)
            text = f"Its accuracy is unknown: the test {unscored.test_name} is {unscored.status}. {why}"
            return AccuracyVerdict(objection=Remark.of("accuracy_unknown", text.strip(), row=unscored.id))
        # A test may give an engine another quantisation, or another file, than the other tests do.
        unlike = next((row for row in own if asked_precision(row) != asked_precision(timed)), None)
        if unlike and timed.valid:
            text = f"Its accuracy is unknown: the test {unlike.test_name} ran on other weights or precision."
            return AccuracyVerdict(objection=Remark.of("accuracy_unknown", text, row=unlike.id))
        if not own:
            return AccuracyVerdict()
        if failed := next(filter(None, map(self._failed_baseline, own)), None):
            text = f"Its accuracy is unknown: the baseline has no valid row in the test {failed.test_name}."
            return AccuracyVerdict(objection=Remark.of("accuracy_unknown", text, row=failed.id))
        worst = max(own, key=self._drop)
        drop, reference = self._drop(worst), self.references[worst.test_name]
        verdict = AccuracyVerdict(drop, questions=min(row.metrics.get("questions", 0) for row in own))
        verdict.lacks_reference = not all(map(self._has_reference, own))
        if drop > self.max_drop + ROUNDING:
            allowed = f"{100 * self.max_drop:g}" + (" points" if is_share(reference) else "%")
            text = (
                f"It scored {_score_text(worst)} in {worst.test_name}, against {_score_text(reference)} "
                f"for {reference.engine}; the goal allows a drop of {allowed}."
            )
            verdict.objection = Remark.of(
                "loses_accuracy", text, row=worst.id, reference=reference.id, drop=drop
            )
        return verdict

    def _failed_baseline(self, row: Row) -> Row | None:
        """Return the baseline's row in the same test, if that ran and is invalid."""
        wanted = self.baseline, row.test_name, "invalid"
        return next(
            (each for each in self.rows if (each.engine, each.test_name, each.status) == wanted), None
        )

    def _has_reference(self, row: Row) -> bool:
        if self.has_baseline:
            return self.references[row.test_name].engine == self.baseline
        return any(
            other.valid and other.test_name == row.test_name for other in self.rows if other is not row
        )

    def _drop(self, row: Row) -> float:
        """A share falls by points. Any other score, such as a perplexity, worsens by a share of itself."""
        reference = self.references[row.test_name]
        fall = _signed_score(reference) - _signed_score(row)
        return fall if is_share(reference) else fall / (abs(reference.metrics["score"]) or 1)


def is_share(row: Row) -> bool:
    return row.shown_score.higher_is_better and 0 <= row.metrics["score"] <= 1


def _signed_score(row: Row) -> float:
    return row.metrics["score"] * (1 if row.shown_score.higher_is_better else -1)


def _score_text(row: Row) -> str:
    return score_text(row.metrics["score"], row.metrics["score_metric"])
