"""Draws who is fastest in each case, and what that speed costs in accuracy."""

from contextlib import suppress

from paceline_bench.comparisons.comparison import engine_labels
from paceline_bench.comparisons.rankings import Ranking
from paceline_bench.goal.axes import axes_of
from paceline_bench.report import findings
from paceline_bench.report.charts.figure import Chart, Json, Key, Section, axis, rounded, text
from paceline_bench.report.charts.rows import RowStyles, by_family
from paceline_bench.report.run import Run
from paceline_bench.report.series import NothingToPlot, quality_and_errors, speed_and_quality
from paceline_bench.results.headlines import describe, score_text
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row

CHARTS_IN_VIEW = 12
MAX_BARS = 8


def fastest_section(run: Run, styles: RowStyles) -> Section:
    timed = [ranking for ranking in run.rankings if ranking.ranked]
    shown = [ranking for ranking in timed if ranking.leads or ranking.left_out] or timed
    charts = [_bars(ranking, styles) for ranking in shown]
    return Section.paged("Who is fastest", findings.ratio_caption(run), charts, CHARTS_IN_VIEW)


def _bars(ranking: Ranking, styles: RowStyles) -> Chart:
    metric, rows, notes = describe(ranking.metric), ranking.rows, []
    if len(rows) > MAX_BARS:
        rows = [own[0] for own in by_family(rows).values()][:MAX_BARS]
        notes.append(f"The best of each engine, of {len(ranking.rows)} rows.")
    traces: list[Json] = []
    labels: list[Json] = []
    for place, (row, label) in enumerate(zip(rows, engine_labels(rows), strict=True)):
        value = row.metrics[ranking.metric]
        bar = {"type": "bar", "orientation": "h", "x": rounded([value]), "y": [place], "width": 0.26}
        hover = {"hovertext": [styles.hover(row, ranking.metric)], "hoverinfo": "text"}
        traces.append(bar | hover | {"marker": {"color": styles.colour(row)}, "meta": axes_of(row).family})
        above = {"xref": "paper", "y": place - 0.13, "yanchor": "bottom", "showarrow": False, "align": "left"}
        labels.append(above | {"x": 0, "xanchor": "left", "text": text(label, width=34)})
        labels.append(above | {"x": 1, "xanchor": "right", "text": f"<b>{text(metric.text(value))}</b>"})
    ids = {row.id for row in rows}
    notes += [
        f"{each.labels[0]} is {each.ratio_text} as fast as {each.labels[1]}: {each.verdict}."
        for each in ranking.ratios
        if {each.row.id, each.baseline.id} <= ids
    ]
    notes += [f"{engine}: {why}." for engine, why in list(ranking.left_out.items())[:MAX_BARS]]
    fine_print = [f"{row.engine}: {note}" for row in rows for note in row.notes]
    lines = 1 + max(label["text"].count("<br>") for label in labels)
    layout = {
        "xaxis": {"visible": False, "fixedrange": True, "range": [0, max(trace["x"][0] for trace in traces)]},
        "yaxis": {"visible": False, "fixedrange": True, "range": [len(rows) - 0.8, -0.8]},
        "annotations": labels,
        "margin": dict.fromkeys("lrtb", 0),
        "height": (22 + 20 * lines) * len(rows),
    }
    direction = "more" if metric.higher_is_better else "less"
    return Chart(
        f"{ranking.case}: {metric.label}",
        traces,
        layout,
        [Key(f"{direction} is better", "", "")],
        notes=notes,
        fine_print=fine_print,
    )


def accuracy_section(run: Run, styles: RowStyles) -> Section:
    charts = []
    for case in dict.fromkeys(row.case for row in run.summary.rows if row.type in QUALITY_TYPES):
        with suppress(NothingToPlot):
            if len(pairs := speed_and_quality(run, None, case)) > 1:
                charts.append(_speed_against_quality(pairs, styles))
    caption = "Bars are 95% intervals over the questions."
    return Section.paged("Speed against accuracy", caption, charts, CHARTS_IN_VIEW)


def _speed_against_quality(pairs: list[tuple[Row, Row]], styles: RowStyles) -> Chart:
    timed, judged = pairs[0]
    speed, is_scored = timed.headline[0], "score" in judged.metrics
    traces = []
    for row, quality in pairs:
        y, below, above = quality_and_errors(quality)
        spread = {"array": [above], "arrayminus": [below], "symmetric": False}
        traces.append(
            {
                "x": rounded([row.metrics[speed]]),
                "y": rounded([y]),
                "error_y": spread | {"color": styles.colour(row), "thickness": 1, "width": 0},
                "mode": "markers",
                "marker": styles.markers([row]),
                "hovertext": [f"{styles.hover(row, speed)}<br>{text(findings.result_text(quality))}"],
                "hoverinfo": "text",
                "meta": axes_of(row).family,
            }
        )
    y_axis = axis(judged.metrics["score_metric"] if is_scored else "Mean log-probability error")
    if is_scored and score_text(judged.metrics["score"], judged.metrics["score_metric"]).endswith("%"):
        y_axis |= {"tickformat": ".0%", "range": [0, 1.03]}
    layout = {"xaxis": axis(describe(speed).axis, [row.metrics[speed] for row, _ in pairs]), "yaxis": y_axis}
    return Chart(
        f"{timed.case} against {judged.case}", traces, layout, styles.legend([row for row, _ in pairs])
    )
