"""Draws each series of a history by date and commit, with its accepted baseline and its steps."""

from collections import defaultdict

from paceline_bench.comparisons.baselines import SeriesStatus
from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.comparisons.history import History, Point, short_commit
from paceline_bench.goal.axes import axes_of
from paceline_bench.report.charts.figure import Chart, Key, Section, axis, rounded, text, upright
from paceline_bench.report.charts.rows import spaced_name
from paceline_bench.report.colours import GREY, RED

CHARTS_IN_VIEW = 24
DATE_TICKS = 3


def history_section(history: History, statuses: list[SeriesStatus], colours: dict[str, str]) -> Section:
    together = defaultdict(list)
    for each in statuses:
        series = each.series
        together[series.name, series.row.case, series.row.model, series.metric].append(each)
    charts = [_chart(history, group, colours) for group in together.values()]
    caption = "A hollow point is a disturbed run. A dotted upright line is a step to a new level."
    return Section.paged("Every series, by date and commit", caption, charts, CHARTS_IN_VIEW)


def _chart(history: History, statuses: list[SeriesStatus], colours: dict[str, str]) -> Chart:
    first = statuses[0].series
    places = sorted({point.run_index for each in statuses for point in each.series.points})
    ends = [
        places[0] - 0.5,
        max(places[-1], *(each.arose[1] if each.arose else 0 for each in statuses)) + 0.5,
    ]
    traces, shapes, notes, legend = [], [], [], {}
    for each in statuses:
        series, family = each.series, axes_of(each.series.row).family
        colour = colours[family]
        legend[family] = Key(engine_name(series.row, family), colour)
        fills = ["white" if point.measurement.disturbance else colour for point in series.points]
        traces.append(
            {
                "x": [point.run_index for point in series.points],
                "y": rounded(point.value for point in series.points),
                "mode": "lines+markers",
                "line": {"color": colour, "width": 1.5},
                "marker": {"color": fills, "size": 6, "line": {"color": colour, "width": 1}},
                "hovertext": [_hover(history, each, point) for point in series.points],
                "hoverinfo": "text",
                "meta": family,
            }
        )
        if each.accepted:
            level = {"x": [each.accepted.run_index, ends[1]], "y": rounded([each.accepted.value] * 2)}
            marker = {"symbol": "diamond", "size": [11, 0], "color": colour, "opacity": 1}
            line = {"color": colour, "width": 1, "dash": "dash"}
            traces.append(level | {"line": line, "marker": marker, "hoverinfo": "skip", "meta": family})
        for index in series.steps:
            between = (series.points[index - 1].run_index + series.points[index].run_index) / 2
            shapes.append(upright("line", between, between, line={"color": GREY, "width": 1, "dash": "dot"}))
        if each.arose:
            shapes.append(upright("rect", *each.arose, fillcolor=RED, opacity=0.13, line={"width": 0}))
            old, new = (short_commit(history.runs[index]) for index in each.arose)
            notes.append(f"{spaced_name(series.row)}: {each.status}, in {old}..{new}.")
    keys = list(legend.values())
    keys += [Key("accepted baseline", GREY, "◆")] * any(each.accepted for each in statuses)
    keys += [Key("where it arose", "#e9b9b5", "■")] * bool(notes)
    ticks = sorted({places[round(n * (len(places) - 1) / (DATE_TICKS - 1))] for n in range(DATE_TICKS)})
    labels = [text(history.runs[n].run.started[:10], short_commit(history.runs[n])) for n in ticks]
    values = [point.value for each in statuses for point in each.series.points]
    # Not from zero, since the changes that matter here are a few percent.
    y_axis = axis(first.metric.axis, range=[0.95 * min(values), 1.05 * max(values) or 1])
    x_axis = axis(
        "", tickvals=ticks, ticktext=labels, range=ends, zeroline=False, showgrid=False, tickangle=0
    )
    layout = {"xaxis": x_axis, "yaxis": y_axis, "shapes": shapes, "height": 240}
    layout["margin"] = {"l": 8, "r": 36, "t": 10, "b": 8}  # Room for the last date.
    return Chart(f"{first.name}: {first.row.case}", traces, layout, keys, notes)


def _hover(history: History, status: SeriesStatus, point: Point) -> str:
    run, series = history.runs[point.run_index], status.series
    lines = [
        spaced_name(series.row),
        series.metric.text(point.value),
        f"{run.run.started[:16]}, {short_commit(run)}",
    ]
    if status.accepted and status.accepted.value:
        lines.append(f"{point.value / status.accepted.value - 1:+.1%} against the accepted run")
    return text(*lines)
