"""The colours of engines, in pages and in plots."""

from collections.abc import Iterable
from itertools import cycle

from paceline_bench.goal.axes import axes_of
from paceline_bench.results.rows import Row

# Okabe and Ito's palette, then the darker of Paul Tol's muted one: all told apart by colour-blind eyes.
COLOURS = [
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000"),
    *("#332288", "#999933", "#882255"),
]
GREY = "#666666"
RED = "#b3261e"


def family_colours(rows: Iterable[Row]) -> dict[str, str]:
    """Give each of the suite's engines a colour, which all the variants of its sweep share."""
    return dict(zip(dict.fromkeys(axes_of(row).family for row in rows), cycle(COLOURS), strict=False))
