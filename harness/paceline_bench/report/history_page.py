"""`history.html`: whether the latest run holds up, every series with its baseline, and the steps."""

from functools import cache
from typing import NamedTuple

from paceline_bench.comparisons.baselines import FAILING, SeriesStatus
from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.comparisons.history import History, Series, short_commit
from paceline_bench.comparisons.regression import differences
from paceline_bench.goal.axes import axes_of
from paceline_bench.report.charts.history import history_section
from paceline_bench.report.colours import family_colours
from paceline_bench.report.page import render_page, report_values
from paceline_bench.report.run import Run
from paceline_bench.results.rows import Summary
from paceline_bench.table import NOTHING, Table, number

RECENT_RUNS = 6
MAX_FAILURES_NAMED = 8
MAX_CHANGES_NAMED = 6


class Verdict(NamedTuple):
    headline: str
    tone: str
    failures: list[tuple[str, str]]
    runs: dict[str, str]


def history_page(history: History, statuses: list[SeriesStatus], with_report: bool = False) -> str:
    """`with_report` ends the page with the latest run's own report."""
    rows = [row for run in reversed(history.runs) for row in run.rows]
    colours = family_colours(rows)  # The latest run comes first, so that its report has the same colours.
    return render_page(
        "history.html",
        history=history,
        verdict=_verdict(history, statuses),
        colours=colours,
        families={engine_name(row): axes_of(row).family for row in rows},
        statuses=statuses_table(history, statuses),
        charts=history_section(history, statuses, colours),
        steps=steps_table(history),
        recent=recent_table(history),
        report=with_report and report_values(Run(history.folders[-1], history.runs[-1])),
    )


def _verdict(history: History, statuses: list[SeriesStatus]) -> Verdict:
    named = {"Latest run": -1, "Accepted baseline": history.accepted, "Last run that passed": history.passed}
    runs = {name: _run_text(history, index) for name, index in named.items() if index is not None}
    if failing := [each for each in statuses if each.status in FAILING]:
        failures = [(each.series.row.id, _failure(history, each)) for each in failing[:MAX_FAILURES_NAMED]]
        current = sum(each.status != "ended" for each in statuses)
        return Verdict(f"{len(failing)} of {current} series regressed", "none", failures, runs)
    if history.accepted is None:
        steps = sum(len(series.steps) for series in history.series)
        headline = f"Steps to a new level: {steps}" if steps else "No metric stepped beyond its noise"
        return Verdict(headline, "untested" if steps else "clear", [], runs)
    if not any(each.status in ("ok", "cannot tell") for each in statuses):
        return Verdict("Nothing in the latest run compares with the accepted one", "none", [], runs)
    if unsure := sum(each.status == "cannot tell" for each in statuses):
        return Verdict(f"No regression found, but {unsure} series cannot tell", "untested", [], runs)
    return Verdict("No series regressed", "clear", [], runs)


def _run_text(history: History, index: int) -> str:
    summary = history.runs[index]
    return f"{summary.run.started[:10]}, commit {short_commit(summary)} ({history.folders[index].name})"


def _failure(history: History, found: SeriesStatus) -> str:
    assert found.arose
    old, new = (history.runs[index] for index in found.arose)
    metric = found.series.metric
    said = "The row is invalid." if found.status == "invalid" else "The row vanished."
    if found.against and found.latest:
        baseline = "the accepted run" if found.against is found.accepted else "the last run that passed"
        now, before = metric.text(found.latest.value), metric.text(found.against.value)
        said = f"{metric.label} is {now}, against {before} in {baseline}."
    said += f" It arose in the commits {short_commit(old)}..{short_commit(new)}, by {new.run.started[:10]}."
    others = _changes_besides_the_commit(old, new)
    return said + (f" Also changed there: {others}." if others else "")


def _changes_besides_the_commit(old: Summary, new: Summary) -> str:
    keys = [key for key in differences(old, new) if key != "commit"]
    more = len(keys) - MAX_CHANGES_NAMED
    return ", ".join(keys[:MAX_CHANGES_NAMED]) + (f" and {more} more" if more > 0 else "")


def statuses_table(history: History, statuses: list[SeriesStatus]) -> Table:
    has_several_suites = len({series.name for series in history.series}) > 1

    def entry(found: SeriesStatus) -> dict[str, str]:
        accepted, latest = (point and point.value for point in (found.accepted, found.latest))
        return {
            "Suite": found.series.name if has_several_suites else "",
            "Test": found.series.row.case,
            "Engine": engine_name(found.series.row),
            "Metric": found.series.metric.axis,
            "Accepted": number(accepted),
            "Latest": number(latest),
            "Change": f"{latest / accepted - 1:+.1%}" if accepted and latest is not None else NOTHING,
            "Status": found.status if history.accepted is not None else "",
            "Arose in": "..".join(short_commit(history.runs[index]) for index in found.arose or ()),
        }

    return Table.of("Every series", map(entry, statuses))


def steps_table(history: History) -> Table:
    @cache
    def also_changed(old: int, new: int) -> str:
        return _changes_besides_the_commit(history.runs[old], history.runs[new])

    def entry(series: Series, index: int, factor: float) -> dict[str, str]:
        before, after = series.points[index - 1 : index + 1]
        old, new = history.runs[before.run_index], history.runs[after.run_index]
        return {
            "Date": new.run.started[:10],
            "Commits": f"{short_commit(old)}..{short_commit(new)}",
            "Row": f"{series.name}: {engine_name(series.row, series.row.id)}",
            "Metric": series.metric.axis,
            "Step": f"{factor - 1:+.1%}" if factor < 100 else "up from about zero",
            "Is": "better" if (factor > 1) == series.metric.higher_is_better else "worse",
            "Also changed": also_changed(before.run_index, after.run_index),
        }

    entries = [entry(series, *step) for series in history.series for step in series.steps.items()]
    return Table.of("Steps", sorted(entries, key=lambda found: found["Date"], reverse=True))


def recent_table(history: History, num_runs: int = RECENT_RUNS) -> Table:
    first = max(0, len(history.runs) - num_runs)
    lines = []
    for series in history.series:
        cells = {
            point.run_index: number(point.value) + (" (step)" if index in series.steps else "")
            for index, point in enumerate(series.points)
        }
        values = [cells.get(place, NOTHING) for place in range(first, len(history.runs))]
        lines.append(
            [f"{series.name}: {engine_name(series.row, series.row.id)}", series.metric.axis, *values]
        )
    headers = [f"{run.run.started[:10]} {short_commit(run)}" for run in history.runs[first:]]
    return Table("The latest runs", ["Row", "Metric", *headers], lines)
