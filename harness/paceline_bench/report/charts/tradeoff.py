"""Each engine's curve of throughput against latency, with the SLO drawn on it."""

import math

from paceline_bench.goal.axes import axes_of, values_text
from paceline_bench.goal.slo import bounded_metric, latency_over_limit, slo_text
from paceline_bench.report.answer import Answer
from paceline_bench.report.charts.figure import Chart, Json, Key, Section, axis, horizontal_line, rounded
from paceline_bench.report.charts.rows import RowStyles, by_family
from paceline_bench.report.colours import GREY, RED
from paceline_bench.report.losers import faults
from paceline_bench.report.run import Run
from paceline_bench.report.series import load_series, sorted_by_load, sound_rows
from paceline_bench.results.headlines import describe, value_of
from paceline_bench.results.rows import Row, group_rows

RATES = ("output_throughput", "total_token_throughput", "request_throughput", "request_goodput")
MAX_VIEWS = 24


def answer_chart(run: Run, styles: RowStyles, answer: Answer) -> Chart | None:
    """Return the chart that shows a recommendation best: that of the limit which the most rows break."""
    groups = _by_lengths(run, answer)
    if chart := next((chart for rows in groups.values() for chart in _charts(rows, styles)), None):
        chart.layout["height"] = 400
    return chart


def tradeoff_section(run: Run, styles: RowStyles) -> Section:
    views: dict[str, list[Row]] = {}
    beside_answers = set()  # By its first row, each view whose first chart an answer already shows.
    if styles.answers:
        for name, answer in styles.answers.items():
            groups = _by_lengths(run, answer)
            views |= {
                f"{name}: {lengths}" if len(groups) > 1 else name: rows for lengths, rows in groups.items()
            }
            beside_answers |= {rows[0].id for rows in list(groups.values())[:1]}
    else:
        for rows in load_series(run):
            cases = list(dict.fromkeys(row.case for row in rows))
            views[cases[0] + (f", and {len(cases) - 1} more of its loads" if cases[1:] else "")] = rows
    caption = (
        "Lower and further right is better. A line joins an engine's loads or, if it has several settings, "
        "those that none of its others beats on both axes. Latencies leave out any wait in the client."
    )
    drawn = {
        name: _charts(rows, styles)[rows[0].id in beside_answers :]
        for name, rows in list(views.items())[:MAX_VIEWS]
        if len(rows) > 1
    }
    return Section("Throughput against latency", caption, drawn, names_its_view=True)


def _by_lengths(run: Run, answer: Answer) -> dict[str, list[Row]]:
    """Group the sound rows of an answer's test by the lengths of their workload."""
    rows = (row for row in sound_rows(run) if row.id in answer.by_row)
    return group_rows(rows, lambda row: values_text(axes_of(row).lengths))


def _charts(rows: list[Row], styles: RowStyles) -> list[Chart]:
    answer = styles.answers.get(rows[0].test_name)
    goal = [answer.recommendation.metric] if answer else []
    rates = [name for name in (*goal, *RATES) if name in RATES]
    rate = next((name for name in rates if any(value_of(row.metrics, name) for row in rows)), RATES[0])
    limited = next((row for row in rows if row.slo), rows[0])
    share = styles.required_attainment(limited)

    def times_broken(limit: str) -> int:
        return sum(latency_over_limit(row, share).get(limit, 0) > 1 for row in rows)

    limits = sorted(limited.slo, key=times_broken, reverse=True)
    latencies = {name: limit for limit in limits if (name := bounded_metric(limited, limit, share))}
    unlimited = ("ttft_ms", "tpot_ms", "e2el_ms")
    latencies |= {f"median_{limit}": limit for limit in unlimited if limit not in limits}
    charts = (_chart(rows, styles, rate, latency, limit) for latency, limit in latencies.items())
    return list(filter(None, charts))


def _chart(rows: list[Row], styles: RowStyles, rate: str, latency: str, limit: str) -> Chart | None:
    rows = [row for row in rows if value_of(row.metrics, rate) is not None and value_of(row.metrics, latency)]
    if not rows:
        return None

    def points(chosen: list[Row]) -> Json:
        return {
            key: rounded(row.metrics[name] for row in chosen) for key, name in (("x", rate), ("y", latency))
        }

    lines: list[Json] = []
    markers: list[Json] = []
    for family, own in by_family(rows).items():
        joined = (
            _frontier(own, rate, latency) if len({row.engine for row in own}) > 1 else sorted_by_load(own)
        )
        line = {"color": styles.colour(own[0]), "width": 2}
        lines.append(points(joined) | {"mode": "lines", "line": line, "hoverinfo": "skip", "meta": family})
        own = sorted(own, key=styles.is_winner)  # The last is drawn on top.
        hover = {"hovertext": [styles.hover(row, rate, latency) for row in own], "hoverinfo": "text"}
        markers.append(
            points(own) | hover | {"mode": "markers", "marker": styles.markers(own), "meta": family}
        )
    markers.sort(key=lambda trace: "star" in trace["marker"]["symbol"])

    limits = sorted({row.slo[limit] for row in rows if limit in row.slo})
    heights = [*(row.metrics[latency] for row in rows), *limits]
    y_axis = axis(describe(latency).axis, heights, log_past=8)
    top = 1.12 * max(heights)
    y_axis["range"] = (
        [math.log10(min(heights) / 1.3), math.log10(1.2 * top)] if "type" in y_axis else [0, top]
    )
    shapes = [horizontal_line(ms, f"SLO: {slo_text({limit: ms})}", RED) for ms in limits]
    if limits:
        area = {"xref": "paper", "x0": 0, "x1": 1, "y0": limits[-1], "y1": 2 * top}
        shapes.append(area | {"type": "rect", "fillcolor": RED, "opacity": 0.06, "line": {"width": 0}})
        shapes[-1]["layer"] = "below"
    layout = {"xaxis": axis(describe(rate).axis, points(rows)["x"]), "yaxis": y_axis, "shapes": shapes}
    title = f"{describe(latency).label} against {describe(rate).label.lower()}"
    below = [row for row in rows if limits and styles.is_ruled_out(row) and row.metrics[latency] <= limits[0]]
    ruled_out = [styles.settings[row.id] for row in below if row.id in styles.settings]
    notes = [
        f"Hollow points below the line {faults(ruled_out) if ruled_out else 'missed another limit'}."
    ] * bool(below)
    is_swept = len({row.engine for row in rows}) > len(lines)
    line_key = Key("an engine's best trade-offs" if is_swept else "rising load", GREY, "━")
    has_lines = any(len(line["x"]) > 1 for line in lines)
    return Chart(title, lines + markers, layout, styles.legend(rows) + [line_key] * has_lines, notes)


def _frontier(rows: list[Row], rate: str, latency: str) -> list[Row]:
    best: list[Row] = []
    for row in sorted(rows, key=lambda row: -row.metrics[rate]):
        if not best or row.metrics[latency] < best[-1].metrics[latency]:
            best.append(row)
    return best
