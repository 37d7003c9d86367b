"""Follows each headline metric through a folder of runs, and finds where it stepped to a new level."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from paceline_bench.comparisons.comparable import why_not_comparable, why_unusable
from paceline_bench.comparisons.measurement import Measurement, measurements
from paceline_bench.errors import BadInput
from paceline_bench.results.headlines import Metric, describe
from paceline_bench.results.rows import Row, Summary, read_summary
from paceline_bench.results.statistics import MIN_RUNS_FOR_NOISE, find_steps


class Point(NamedTuple):
    run_index: int
    """In `History.runs`."""
    measurement: Measurement
    value: float
    samples: list[float]


@dataclass
class Series:
    """One metric of one row, on one machine and with the same work throughout."""

    name: str
    """The suite's name, and the machine's if the history has several."""
    metric: Metric
    key: str
    """The metric's key in a row."""
    points: list[Point] = field(default_factory=list)
    steps: dict[int, float] = field(default_factory=dict)
    """By the index of the first point at a new level, the factor by which the metric moved."""

    @property
    def row(self) -> Row:
        return self.points[0].measurement.row

    @property
    def is_too_short(self) -> bool:
        """Whether it has neither the runs nor the repeats to tell a step from noise."""
        return len(self.points) < MIN_RUNS_FOR_NOISE and all(len(each.samples) < 2 for each in self.points)


@dataclass
class History:
    runs: list[Summary]
    """The earliest first."""
    folders: list[Path]
    series: list[Series]
    unread: list[str]
    """Each folder that could not be read, with the reason."""
    accepted: int | None = None
    passed: int | None = None
    """The runs that the nightly's two files of these names point to."""


def read_history(folder: Path, threshold: float) -> History:
    dated, unread = _read_runs(folder)
    runs = [summary for summary, _ in dated]
    sides = [(index, side) for index, summary in enumerate(runs) for side in measurements(summary)]
    machines = list(dict.fromkeys(side.machine for _, side in sides))
    by_row: dict[tuple[object, ...], list[Series]] = defaultdict(list)
    for index, side in sides:
        name = side.run.name
        if len(machines) > 1:
            name += f" on machine {1 + machines.index(side.machine)} ({side.run.hardware.short_text})"
        for key, metric, point in _points(index, side):
            candidates = by_row[name, metric, side.row.id]
            comparable = (
                each for each in candidates if not why_not_comparable(side, each.points[-1].measurement)
            )
            if not (series := next(comparable, None)):
                candidates.append(series := Series(name, metric, key))
            series.points.append(point)
    found = [series for candidates in by_row.values() for series in candidates]
    for series in found:
        quiet = [index for index, point in enumerate(series.points) if not point.measurement.disturbance]
        steps = find_steps([series.points[index].samples for index in quiet], threshold)
        series.steps = {quiet[index]: factor for index, factor in steps.items()}
    places = {path.name: index for index, (_, paths) in enumerate(dated) for path in paths}
    accepted, passed = (places.get(_named_in(folder / name)) for name in ("accepted", "passed"))
    return History(runs, [paths[0] for _, paths in dated], found, unread, accepted, passed)


def short_commit(summary: Summary) -> str:
    return (summary.run.commit or "unknown")[:8]


def _named_in(pointer: Path) -> str:
    return pointer.read_text(errors="replace").strip() if pointer.is_file() else ""


def _read_runs(folder: Path) -> tuple[list[tuple[Summary, list[Path]]], list[str]]:
    """Return each run with the folders that hold it, the earliest first, and why any other was not read."""
    dated: dict[str, tuple[float, Summary, list[Path]]] = {}
    unread = []
    for path in sorted(path for path in folder.glob("*/summary.json") if not path.parent.is_symlink()):
        try:
            summary = read_summary(path.parent)
            started = datetime.fromisoformat(summary.run.started).timestamp()
        except ValueError as error:
            unread.append(f"{path.parent.name}: {error}")
        else:  # Keyed by its contents, so that a copy of a run's folder does not count as a second run.
            dated.setdefault(summary.model_dump_json(), (started, summary, []))[2].append(path.parent)
    if not dated:
        raise BadInput(unread[0] if unread else f"{folder} holds no runs: no folder in it has a summary.json")
    return [(summary, paths) for _, summary, paths in sorted(dated.values(), key=lambda run: run[0])], unread


def _points(run_index: int, side: Measurement) -> Iterator[tuple[str, Metric, Point]]:
    row = side.row
    if why_unusable(side) or row.type == "fidelity":
        return
    followed = {name: describe(name) for name in row.headline}
    if "score" in row.metrics:
        followed = {"score": row.described_score}
    for name, metric in followed.items():
        if (value := side.value(name)) is not None:
            samples = side.samples(name)
            # A figure of zero has no logarithm, yet it is the step that matters most.
            samples = samples if samples and all(samples) else [max(value, 1e-9)]
            yield name, metric, Point(run_index, side, value, samples)
