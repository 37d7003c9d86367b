"""Draws a pass over time: each request's latencies, above the server's queue and KV cache."""

import numpy as np

from paceline_bench.goal.slo import slo_text
from paceline_bench.report.charts.figure import (
    Chart,
    Json,
    Key,
    Section,
    axis,
    horizontal_line,
    rounded,
    upright,
)
from paceline_bench.report.charts.rows import RowStyles, spaced_name
from paceline_bench.report.colours import GREY, RED
from paceline_bench.report.run import Run
from paceline_bench.results.records import Record, Timeline
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.rows import Row

MAX_POINTS = 300
IN_FLIGHT, RUNNING, WAITING, CACHE = "#d9dfe5", "#3b4a5a", "#D55E00", "#6f42c1"
Panels = dict[str, list[Json]]
"""The traces of each panel, by the title of its axis."""


def over_time_section(run: Run, styles: RowStyles) -> Section:
    """An invalid row is drawn too, since this is where its cause shows."""
    first_passes = {
        row.id: (row, timed[0])
        for row in sorted(run.summary.rows, key=styles.is_winner, reverse=True)
        if (timed := [each for each in run.records.get(row.id, []) if each.requests is not None])
    }
    caption = (
        "The first pass of a row. A queue that grows, or a KV cache that fills, explains a rising TTFT. "
        f"Past {MAX_POINTS} points, each is the highest of its neighbours."
    )
    section = Section.limited(
        "Client and server over time", caption, first_passes, lambda pair: [_chart(*pair, styles)]
    )
    section.names_its_view = False
    return section


def _chart(row: Row, record: Record, styles: RowStyles) -> Chart:
    requests, colour = record.requests, styles.colour(row)
    assert requests is not None
    names = [name for name in ("ttft", "tpot") if np.isfinite(getattr(requests, name)).any()] or ["e2el"]
    panels: Panels = {f"{name.upper()} (ms)": [_dots(requests, name, colour)] for name in names}
    panels["Requests"] = [_in_flight(requests)]
    legend = [Key("a request, when it was sent", colour), Key("in flight from the client", IN_FLIGHT, "■")]
    notes = [] if row.valid else [f"This row is invalid. {' '.join(row.problems)}"]
    if record.info.timeline:
        legend += _add_server(panels, record.info.timeline)
    else:
        notes.append("The server's queue and KV cache were not sampled.")

    traces, layout = _stacked(panels)
    for index, name in enumerate(names):
        if limit := row.slo.get(f"{name}_ms"):
            label = f"SLO: {slo_text({f'{name}_ms': limit})}"
            layout["shapes"].append(horizontal_line(limit, label, RED, yref=f"y{_suffix(index)}"))
            layout[f"yaxis{_suffix(index)}"]["autorangeoptions"] = {"include": [1.3 * limit]}
    if window := record.info.window:
        layout["shapes"] += [upright("line", at, at, line={"color": GREY, "dash": "dot"}) for at in window]
        legend.append(Key("the ends of the steady window", GREY, "┆"))
    return Chart(f"{spaced_name(row)}: {row.case}", traces, layout, legend, notes, is_wide=True)


def _dots(requests: Requests, latency: str, colour: str) -> Json:
    sent, ms = _peaks(requests.sent, 1000 * getattr(requests, latency))
    return {
        "x": rounded(sent),
        "y": rounded(ms),
        "mode": "markers",
        "marker": {"color": colour, "size": 5},
        "cliponaxis": False,
        "hovertemplate": "%{y:,.4~r} ms, sent at %{x:.2f} s<extra></extra>",
    }


def _in_flight(requests: Requests) -> Json:
    times, was_sent = np.linspace(0, np.nanmax(requests.end), MAX_POINTS), np.isfinite(requests.sent)
    begun, ended = (
        np.searchsorted(np.sort(column[was_sent]), times, side="right")
        for column in (requests.sent, requests.end)
    )
    area = {
        "fill": "tozeroy",
        "fillcolor": IN_FLIGHT,
        "mode": "lines",
        "line": {"color": IN_FLIGHT, "shape": "hv"},
    }
    return _series(times, begun - ended, "in flight") | area


def _add_server(panels: Panels, timeline: Timeline) -> list[Key]:
    """Add each gauge that the server has, and return their keys."""
    gauges = (
        ("Requests", np.array(timeline.running, float), "running in the server", RUNNING),
        ("Requests", np.array(timeline.waiting, float), "waiting in its queue", WAITING),
        ("KV cache (%)", 100 * np.array(timeline.kv_cache_usage, float), "% of its KV cache in use", CACHE),
    )
    keys = []
    for panel, samples, what, colour in gauges:
        times, values = _peaks(np.array(timeline.time_s), samples)
        if len(values):
            style = {"mode": "lines+markers" if len(values) < 30 else "lines", "line": {"color": colour}}
            panels.setdefault(panel, []).append(_series(times, values, what) | style)
            keys.append(Key(what, colour, "━"))
    return keys


def _series(times: np.ndarray, values: np.ndarray, what: str) -> Json:
    hover = f"%{{y:,.4~r}} {what}, at %{{x:.1f}} s<extra></extra>"
    return {"x": rounded(times), "y": rounded(values), "hovertemplate": hover}


def _stacked(panels: Panels) -> tuple[list[Json], Json]:
    """Put the panels above one another, on one time axis."""
    count, traces = len(panels), []
    layout: Json = {"height": 40 + 115 * count, "shapes": []}
    layout["xaxis"] = axis("Seconds from the start of the pass", anchor=f"y{_suffix(count - 1)}")
    for index, (title, drawn) in enumerate(panels.items()):
        domain = [(count - index - 1) / count, (count - index - 0.15) / count]
        layout[f"yaxis{_suffix(index)}"] = axis(title, domain=domain, nticks=4, fixedrange=True)
        traces += [trace | {"yaxis": f"y{_suffix(index)}"} for trace in drawn]
    return traces, layout


def _suffix(index: int) -> str:
    """plotly's axes are y, y2, y3 and so on."""
    return str(index + 1) if index else ""


def _peaks(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thin a series by keeping the highest of each run of neighbours, so that no spike is lost."""
    known = np.flatnonzero(np.isfinite(values))
    runs = np.array_split(known[np.argsort(times[known])], MAX_POINTS)
    kept = [run[values[run].argmax()] for run in runs if len(run)]
    return times[kept], values[kept]
