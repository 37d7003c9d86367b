"""Who is fastest at what, within one run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from paceline_bench.compare.speed import Speedup, judge_together
from paceline_bench.results.headlines import describe, value_of
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row

REFERENCE = "twin"
"""A kernel's plain torch form. It is there to be right, not fast, so it is no baseline."""


@dataclass
class Ranking:
    """One headline metric of one case."""

    case: str
    metric: str
    ranked: list[Row]
    """The fastest first."""
    leads: list[Speedup]
    """Of the fastest over each of the others."""
    left_out: dict[str, str]
    """Why, by engine."""

    def over(self, engine: str | None) -> list[Speedup]:
        """The speed of each other engine over this one's."""
        pairs = ((row, base) for base in self.ranked if base.engine == engine for row in self.ranked)
        return [
            s for row, base in pairs if row is not base and (s := Speedup.between(row, base, self.metric))
        ]


def by_case(rows: Iterable[Row]) -> dict[str, list[Row]]:
    cases = defaultdict(list)
    for row in rows:
        cases[row.case].append(row)
    return dict(cases)


def unfaithful(rows: Iterable[Row]) -> set[tuple[str, str]]:
    """Each engine and model that failed the fidelity test by its own fault. Its speed counts for nothing."""
    failed = (row for row in rows if row.type == "fidelity" and not row.valid)
    return {(row.engine, row.model) for row in failed if row.metrics.keys() & {"mean_error", "unanswered"}}


def rankings(rows: list[Row]) -> list[Ranking]:
    wrong = unfaithful(rows)
    found = [
        _ranking(rivals, metric, wrong)
        for rivals in by_case(row for row in rows if row.type not in QUALITY_TYPES).values()
        for metric in dict.fromkeys(metric for row in rivals for metric in row.headline)
    ]
    judge_together([lead for ranking in found for lead in ranking.leads])
    return found


def baseline(found: list[Ranking], rows: list[Row]) -> str | None:
    """The engine that others are set against when none is named: the last of those with most timings."""
    ranked = (row for ranking in found if ranking.leads for row in ranking.ranked)
    counts = Counter(row.engine for row in ranked if (row.type, row.engine) != ("kernel", REFERENCE))
    engines = [engine for engine in dict.fromkeys(row.engine for row in rows) if engine in counts]
    return max(reversed(engines), key=counts.__getitem__, default=None)


def _ranking(rivals: list[Row], metric: str, wrong: set[tuple[str, str]]) -> Ranking:
    ranked, left_out = [], {}
    for row in rivals:
        if not row.valid:
            left_out[row.engine] = str(row.status)
        elif (row.engine, row.model) in wrong:
            left_out[row.engine] = "failed the fidelity test"
        elif row.timed != "http" and any(other.timed == "http" for other in rivals):
            left_out[row.engine] = "timed in process, the others over HTTP"
        elif not value_of(row.metrics, metric):
            left_out[row.engine] = "not measured" if value_of(row.metrics, metric) is None else "zero"
        else:
            ranked.append(row)
    ranked.sort(key=lambda row: row.metrics[metric], reverse=describe(metric).higher_is_better)
    leads = [lead for other in ranked[1:] if (lead := Speedup.between(ranked[0], other, metric))]
    return Ranking(rivals[0].case, metric, ranked, leads, left_out)
