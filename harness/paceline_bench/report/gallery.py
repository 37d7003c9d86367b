"""The plots that `bench report --plots` writes, in order."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from paceline_bench.report import plots
from paceline_bench.report.canvas import Figure
from paceline_bench.report.run import Run
from paceline_bench.report.series import NothingToPlot, count_loads, load_series, sound_rows
from paceline_bench.results.records import QUALITY_TYPES

MAX_PLOTS_OF_A_KIND = 12


def gallery(run: Run) -> Iterator[Figure]:
    series = load_series(run)
    swept = [rows[0].case for rows in [rows for rows in series if count_loads(rows) > 1] or series[:1]]
    cases = list(dict.fromkeys(row.case for row in sound_rows(run)))
    judged = dict.fromkeys(row.case for row in run.summary.rows if row.type in QUALITY_TYPES)
    latencies = ("median_ttft_ms", "median_tpot_ms")
    kinds: list[list[Callable[[], Figure]]] = [
        [partial(plots.speedups, run)],
        [partial(plots.latency_against_rate, run, case, metric) for case in swept for metric in latencies],
        [partial(plots.frontier, run, case) for case in swept],
        [partial(plots.latency_distribution, run, case) for case in cases],
        [partial(plots.timeline, run, case) for case in cases],
        [partial(plots.speed_against_accuracy, run, None, case) for case in judged],
    ]
    for drawings in kinds:
        for draw in drawings[:MAX_PLOTS_OF_A_KIND]:
            with suppress(NothingToPlot):
                yield draw()
