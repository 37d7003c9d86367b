"""Holds the latest run of a history against the nightly's baselines, and finds where a regression arose."""

from dataclasses import dataclass
from typing import Literal

from paceline_bench.comparisons.comparison import Comparison
from paceline_bench.comparisons.history import History, Point, Series
from paceline_bench.comparisons.regression import RegressionCheck, check_regression
from paceline_bench.errors import BadInput

Status = Literal[
    "regressed", "invalid", "vanished", "ok", "cannot tell", "no baseline", "not judged", "ended"
]
FAILING = ("regressed", "invalid", "vanished")


@dataclass
class SeriesStatus:
    series: Series
    status: Status
    accepted: Point | None
    latest: Point | None
    against: Point | None = None
    """The baseline's point, if it regressed against one: the accepted run's, or else the last that passed."""
    arose: tuple[int, int] | None = None
    """If it fails: the last run in which it was good, and the first in which it was not."""


def series_statuses(history: History, threshold: float, engine: str | None = None) -> list[SeriesStatus]:
    """Judge each series as `bench compare` would. The failing ones come first."""
    checks = {}
    for index in dict.fromkeys(index for index in (history.accepted, history.passed) if index is not None):
        try:
            checks[index] = check_regression(
                history.folders[index], history.folders[-1], threshold, engine=engine
            )
        except BadInput:  # The two have no row in common, so every series says "no baseline" or "ended".
            continue
    found = [_status(history, series, checks, engine) for series in history.series]
    return sorted(found, key=lambda each: (each.status not in FAILING, not each.series.steps))


def _status(
    history: History, series: Series, checks: dict[int, RegressionCheck], engine: str | None
) -> SeriesStatus:
    points: dict[int | None, Point] = {point.run_index: point for point in series.points}
    latest, row = points.get(len(history.runs) - 1), series.row
    found = SeriesStatus(series, "no baseline" if latest else "ended", points.get(history.accepted), latest)
    if latest and engine not in (None, row.engine):
        found.status = "not judged"
    for index, check in checks.items():
        if index not in points:
            continue
        if not latest and row.id in (*check.newly_invalid, *check.vanished):
            last_seen = series.points[-1].run_index
            found.status = "invalid" if row.id in check.newly_invalid else "vanished"
            found.arose = last_seen, last_seen + 1
            return found
        if not (latest and (comparison := _comparison(check, series))):
            continue
        if check.regressed(comparison):
            found.status, found.against = "regressed", points[index]
            found.arose = _onset(series, points[index], check.threshold)
            return found
        untested = comparison.verdict == "cannot tell" and index != latest.run_index
        found.status = "cannot tell" if untested or found.status == "cannot tell" else "ok"
    return found


def _comparison(check: RegressionCheck, series: Series) -> Comparison | None:
    return next(
        (each for each in check.comparisons if (each.row.id, each.metric) == (series.row.id, series.key)),
        None,
    )


def _onset(series: Series, baseline: Point, threshold: float) -> tuple[int, int]:
    """Return the runs on either side of the latest fall. A disturbed run proves nothing, so it is neither.

    A run counts as good if it is nearer to the baseline than to the latest, or within the threshold. Noise
    then moves the boundary less than it would if each night had to pass a test by itself.
    """
    sign, latest = -1 if series.metric.higher_is_better else 1, series.points[-1]
    allowed = max(sign * (latest.value - baseline.value) / 2, threshold * abs(baseline.value))
    later = [
        point
        for point in series.points
        if baseline.run_index < point.run_index < latest.run_index and not point.measurement.disturbance
    ]
    runs = [baseline, *later, latest]
    good = max(n for n, point in enumerate(runs[:-1]) if sign * (point.value - baseline.value) <= allowed)
    return runs[good].run_index, runs[good + 1].run_index
