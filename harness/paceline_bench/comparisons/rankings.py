"""Compares the engines of one run: which is fastest in each case, and which is more accurate."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

from paceline_bench.accuracy.stored import Question
from paceline_bench.comparisons.comparable import why_not_comparable, why_unusable
from paceline_bench.comparisons.comparison import Comparison, compare_accuracy, compare_speed, judge_together
from paceline_bench.comparisons.measurement import Measurement, measurements, rivals_by_case
from paceline_bench.results.headlines import describe
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row, Summary

REFERENCE = "reference"
"""The engine name of a kernel's torch reference. It is there to be right, not fast, so it is no baseline."""
STORED_REFERENCE_NAMES = (REFERENCE, "twin")  # The second is its name in the results of release 0.1.0.
MAX_ANCHORS_TRIED = 8
MAX_ENGINES_PAIRED = 4


@dataclass(kw_only=True)
class Ranking:
    """The engines of one case, ordered by one headline metric."""

    case: str
    metric: str
    ranked: list[Measurement]
    """The fastest first."""
    left_out: dict[str, str]
    """By engine, why it is not ranked."""
    leads: list[Comparison]
    """The fastest engine against each of the others."""
    ratios: list[Comparison]
    """What reports show: each engine against the baseline that the suite names, or else `leads`."""

    @property
    def rows(self) -> list[Row]:
        return [each.row for each in self.ranked]

    def against(self, engine: str | None) -> list[Comparison]:
        """Compare each other engine with this one."""
        baseline = next((each for each in self.ranked if each.row.engine == engine), None)
        pairs = [(each, baseline) for each in self.ranked if each is not baseline] if baseline else []
        return _compare_pairs(pairs, self.metric)


def rankings(summary: Summary) -> list[Ranking]:
    baseline = named_baseline(summary)
    timed = (each for each in measurements(summary) if each.row.type not in QUALITY_TYPES)
    found = [
        _ranking(rivals, metric, baseline)
        for rivals in rivals_by_case(timed)
        for metric in dict.fromkeys(metric for each in rivals for metric in each.row.headline)
    ]
    judge_together([lead for ranking in found for lead in ranking.leads])
    judge_together([ratio for ranking in found for ratio in ranking.ratios])
    return found


def accuracy_comparisons(summary: Summary, answers: dict[str, list[Question]]) -> list[Comparison]:
    """Compare each engine with the named baseline. Without one, compare all pairs of a few engines."""
    baseline, found = named_baseline(summary), []
    scored = (each for each in measurements(summary) if each.row.valid and answers.get(each.row.id))
    for rivals in rivals_by_case(scored):
        if named := [each for each in rivals if each.row.engine == baseline]:
            pairs = [(each, named[0]) for each in rivals if each is not named[0]]
        elif len(rivals) <= MAX_ENGINES_PAIRED:
            pairs = list(combinations(rivals, 2))
        else:
            pairs = [(rivals[0], each) for each in rivals[1:]]
        found += [compare_accuracy(a, answers[a.row.id], b, answers[b.row.id]) for a, b in pairs]
    judge_together(found)
    return found


def named_baseline(summary: Summary) -> str | None:
    """Return the suite's `baseline`, if it ran. For an engine with a sweep, that is its first variant."""
    name = summary.run.suite.get("baseline")
    return next(
        (row.engine for row in summary.rows if name in (row.engine, row.engine.partition("[")[0])), None
    )


def baseline_engine(summary: Summary, found: list[Ranking]) -> str | None:
    """Return the engine that the suite names, or else the last of those with the most timings."""
    ranked = (row for ranking in found if ranking.leads for row in ranking.rows)
    counts = Counter(
        row.engine for row in ranked if row.type != "kernel" or row.engine not in STORED_REFERENCE_NAMES
    )
    engines = [engine for engine in dict.fromkeys(row.engine for row in summary.rows) if engine in counts]
    return named_baseline(summary) or max(reversed(engines), key=counts.__getitem__, default=None)


def _ranking(rivals: list[Measurement], metric: str, baseline: str | None) -> Ranking:
    left_out = {}
    for each in rivals:
        if reason := why_unusable(each):
            left_out[each.row.engine] = reason.text
        elif not each.value(metric):
            state = "was not measured" if each.value(metric) is None else "is zero"
            left_out[each.row.engine] = f"{describe(metric).label} {state}"
    ranked = [each for each in rivals if each.row.engine not in left_out]
    if ranked:
        anchor = anchor_of(ranked, baseline)
        for each in ranked:
            if reason := why_not_comparable(each, anchor):
                left_out[each.row.engine] = f"{reason.text} ({anchor.row.engine})"
        ranked = [each for each in ranked if each.row.engine not in left_out]
    ranked.sort(key=lambda each: each.row.metrics[metric], reverse=describe(metric).higher_is_better)
    leads = _compare_pairs([(ranked[0], other) for other in ranked[1:]], metric)
    ranking = Ranking(
        case=rivals[0].row.case, metric=metric, ranked=ranked, left_out=left_out, leads=leads, ratios=leads
    )
    if any(each.row.engine == baseline for each in rivals):
        ranking.ratios = ranking.against(baseline)
    return ranking


def anchor_of(usable: list[Measurement], baseline: str | None) -> Measurement:
    """Return the row whose work the others must match: the baseline's, or else the most usual."""

    def preference(candidate: Measurement) -> tuple[bool, int]:
        return candidate.row.timed == "http", sum(not why_not_comparable(candidate, each) for each in usable)

    named = [each for each in usable if each.row.engine == baseline]
    return max(named or usable[::-1][:MAX_ANCHORS_TRIED], key=preference)


def _compare_pairs(pairs: list[tuple[Measurement, Measurement]], metric: str) -> list[Comparison]:
    return [found for side, baseline in pairs if (found := compare_speed(side, baseline, metric)).ratio]
