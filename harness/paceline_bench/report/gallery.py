"""The plots that a report shows, in order."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import starmap

from paceline_bench.report import plots
from paceline_bench.report.canvas import Figure
from paceline_bench.report.run import Run
from paceline_bench.report.series import count_loads, load_series, sound_rows
from paceline_bench.results.records import QUALITY_TYPES

MAX_PLOTS_IN_SECTION = 12
Section = list[Callable[[], Figure]]


def gallery(run: Run) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with the heading of its section."""
    for heading, section in drawings(run).items():
        for draw in section:
            with suppress(plots.NothingToPlot):
                yield heading, draw()


def drawings(run: Run) -> dict[str, Section]:
    series = load_series(run)
    swept = [rows[0].case for rows in [rows for rows in series if count_loads(rows) > 1] or series[:1]]
    cases = list(dict.fromkeys(row.case for row in sound_rows(run)))
    judged = dict.fromkeys(row.case for row in run.summary.rows if row.type in QUALITY_TYPES)
    sections: dict[str, Section] = {
        "Speed ratios": [partial(plots.speedups, run, width=5)],
        "Latency against rate": [
            partial(plots.latency_against_rate, run, case, metric)
            for case in swept
            for metric in ("median_ttft_ms", "median_tpot_ms")
        ],
        "Throughput against per-user speed": [partial(plots.frontier, run, case) for case in swept],
        "Latency distributions": [partial(plots.latency_distribution, run, case) for case in cases],
        "Request timelines": [partial(plots.timeline, run, case) for case in cases],
        "Speed against accuracy": [partial(plots.speed_against_accuracy, run, None, case) for case in judged],
    }
    return dict(starmap(_within_limit, sections.items()))


def _within_limit(heading: str, section: Section) -> tuple[str, Section]:
    shown = f" ({MAX_PLOTS_IN_SECTION} of {len(section)})" if len(section) > MAX_PLOTS_IN_SECTION else ""
    return heading + shown, section[:MAX_PLOTS_IN_SECTION]
