"""Plots for notebooks and files. Each takes a loaded run and returns a matplotlib figure.

A `case` is a value of `run.rows["case"]`; the default is the first that suits. Invalid rows are never
drawn, nor an engine that failed the fidelity test, except against its accuracy.
"""

import textwrap
from collections.abc import Callable, Collection, Iterable

import numpy as np
from matplotlib import ticker

from paceline_bench.comparisons.comparison import engine_name, times
from paceline_bench.errors import BadInput, nearest
from paceline_bench.report.canvas import (
    EngineStyle,
    Figure,
    add_legend,
    engine_styles,
    fit_scale,
    new_figure,
    styled,
)
from paceline_bench.report.colours import GREY
from paceline_bench.report.run import Run
from paceline_bench.report.series import (
    first_of,
    latencies_ms,
    load_series,
    pick_case,
    quality_and_errors,
    sound_rows,
    speed_and_quality,
)
from paceline_bench.results.headlines import describe, score_text, value_of
from paceline_bench.results.rows import Row, by_case

__all__ = [
    "frontier",
    "latency_against_rate",
    "latency_distribution",
    "speed_against_accuracy",
    "speedups",
    "timeline",
]

LATENCIES = ("ttft", "tpot", "itl", "e2el")
MAX_GROUPS = 20
MAX_TIMELINE_REQUESTS = 120


@styled
def speedups(
    run: Run, against: str | None = None, engines: Iterable[str] | None = None, width: float = 7.0
) -> Figure:
    """The speed of `engines` (by default all) over that of `against`, in every headline metric."""
    styles, against = engine_styles(run.summary.rows), against or run.baseline
    wanted = _among(styles, engines or styles, "engine")
    every = [[s for s in ranking.against(against) if s.row.engine in wanted] for ranking in run.rankings]
    every = [sorted(found, key=lambda s: wanted.index(s.row.engine)) for found in every if found]
    first_of(every, f"valid timings of {against or 'one engine'} beside another's")
    groups, most = every[:MAX_GROUPS], max(map(len, every))
    baseline_label = max((s.labels[1] for found in groups for s in found), key=len)
    title = f"Speed over {baseline_label}" + (
        f" ({len(groups)} of {len(every)})" if every[MAX_GROUPS:] else ""
    )
    figure = new_figure(title, 1.1 + len(groups) * max(0.48, 0.24 * most + 0.1), width)
    axes, thickness, reach = figure.subplots(), 0.8 / max(most, 1.3), 1.0
    for place, found in enumerate(groups):
        for index, speedup in enumerate(found):
            assert speedup.ratio
            value, interval, _ = speedup.ratio
            y = place + thickness * (index - (len(found) - 1) / 2)
            axes.barh(y, value, 0.92 * thickness, color=styles[speedup.row.engine].color)
            end = min(interval.high, 2 * value) if interval else value
            if interval:
                axes.hlines(y, interval.low, end, color="#222222", linewidth=1)
            if interval and interval.high > end:  # too wide to draw
                axes.plot(end, y, ">", color="#222222", markersize=4)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.annotate(
                times(value), (end, y), (4, 0), textcoords="offset points", va="center", bbox=backing
            )
            reach = max(reach, end)
    named = [(textwrap.fill(s.row.case, int(5 * width), max_lines=2), describe(s.metric)) for s, *_ in groups]
    labels = [f"{case}\n{metric.label}" for case, metric in named]
    axes.set_yticks(range(len(groups)), labels, fontsize=9)
    axes.set(xlim=(0, 1.22 * reach), ylim=(len(groups) - 0.5, -0.5), xlabel="Times as fast (more is better)")
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
    axes.grid(False, axis="y")
    add_legend(figure, {s.labels[0]: styles[s.row.engine] for found in groups for s in found})
    return figure


