"""What all plots share: the figure class, each engine's colour and marker, and the scales."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import matplotlib
import matplotlib.figure
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D

from paceline_bench.report.colours import COLOURS
from paceline_bench.results.rows import Row

MARKERS = "os^DvPX*h<>"
STYLE: Any = {
    "text.parse_math": False,  # names are the user's, and may hold dollar signs
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
styled = matplotlib.rc_context(STYLE)


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook can show without pyplot."""

    def as_bytes(self, kind: str) -> bytes:
        # A fixed salt and no date: the same run gives the same file.
        with (
            matplotlib.rc_context({"svg.hashsalt": "bench", "svg.fonttype": "none"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has more fonts
            metadata = {"Date": None} if kind == "svg" else None
            self.savefig(out := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
        return out.getvalue()

    def _repr_png_(self) -> bytes:
        return self.as_bytes("png")


class EngineStyle(NamedTuple):
    color: str
    marker: str


def engine_styles(rows: Iterable[Row]) -> dict[str, EngineStyle]:
    """Give each engine a colour and a marker, in the order of the run's rows."""
    cycle = map(EngineStyle, itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    return dict(zip(dict.fromkeys(row.engine for row in rows), cycle, strict=False))


def new_figure(title: str, height: float = 3.6, width: float = 5.0) -> Figure:
    figure = Figure((width, height), layout="constrained")
    wrapped = textwrap.fill(title, int(10 * width), max_lines=3)
    figure.suptitle(wrapped, x=0.01, ha="left", fontsize=11, fontweight="bold")
    return figure


def add_legend(figure: Figure, entries: dict[str, EngineStyle]) -> None:
    """Add a legend below the axes, where it hides no data."""
    labels = [textwrap.fill(name, 48, max_lines=2) for name in entries]
    handles = [Line2D([], [], linestyle="", **style._asdict()) for style in entries.values()]
    room, widths = 10 * figure.get_figwidth(), [len(label) + 4 for label in labels]
    columns = len(labels) if sum(widths) <= room else max(1, int(room // max(widths)))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, handletextpad=0.3, columnspacing=1
    )
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))


def fit_scale(axes: Axes, which: str, values: Iterable[float]) -> None:
    """Start the axis at zero, or make it logarithmic if the values span more than a factor of 20."""
    positive = [value for value in values if value > 0]
    axis: Axis = getattr(axes, f"{which}axis")
    if positive and max(positive) > 20 * min(positive):
        axes.set(**{f"{which}scale": "log"})
        axis.set_major_locator(
            ticker.LogLocator(subs=(1, 3) if max(positive) < 1000 * min(positive) else (1,))
        )
        axis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.set(**{f"{which}lim": (0, 1.08 * max(positive, default=1))})
        axis.set_major_locator(ticker.MaxNLocator(5))
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
