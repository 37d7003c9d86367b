"""`history.html`: the steps in a table, and each metric by date and commit."""

from collections import defaultdict
from functools import cache

import numpy as np

from paceline_bench.comparisons.history import History, Series
from paceline_bench.comparisons.regression import differences
from paceline_bench.report.canvas import (
    GREY,
    EngineStyle,
    Figure,
    add_legend,
    engine_styles,
    fit_scale,
    new_figure,
    styled,
)
from paceline_bench.report.page import picture, render
from paceline_bench.results.rows import Summary
from paceline_bench.table import NOTHING, Table, number

MAX_PLOTS = 60
RECENT_RUNS = 6


def steps_table(history: History) -> Table:
    @cache
    def also_changed(old: int, new: int) -> str:
        return ", ".join(key for key in differences(history.runs[old], history.runs[new]) if key != "commit")

    def entry(series: Series, index: int, factor: float) -> dict[str, str]:
        before, after = series.points[index - 1 : index + 1]
        old, new = history.runs[before.run_index], history.runs[after.run_index]
        return {
            "Date": new.run.started[:10],
            "Commits": f"{_commit(old)}..{_commit(new)}",
            "Row": f"{series.name}: {series.row.id}",
            "Metric": series.metric.axis,
            "Step": f"{factor - 1:+.1%}" if factor < 100 else "up from about zero",
            "Is": "better" if (factor > 1) == series.metric.higher_is_better else "worse",
            "Also changed": also_changed(before.run_index, after.run_index),
        }

    entries = [entry(series, *step) for series in history.series for step in series.steps.items()]
    return Table.of("Steps", sorted(entries, key=lambda found: found["Date"], reverse=True))


def recent_table(history: History) -> Table:
    first = max(0, len(history.runs) - RECENT_RUNS)
    lines = []
    for series in history.series:
        cells = {
            point.run_index: number(point.value) + (" (step)" if index in series.steps else "")
            for index, point in enumerate(series.points)
        }
        values = [cells.get(place, NOTHING) for place in range(first, len(history.runs))]
        lines.append([f"{series.name}: {series.row.id}", series.metric.axis, *values])
    headers = [f"{run.run.started[:10]} {_commit(run)}" for run in history.runs[first:]]
    return Table("The latest runs", ["Row", "Metric", *headers], lines)


def history_page(history: History) -> str:
    styles = engine_styles(row for run in history.runs for row in run.rows)
    together = defaultdict(list)
    for series in sorted(history.series, key=lambda series: not series.steps):
        row = series.row
        together[series.name, row.case, row.model, series.metric].append(series)
    pictures = [picture(_plot(history, found, styles)) for found in list(together.values())[:MAX_PLOTS]]
    shown = f" ({MAX_PLOTS} of {len(together)})" if len(together) > MAX_PLOTS else ""
    tables = {"steps": steps_table(history), "recent": recent_table(history)}
    return render("history.html", history=history, pictures=pictures, shown=shown, **tables)


@styled
def _plot(history: History, together: list[Series], styles: dict[str, EngineStyle]) -> Figure:
    figure = new_figure(f"{together[0].name}: {together[0].row.case}", 3.2)
    axes = figure.subplots()
    for series in together:
        own = styles[series.row.engine]
        places, values = [p.run_index for p in series.points], [p.value for p in series.points]
        axes.plot(places, values, markersize=4 if len(places) < 60 else 0, linewidth=1, **own._asdict())
        for index, factor in series.steps.items():
            axes.axvline(
                between := (places[index - 1] + places[index]) / 2, color=GREY, linestyle="--", linewidth=1
            )
            label, height = f"{factor - 1:+.0%}" if factor < 100 else "up", max(values[index - 1 : index + 1])
            axes.annotate(label, (between, height), (3, 7), textcoords="offset points", weight="bold")
    fit_scale(axes, "y", [1.08 * point.value for series in together for point in series.points])
    places = sorted({point.run_index for series in together for point in series.points})
    ticks = sorted({places[round(index)] for index in np.linspace(0, len(places) - 1, 4)})
    labels = [f"{history.runs[place].run.started[:10]}\n{_commit(history.runs[place])}" for place in ticks]
    axes.set_xticks(ticks, labels, fontsize=8.5)
    axes.set_ylabel(together[0].metric.axis)
    add_legend(figure, {(name := series.row.engine): styles[name] for series in together})
    return figure


def _commit(summary: Summary) -> str:
    return (summary.run.commit or "unknown")[:8]
