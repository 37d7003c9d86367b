"""Each headline metric over a folder of runs, and where it stepped."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from paceline_bench.compare.rankings import unfaithful
from paceline_bench.errors import BadInput
from paceline_bench.results.headlines import Metric, describe, repeats_of, value_of
from paceline_bench.results.rows import Row, Summary, read_summary
from paceline_bench.results.statistics import find_steps


class Point(NamedTuple):
    place: int
    """Of its run, by date."""
    row: Row
    value: float
    repeats: list[float]


@dataclass
class Series:
    suite: str
    metric: Metric
    points: list[Point]
    steps: dict[int, float]
    """By the index of the first point of a new level: the factor by which the metric moved."""


@dataclass
class History:
    runs: list[Summary]
    series: list[Series]
    unread: list[str]


def read_history(folder: Path, threshold: float) -> History:
    runs, unread = [], []
    for path in sorted(path for path in folder.glob("*/summary.json") if not path.parent.is_symlink()):
        try:
            summary = read_summary(path.parent)
            runs.append((datetime.fromisoformat(summary.run.started).timestamp(), summary))
        except ValueError as error:
            unread.append(f"{path.parent.name}: {error}")
    if not runs:
        raise BadInput(unread[0] if unread else f"{folder} holds no runs: no folder in it has a summary.json")
    ordered = [summary for _, summary in sorted(runs, key=lambda run: run[0])]
    points = defaultdict(list)
    for place, summary in enumerate(ordered):
        wrong = unfaithful(summary.rows)
        for row in summary.rows:
            counts = row.valid and (row.type == "accuracy" or (row.engine, row.model) not in wrong)
            for name, metric in _followed(row).items():
                if counts and (value := value_of(row.metrics, name)) is not None:
                    # A score of zero has no logarithm, yet it is the step that matters most.
                    repeats = repeats_of(row, name) or [max(value, 1e-9)]
                    key = summary.run.name, metric, row.id, row.model, row.timed
                    points[key].append(Point(place, row, value, repeats))
    series = [
        Series(suite, metric, found, find_steps([point.repeats for point in found], threshold))
        for (suite, metric, *_), found in points.items()
    ]
    return History(ordered, series, unread)


def _followed(row: Row) -> dict[str, Metric]:
    if name := row.metrics.get("score_metric"):
        return {"score": Metric(name, "", row.shown_score.higher_is_better)}
    return {} if row.type == "fidelity" else {name: describe(name) for name in row.headline}
