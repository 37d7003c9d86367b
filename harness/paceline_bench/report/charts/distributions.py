"""Draws the cumulative distribution of each latency."""

import numpy as np

from paceline_bench.report.charts.curves import representatives, row_curves
from paceline_bench.report.charts.figure import Chart, Json, Section, axis, rounded
from paceline_bench.report.charts.rows import RowStyles
from paceline_bench.report.run import Run
from paceline_bench.report.series import latencies_ms, sound_rows
from paceline_bench.results.rows import Row, by_case


def distribution_section(run: Run, styles: RowStyles) -> Section:
    def charts(rows: list[Row]) -> list[Chart]:
        shown = representatives(rows, styles)
        return list(
            filter(None, (_distribution(run, shown, name, styles) for name in ("ttft", "itl", "e2el")))
        )

    cases = by_case(sorted(sound_rows(run), key=styles.is_winner, reverse=True))
    caption = "The share of requests, or for ITL of gaps, at or below each latency."
    return Section.limited("Latency distributions", caption, cases, charts)


def _distribution(run: Run, rows: list[Row], name: str, styles: RowStyles) -> Chart | None:
    shares = np.concatenate([np.linspace(0, 0.9, 46), np.linspace(0.905, 1, 20)])

    def points(row: Row) -> Json | None:
        if not len(values := latencies_ms(run, row, name)):
            return None
        steps = np.quantile(values, shares, method="inverted_cdf")
        return {"x": rounded(steps), "y": rounded(shares), "line": {"shape": "vh"}}

    traces, legend = row_curves(rows, styles, points)
    if not traces:
        return None
    extent = [ms for trace in traces for ms in trace["x"][5:]]
    y_axis = axis("At or below", tickformat=".0%", hoverformat=".1%", range=[0, 1.03])
    layout = {"xaxis": axis(f"{name.upper()} (ms)", extent, nticks=6), "yaxis": y_axis, "height": 240}
    return Chart(name.upper(), traces, layout, legend)
