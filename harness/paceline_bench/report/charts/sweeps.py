"""Draws a sweep: as a curve if one thing varies, and as a heat map if more do."""

import math
from collections import defaultdict
from typing import Any

from paceline_bench.goal.axes import axes_of, value_text
from paceline_bench.report.charts.figure import Chart, Json, Key, Section, axis, labelled_axis, rounded, text
from paceline_bench.report.charts.rows import RowStyles, by_family
from paceline_bench.report.colours import GREY
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import describe, value_of
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row, by_test
from paceline_bench.table import number

OTHER_METRICS = ("output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "slo_attainment")
WORST, BEST = "#e8f1fa", "#6aaee0"
"""Light enough for dark text throughout."""
RULED_OUT = "#eeeeee"
MAX_TESTS = 12
MAX_LABELLED_COLUMNS = 8
MAX_LABELLED_LINES = 40


def sweep_sections(run: Run, styles: RowStyles) -> list[Section]:
    tests = by_test(
        row for row in run.summary.rows if row.type not in QUALITY_TYPES and row.status != "skipped"
    )
    sections = []
    for name, rows in tests.items():
        goal = [styles.answers[name].recommendation.metric] if name in styles.answers else []
        headlines = [metric for row in rows for metric in row.headline]
        metrics = dict.fromkeys([*goal, *headlines, *OTHER_METRICS])
        views = {describe(metric).axis: _charts(rows, metric, styles) for metric in metrics}
        sections.append(Section(f"The sweep of {name}", "", views))
    return [section for section in sections if section.views][:MAX_TESTS]


def _values(row: Row) -> dict[str, Any]:
    _, args, load, lengths = axes_of(row)
    return {"model": row.model} | args | load | lengths


def _levels(rows: list[Row], key: str) -> list[str]:
    """Return the labels of an axis: its numbers in order, and then the rest as the suite gave them."""
    values: list[Any] = [_values(row).get(key) for row in rows]
    values.sort(key=lambda value: value if type(value) in (int, float) else math.inf)
    return list(dict.fromkeys(map(_label, values)))


def _label(value: Any) -> str:
    return "none" if value is None else value_text(value)


def _figure_of(row: Row, metric: str) -> float | None:
    return value_of(row.metrics, metric) if row.valid else None


def _charts(rows: list[Row], metric: str, styles: RowStyles) -> list[Chart]:
    figures = [figure for row in rows if (figure := _figure_of(row, metric)) is not None]
    if not figures:
        return []
    curves: dict[str, list[Row]] = defaultdict(list)
    heat_maps = []
    for own in by_family(rows).values():
        varying = [key for key in _values(own[0]) if len(_levels(own, key)) > 1]
        if len(varying) == 1:
            curves[varying[0]] += own
        elif varying:
            heat_maps.append(_heat_map(own, varying, metric, (min(figures), max(figures)), styles))
    return [_curves(own, key, metric, styles) for key, own in curves.items()] + heat_maps


def _curves(rows: list[Row], key: str, metric: str, styles: RowStyles) -> Chart:
    levels, traces = _levels(rows, key), []
    for family, own in by_family(rows).items():
        placed = sorted((levels.index(_label(_values(row).get(key))), n) for n, row in enumerate(own))
        own = [own[n] for _, n in placed]
        traces.append(
            {
                "x": [place for place, _ in placed],
                "y": rounded(_figure_of(row, metric) for row in own),
                "mode": "lines+markers",
                "line": {"color": styles.colour(own[0]), "width": 2},
                "marker": styles.markers(own),
                "hovertext": [styles.hover(row, metric) for row in own],
                "hoverinfo": "text",
                "meta": family,
            }
        )
    heights = [_figure_of(row, metric) or 0 for row in rows]
    layout = {
        "xaxis": labelled_axis(key, levels),
        "yaxis": axis(describe(metric).axis, heights),
        "height": 280,
    }
    return Chart(f"{describe(metric).label} by {key}", traces, layout, styles.legend(rows))


def _heat_map(
    rows: list[Row], varying: list[str], metric: str, extent: tuple[float, float], styles: RowStyles
) -> Chart:
    """One axis runs across. Each line is a combination of the others. All engines share one colour scale."""
    levels = {key: _levels(rows, key) for key in varying}
    across = max(
        reversed(varying), key=lambda key: (len(levels[key]) <= MAX_LABELLED_COLUMNS, len(levels[key]))
    )
    down = [key for key in varying if key != across]

    def place(row: Row, keys: list[str]) -> tuple[int, ...]:
        return tuple(levels[key].index(_label(_values(row).get(key))) for key in keys)

    lines = sorted({place(row, down) for row in rows})
    line_of = {line: index for index, line in enumerate(lines)}
    has_room = len(levels[across]) <= MAX_LABELLED_COLUMNS and len(lines) <= MAX_LABELLED_LINES

    def grid(chosen: list[Row], cell: Any, blank: Any) -> list[list[Any]]:
        cells = [[blank] * len(levels[across]) for _ in lines]
        for row in chosen:
            cells[line_of[place(row, down)]][place(row, [across])[0]] = cell(row)
        return cells

    def cell_text(row: Row) -> str:
        figure = number(_figure_of(row, metric)) if row.valid else row.status
        return f"<b>★ {figure}</b>" if styles.is_winner(row) else figure

    def trace(chosen: list[Row], z: Any, text_colour: str, **colours: Any) -> Json:
        return colours | {
            "type": "heatmap",
            "z": grid(chosen, z, None),
            "text": grid(chosen, cell_text, ""),
            "texttemplate": "%{text}" if has_room else "",
            "textfont": {"color": text_colour, "size": 12},
            "hovertext": grid(chosen, lambda row: styles.hover(row, metric), ""),
            **{"hoverinfo": "text", "hoverongaps": False, "showscale": False, "xgap": 2, "ygap": 2},
        }

    ruled_out = [row for row in rows if styles.is_ruled_out(row) or _figure_of(row, metric) is None]
    ids = {row.id for row in ruled_out}
    scale = {"zmin": extent[0], "zmax": extent[1], "reversescale": not describe(metric).higher_is_better}
    traces, legend = [], [Key("darker is better", BEST, "■")]
    if sound := [row for row in rows if row.id not in ids]:
        traces.append(
            trace(
                sound,
                lambda row: _figure_of(row, metric),
                "#0b1520",
                colorscale=[[0, WORST], [1, BEST]],
                **scale,
            )
        )
    if ruled_out:
        traces.append(trace(ruled_out, lambda row: 0, GREY, colorscale=[[0, RULED_OUT], [1, RULED_OUT]]))
        legend.append(
            Key("does not qualify" if styles.answers else "invalid, or misses the SLO", "#d4d4d4", "■")
        )
    if len(rows) < len(lines) * len(levels[across]):
        legend.append(Key("not tried", GREY, "□"))
    labels = [" / ".join(levels[key][index] for key, index in zip(down, line, strict=True)) for line in lines]
    corner = {
        "xref": "paper",
        "x": 0,
        "xshift": -8,
        "yref": "paper",
        "y": 1,
        "showarrow": False,
        "align": "left",
    }
    layout = {
        "xaxis": labelled_axis(across, levels[across], width=12, fixedrange=True),
        "yaxis": labelled_axis("", labels, fixedrange=True),
        # An upright title would not fit beside a few lines.
        "annotations": [
            corner | {"text": "↓ " + text(" / ".join(down)), "xanchor": "left", "yanchor": "bottom"}
        ],
        "margin": {"l": 8, "r": 4, "t": 24 + 16 * text(" / ".join(down)).count("<br>"), "b": 8},
        "height": min(900, max(170, 90 + 32 * len(lines))),
    }
    family = axes_of(rows[0]).family
    title = f"{family}: {describe(metric).axis}"
    return Chart(title, [each | {"meta": family} for each in traces], layout, legend)
