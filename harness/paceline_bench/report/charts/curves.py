"""Draws one curve for each of a case's rows."""

from collections.abc import Callable
from itertools import cycle

from paceline_bench.report.charts.figure import Json, Key, text
from paceline_bench.report.charts.rows import RowStyles, by_family, spaced_name
from paceline_bench.results.headlines import describe, value_of
from paceline_bench.results.rows import Row

MAX_CURVES = 6
DASHES = {"solid": "━", "dash": "╍", "dot": "┈"}


def representatives(rows: list[Row], styles: RowStyles) -> list[Row]:
    """Of a sweep too large to draw, return each engine's best row."""
    if len(rows) <= MAX_CURVES:
        return rows
    places = {id: place for place, id in enumerate(styles.settings)}

    def best_first(row: Row) -> tuple[int, float]:
        figure = value_of(row.metrics, row.headline[0]) or 0
        return places.get(row.id, 0), -figure if describe(row.headline[0]).higher_is_better else figure

    return [min(own, key=best_first) for own in by_family(rows).values()][: 2 * MAX_CURVES]


def row_curves(
    rows: list[Row], styles: RowStyles, points: Callable[[Row], Json | None]
) -> tuple[list[Json], list[Key]]:
    """Return a line for each row that has points. The variants of one engine differ in their dashes."""
    traces, legend = [], []
    for family, own in by_family(rows).items():
        for row, (dash, mark) in zip(own, cycle(DASHES.items()), strict=False):
            if found := points(row):
                line = {"color": styles.colour(row), "width": 2, "dash": dash} | found.pop("line", {})
                hover = {"hovertext": text(spaced_name(row)), "hoverinfo": "x+y+text"}
                traces.append({"mode": "lines", "line": line, "meta": family} | hover | found)
                legend.append(Key(spaced_name(row), styles.colour(row), mark))
    return traces, legend