@styled
def latency_against_rate(run: Run, case: str | None = None, metric: str = "median_ttft_ms") -> Figure:
    """A latency over the rate of completed requests, for every load of the workload that `case` has."""
    rows = [row for row in _series(run, case) if value_of(row.metrics, metric)]
    figure = _curves(
        run, rows, f"{describe(metric).label} against rate", lambda m: (m["request_throughput"], m[metric])
    )
    figure.axes[0].set(xlabel="Completed (requests/s)", ylabel=describe(metric).axis)
    return figure


@styled
def frontier(run: Run, case: str | None = None) -> Figure:
    """Throughput against one user's speed. The band joins the points that nothing beats on both."""
    needed = ("median_tpot_ms", "output_throughput")
    rows = [row for row in _series(run, case) if all(value_of(row.metrics, name) for name in needed)]

    def point(metrics: dict[str, float]) -> tuple[float, float]:
        return 1000 / metrics["median_tpot_ms"], metrics["output_throughput"]

    figure = _curves(
        run, rows, "Throughput against per-user speed", point, {"frontier": EngineStyle("#cccccc", "s")}
    )
    best: list[tuple[float, float]] = []
    for x, y in sorted((point(row.metrics) for row in rows), reverse=True):
        if not best or y > best[-1][1]:
            best.append((x, y))
    figure.axes[0].plot(*zip(*best, strict=True), "o-", color="#cccccc", linewidth=9, markersize=14, zorder=1)
    figure.axes[0].set(
        xlabel="Tokens/s for one user (1 / median TPOT)", ylabel="Output of all users (tokens/s)"
    )
    return figure


