"""Draws how the first token's wait and the cache's hits change as sessions grow."""

from paceline_bench.report.charts.curves import representatives, row_curves
from paceline_bench.report.charts.figure import Chart, Json, Section, axis, labelled_axis, rounded
from paceline_bench.report.charts.rows import RowStyles
from paceline_bench.report.run import Run
from paceline_bench.report.series import sound_rows
from paceline_bench.results.headlines import describe
from paceline_bench.results.rows import Row, by_case

METRICS = ("median_ttft_ms", "p99_ttft_ms", "cache_hit_rate")


def sessions_section(run: Run, styles: RowStyles) -> Section:
    def charts(rows: list[Row]) -> list[Chart]:
        shown = representatives(rows, styles)
        return list(filter(None, (_by_turn(shown, metric, styles) for metric in METRICS)))

    rows = [row for row in sound_rows(run) if row.metrics.get("by_turn")]
    cases = by_case(sorted(rows, key=styles.is_winner, reverse=True))
    caption = "Prompts grow with each turn, so a flat TTFT means that the prefix cache holds the history."
    return Section.limited("Sessions, turn by turn", caption, cases, charts)


def _by_turn(rows: list[Row], metric: str, styles: RowStyles) -> Chart | None:
    turns = list(max((row.metrics["by_turn"] for row in rows), key=len))

    def points(row: Row) -> Json | None:
        values = [row.metrics["by_turn"].get(turn, {}).get(metric) for turn in turns]
        if all(value is None for value in values):
            return None
        return {"x": list(range(len(turns))), "y": rounded(values), "mode": "lines+markers"}

    traces, legend = row_curves(rows, styles, points)
    if not traces:
        return None
    y_axis = axis(describe(metric).axis, [y for trace in traces for y in trace["y"] if y])
    if metric == "cache_hit_rate":
        y_axis = axis(describe(metric).axis, tickformat=".0%", hoverformat=".1%", range=[0, 1.03])
    layout = {"xaxis": labelled_axis("Turn", turns), "yaxis": y_axis, "height": 260}
    return Chart(f"{describe(metric).label} by turn", traces, layout, legend)
