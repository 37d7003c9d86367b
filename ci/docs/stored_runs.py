"""Looks up rows, figures and ratios in a run of results/. The harness's own code draws every ratio."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ci.docs.pages import ROOT
from paceline_bench.comparisons.comparable import why_unusable
from paceline_bench.comparisons.comparison import Comparison, compare_figures, compare_speed
from paceline_bench.comparisons.measurement import Measurement, measurements
from paceline_bench.errors import nearest
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import PERCENTAGES, Metric, describe
from paceline_bench.table import NOTHING, number, percent

RESULTS = ROOT / "results"
PRODUCT_NAMES = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "lmdeploy": "LMDeploy",
    "llamacpp": "llama.cpp",
    "ollama": "Ollama",
}
QUALITY_FIGURES = {
    "mean_error": Metric("Mean error in log-probability"),
    "perplexity": Metric("Perplexity"),
    "top1_agreement": Metric("Top-1 agreement", "", True),
}
SHARES = {*PERCENTAGES, "acceptance_rate", "prefix_cache_hit_rate", "top1_agreement"}


class StoredRun:
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.run = Run.open(folder)
        self.rows = measurements(self.run.summary)
        self.engines = list(dict.fromkeys(each.row.engine for each in self.rows))

    def cases(self, test: str) -> list[str]:
        """Return the cases of the test with this name, or the one case that it spells out."""
        found = [each.row.case for each in self.rows if test in (each.row.test_name, each.row.case)]
        if not found:
            tests = {each.row.test_name for each in self.rows}
            raise ValueError(f"{self.name} has no test {test!r}{nearest(test, tests)}")
        return list(dict.fromkeys(found))

    def find(self, engine: str, test: str = "") -> Measurement | None:
        """Return an engine's row in a test, if it has one. `ENGINE/TEST` names a test of its own."""
        engine, _, own_test = engine.partition("/")
        if engine not in self.engines:
            raise ValueError(f"{self.name} has no engine {engine!r}{nearest(engine, self.engines)}")
        case, *others = self.cases(own_test or test)
        if others:
            raise ValueError(f"{own_test or test} is a sweep: name one of its cases, such as {case}")
        return next((each for each in self.rows if (each.row.engine, each.row.case) == (engine, case)), None)

    def usable(self, engine: str, test: str = "") -> Measurement:
        if not (found := self.find(engine, test)):
            raise ValueError(f"{engine} did not run {test or 'that test'} in {self.name}")
        if reason := why_unusable(found):
            raise ValueError(f"{found.row.id} in {self.name} cannot be published: {reason.text}")
        return found

    def check_figure(self, figure: str) -> None:
        known = {
            key for each in self.rows for key in (*each.row.metrics, *each.row.metrics.get("scores", ()))
        }
        if figure not in known:
            raise ValueError(f"{self.name} has no figure {figure!r}{nearest(figure, known)}")

    def ceiling(self, side: Measurement) -> str:
        """Return the row's share of the roofline."""
        share = self.run.shares.get(side.row.id)
        return "" if share is None else f"{'≤ ' if self.run.ceilings_read_low else ''}{share:.0%}"


@cache
def stored_run(name: str) -> StoredRun:
    """Open a folder of results/, or one that is given by its absolute path."""
    return StoredRun(RESULTS / name)


def engine_label(engine: str) -> str:
    return PRODUCT_NAMES.get(engine, engine)


def figure_metric(figure: str) -> Metric:
    return QUALITY_FIGURES.get(figure) or describe(figure)


def figure_text(side: Measurement | None, figure: str) -> str:
    """Write a row's figure. A row that may not be compared shows why, and no figure."""
    if side is None:
        return ""
    if why_unusable(side):
        return "invalid" if side.row.valid else side.row.status
    if score := side.row.metrics.get("scores", {}).get(figure):
        return f"{round((score['value'] or 0) * score['questions'])} of {score['questions']}"
    if (value := side.value(figure)) is None:
        return NOTHING
    if figure.endswith("perplexity"):
        return f"{value:.2f}"
    return percent(value) if figure in SHARES else number(value)


def best(sides: Iterable[Measurement | None], figure: str) -> Measurement | None:
    """Return the usable row with the best figure. Of equal ones, the first."""
    sign = 1 if figure_metric(figure).higher_is_better else -1
    usable = [side for side in sides if side and not why_unusable(side) and side.value(figure)]
    return max(usable, key=lambda side: sign * side.row.metrics[figure], default=None)


def compare(side: Measurement, other: Measurement, figure: str) -> Comparison:
    """Compare two rows. Those of different tests differ on purpose, as with and without a feature."""
    found = (compare_speed if side.row.case == other.row.case else compare_figures)(side, other, figure)
    if not found.ratio:
        reason = found.obstacle.text if found.obstacle else ""
        raise ValueError(f"{side.row.id} has no ratio to {other.row.id}: {reason}")
    return found


def provenance(shown: Iterable[tuple[StoredRun, Measurement]], page: Path) -> str:
    """Say where the rows that a table shows come from. Runs with the same facts share a sentence."""
    by_run: dict[StoredRun, list[Measurement]] = {}
    for run, side in shown:
        by_run.setdefault(run, []).append(side)
    links: dict[str, list[str]] = {}
    for run, sides in by_run.items():
        report = Path(os.path.relpath(run.run.folder / "report.md", page.parent)).as_posix()
        links.setdefault(_facts(run, sides), []).append(f"[{run.name}]({report})")
    return "\n".join(f"From {', '.join(names)}: {facts}." for facts, names in links.items())


def _facts(run: StoredRun, sides: list[Measurement]) -> str:
    about, servers = run.run.summary.run, [side.row.server for side in sides]
    facts = [about.hardware.short_text, f"commit {(about.commit or 'unknown')[:7]}"]
    if timed := [side for side in sides if side.value("duration")]:
        repeats = min(len(side.row.repeats) for side in timed)
        starts = min(len(side.samples("duration")) for side in timed)
        facts.append(
            f"{repeats} repeats{' on one start' if starts < 2 else ''}" if repeats > 1 else "one pass"
        )
    facts += [f"{engine_label(s.kind)} {s.version}" for s in servers if s.version and s.kind != "paceline"]
    facts += [server.acceptance_label for server in servers if server.acceptance_label]
    if disturbed := dict.fromkeys(side.row.id for side in sides if side.disturbance):
        facts.append(f"{len(disturbed)} of the rows disturbed")
    return ", ".join(dict.fromkeys(facts))