@styled
def latency_distribution(
    run: Run, case: str | None = None, metrics: Iterable[str] = ("ttft", "itl")
) -> Figure:
    """The share of values below each latency. `metrics` are out of ttft, tpot, itl and e2el."""
    rows, styles = _recorded(run, case), engine_styles(run.summary.rows)

    measured = {
        metric: [latencies_ms(run, row, metric) for row in rows]
        for metric in _among(LATENCIES, metrics, "latency")
    }
    measured = {metric: found for metric, found in measured.items() if any(map(len, found))}
    measured = measured or {"e2el": [latencies_ms(run, row, "e2el") for row in rows]}
    figure = new_figure(f"Latency distribution: {rows[0].case}", 0.6 + 1.7 * len(measured))
    for axes, (metric, found) in zip(
        figure.subplots(len(measured), squeeze=False).flat, measured.items(), strict=True
    ):
        extent = []
        for row, values in zip(rows, found, strict=True):
            if len(values):
                levels = np.linspace(0, 1, min(len(values), 400) + 1)
                steps = np.sort(values)[np.maximum(np.ceil(levels * len(values) - 1e-6).astype(int) - 1, 0)]
                axes.step(steps, levels, where="post", color=styles[row.engine].color)
                extent += [np.percentile(values, 10), steps[-1]]
        fit_scale(axes, "x", extent)
        axes.set(xlabel=f"{metric.upper()} (ms)", ylabel="At or below", ylim=(0, 1.03), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    add_legend(figure, {engine_name(row): styles[row.engine] for row in rows})
    return figure


@styled
def timeline(run: Run, case: str | None = None, repeat: int = 0) -> Figure:
    """One line a request: its wait in the client, the wait for its first token, then its tokens."""
    rows, styles = _recorded(run, case), engine_styles(run.summary.rows)
    figure = new_figure(f"Requests in time: {rows[0].case}", 0.9 + 1.5 * len(rows))
    for axes, row in zip(figure.subplots(len(rows), sharex=True, squeeze=False).flat, rows, strict=True):
        passes = [
            r.requests for r in run.records[row.id] if r.info.repeat == repeat and r.requests is not None
        ]
        requests, colour = first_of(passes, f"repeat {repeat} of {row.id}"), styles[row.engine].color
        every = -(-len(requests) // MAX_TIMELINE_REQUESTS)
        first = np.fmin(requests.first, requests.end)
        # Requests that were ready together go in the order in which they were served.
        shown, places = np.lexsort((first, requests.ready))[::every], np.arange(1, len(requests) + 1)[::every]
        stages = (
            (requests.due, requests.sent, "#dddddd"),
            (requests.sent, first, GREY),
            (first, requests.end, colour),
        )
        for start, end, shade in stages:
            axes.hlines(places, start[shown], end[shown], shade, linewidth=np.clip(75 / len(shown), 0.8, 6))
        axes.set_title(
            textwrap.fill(engine_name(row), 40) + (f", 1 request in {every}" if every > 1 else ""),
            loc="left",
            size=10,
        )
        axes.set(ylabel="Request", ylim=(len(requests) * 1.02 + 0.6, 0.4 - 0.02 * len(requests)))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(3, integer=True, min_n_ticks=1))
        axes.grid(False, axis="y")
    axes.set(xlabel="Seconds from the start (tokens stream where coloured)", xlim=(0, None))
    add_legend(
        figure,
        {
            "waiting in the client": EngineStyle("#dddddd", "s"),
            "before the first token": EngineStyle(GREY, "s"),
        },
    )
    return figure


@styled
def speed_against_accuracy(run: Run, case: str | None = None, accuracy_case: str | None = None) -> Figure:
    """A case's headline speed against an accuracy score, or against the error of a fidelity test."""
    pairs = speed_and_quality(run, case, accuracy_case)
    rows, judged = [row for row, _ in pairs], pairs[0][1]
    speed, styles = rows[0].headline[0], engine_styles(run.summary.rows)
    figure = new_figure(f"Speed against {judged.case}: {rows[0].case}")
    axes, heights = figure.subplots(), []
    for row, quality in pairs:
        y, below, above = quality_and_errors(quality)
        heights.append(y)
        spread = [[below], [above]]
        axes.errorbar(
            row.metrics[speed], y, spread, markersize=8, clip_on=False, **styles[row.engine]._asdict()
        )
    fit_scale(axes, "x", [row.metrics[speed] for row in rows])
    axes.set_xlabel(
        f"{describe(speed).axis}; {'more' if describe(speed).higher_is_better else 'less'} is faster"
    )
    if "score" not in judged.metrics:
        fit_scale(axes, "y", heights)
        axes.set_ylabel("Mean log-probability error;\nless is better")
    else:
        axes.set_ylabel(f"{judged.metrics['score_metric']}\nwith its 95% interval")
        if score_text(heights[0], judged.metrics["score_metric"]).endswith("%"):
            axes.set_ylim(0, 1)
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    add_legend(figure, {engine_name(row): styles[row.engine] for row in rows})
    return figure


def _curves(
    run: Run,
    rows: list[Row],
    title: str,
    point: Callable[[dict[str, float]], tuple[float, float]],
    more_legend: dict[str, EngineStyle] | None = None,
) -> Figure:
    first_of(rows, "rows with that latency")
    figure = new_figure(f"{title}: {', '.join(dict.fromkeys(row.test_name for row in rows))}")
    axes, points = figure.subplots(), np.array([point(row.metrics) for row in rows])
    drawn = {
        name: style
        for name, style in engine_styles(run.summary.rows).items()
        if any(r.engine == name for r in rows)
    }
    for engine, style in drawn.items():
        axes.plot(*points[[row.engine == engine for row in rows]].T, clip_on=False, **style._asdict())
    fit_scale(axes, "x", points[:, 0])
    fit_scale(axes, "y", points[:, 1])
    names = {row.engine: engine_name(row) for row in rows}
    add_legend(figure, {names[engine]: style for engine, style in drawn.items()} | (more_legend or {}))
    return figure


def _series(run: Run, case: str | None) -> list[Row]:
    return pick_case({row.case: rows for rows in load_series(run) for row in rows}, case, "valid timings")


def _recorded(run: Run, case: str | None) -> list[Row]:
    recorded = (r for r in sound_rows(run) if any(p.requests is not None for p in run.records.get(r.id, [])))
    return pick_case(by_case(recorded), case, "recorded requests")


def _among(known: Collection[str], names: Iterable[str], what: str) -> list[str]:
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in known]:
        raise BadInput(f"there is no {what} {unknown[0]!r}{nearest(unknown[0], known)}")
    return chosen
