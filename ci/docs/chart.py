"""The headline chart: our speed over that of the fastest peer, by model and workload."""

import hashlib
from itertools import groupby
from typing import NamedTuple

from ci.docs.blocks import Block
from ci.docs.selection import Line, parse_mapping, selections
from ci.docs.stored_runs import figure_metric, provenance
from paceline_bench.comparisons.comparison import times
from paceline_bench.report.canvas import Figure, styled
from paceline_bench.report.colours import COLOURS, GREY, RED


class Bar(NamedTuple):
    group: str
    label: str
    ratio: float
    interval: tuple[float, float] | None
    peer: str


def speed_chart(block: Block) -> str:
    """Draw the SVG that `file` names, beside the page, and return the image with its provenance."""
    keys = parse_mapping(block.declaration)
    name = keys.pop("file", "")
    if not str(name).endswith(".svg"):
        raise ValueError("`file` must name an SVG file")
    lines = [line for part in selections(keys) for line in part.lines()]
    bars, path = list(map(_bar, lines)), block.page.parent / name
    # Fonts and matplotlib's version change the drawing, so a digest of the bars says whether it is stale.
    stamp = f"<!-- bars {hashlib.sha256(repr(bars).encode()).hexdigest()[:16]} -->\n"
    if not (path.exists() and path.read_text(encoding="utf-8").endswith(stamp)):
        block.files[path] = _draw(bars).as_bytes("svg").decode() + stamp
    ratios = [bar.ratio for bar in bars]
    summary = f"paceline is {times(min(ratios))} to {times(max(ratios))} as fast as the fastest peer"
    return (
        f"![{summary}]({name})\n\n{provenance((each for line in lines for each in line.shown), block.page)}"
    )


def _bar(line: Line) -> Bar:
    if not ((comparison := line.comparison) and comparison.ratio):
        raise ValueError(f"no peer has a valid {line.figure} in {line.workload} of {line.run.name}")
    value, interval, _ = comparison.ratio
    return Bar(
        group=line.part.label,
        label=f"{line.workload}: {figure_metric(line.figure).label}",
        ratio=round(value, 4),
        interval=(round(interval.low, 4), round(interval.high, 4)) if interval else None,
        peer=next(heading for heading, side in line.sides.items() if side is line.best_peer),
    )


@styled
def _draw(bars: list[Bar]) -> Figure:
    groups = [(name, list(found)) for name, found in groupby(bars, key=lambda bar: bar.group)]
    figure = Figure((7.5, 0.6 + 0.25 * len(bars) + 0.35 * len(groups)), layout="constrained")
    heights = [len(found) for _, found in groups]
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    reach = max(1, *(bar.ratio for bar in bars))
    for axes, (name, found) in zip(panels, groups, strict=True):
        for place, bar in enumerate(found):
            axes.barh(place, bar.ratio, 0.72, color=COLOURS[0] if bar.ratio >= 1 else RED)
            low, high = bar.interval or (bar.ratio, bar.ratio)
            high = min(high, 1.15 * reach)
            axes.hlines(place, low, high, color="#222222", linewidth=1.2)
            text = f"{times(bar.ratio)} {bar.peer}"
            axes.annotate(text, (max(high, 1), place), (5, 0), textcoords="offset points", va="center")
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.set_yticks(range(len(found)), [bar.label for bar in found])
        axes.set(xlim=(0, 1.45 * reach), ylim=(len(found) - 0.5, -0.5))
        axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
        axes.grid(False)
    lines = "; lines are 95% intervals" if any(bar.interval for bar in bars) else ""
    panels[-1].set_xlabel(f"Speed over the fastest peer{lines}")
    return figure
