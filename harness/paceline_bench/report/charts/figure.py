"""What all charts share: their containers, their layout, and the escaping of names."""

import html
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

Json = dict[str, Any]
T = TypeVar("T")
LOG_SCALE_SPAN = 20
MAX_VIEWS = 100
INK = "#1b1f24"


class Key(NamedTuple):
    """An entry of a chart's legend, which the page writes as HTML so that long names wrap."""

    label: str
    colour: str
    mark: str = "●"


@dataclass
class Chart:
    title: str
    traces: list[Json]
    """A trace's `meta` names its engine, by which the page's filter hides it."""
    layout: Json
    legend: list[Key] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fine_print: list[str] = field(default_factory=list)
    """Notes that stay folded until the reader asks."""
    is_wide: bool = False

    @property
    def figure(self) -> Json:
        usual = {
            "height": 320,
            "margin": {"l": 8, "r": 12, "t": 10, "b": 8},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "showlegend": False,
            "hovermode": "closest",
            "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": INK}},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
        }
        return {"data": self.traces, "layout": usual | self.layout}


@dataclass
class Section:
    """Charts under one heading. The reader picks one of the views at a time."""

    heading: str
    caption: str
    views: dict[str, list[Chart]]
    names_its_view: bool = False
    """Whether a lone view's name is shown, since its charts' titles do not say it."""

    def __post_init__(self) -> None:
        self.views = {name: charts for name, charts in self.views.items() if charts}

    @classmethod
    def limited(
        cls, heading: str, caption: str, subjects: dict[str, T], draw: Callable[[T], list[Chart]]
    ) -> Self:
        """Make a view of each subject, up to a number that keeps the page small."""
        views = {name: draw(subject) for name, subject in list(subjects.items())[:MAX_VIEWS]}
        heading += f" ({MAX_VIEWS} of {len(subjects)})" if len(subjects) > MAX_VIEWS else ""
        return cls(heading, caption, views, names_its_view=True)

    @classmethod
    def paged(cls, heading: str, caption: str, charts: list[Chart], page_size: int) -> Self:
        """Make a view of every `page_size` charts, so that a browser never draws hundreds at once."""
        pages = {start: charts[start : start + page_size] for start in range(0, len(charts), page_size)}
        views = {
            f"{start + 1} to {start + len(page)} of {len(charts)}": page for start, page in pages.items()
        }
        return cls(heading, caption, views)


def text(*lines: str, width: int = 46) -> str:
    """Return lines as plotly shows them. It reads some HTML in any text, so all text passes through here."""
    wrapped = (part for line in lines for part in textwrap.wrap(line, width, max_lines=6))
    return "<br>".join(html.escape(part, quote=False) for part in wrapped)


def axis(title: str, values: Iterable[float] = (), log_past: float = LOG_SCALE_SPAN, **settings: Any) -> Json:
    """Start an axis at zero, or make it logarithmic if its values span a factor over `log_past`."""
    positive = [value for value in values if value > 0]
    scale: Json = {"rangemode": "tozero"}
    if positive and max(positive) > log_past * min(positive):
        scale = {"type": "log", "dtick": "D2" if max(positive) < 1000 * min(positive) else 1}
        scale |= {"minorloglabels": "complete"}
    style = {
        "gridcolor": "#e9ecef",
        "zerolinecolor": "#c5cbd2",
        "automargin": True,
        "ticklabelstandoff": 4,
        "tickformat": ",~r",
    }
    return {"title": {"text": text(title), "standoff": 8}} | style | scale | settings


def labelled_axis(title: str, labels: list[str], width: int = 24, **settings: Any) -> Json:
    """Return an axis whose places 0, 1, 2 and so on have these labels."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [text(each, width=width) for each in labels]}
    plain = {"showgrid": False, "zeroline": False, "rangemode": "normal", "ticks": ""}
    return axis(title) | ticks | plain | settings


def horizontal_line(y: float, label: str, colour: str, yref: str = "y") -> Json:
    return {
        "type": "line",
        **{"xref": "paper", "x0": 0, "x1": 1, "yref": yref, "y0": y, "y1": y},
        "line": {"color": colour, "width": 1.5, "dash": "dash"},
        "label": {
            "text": text(label),
            "textposition": "start",
            "yanchor": "bottom",
            "font": {"color": colour},
        },
    }


def upright(kind: str, start: float, end: float, **style: object) -> Json:
    return {"type": kind, "x0": start, "x1": end, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"} | style


def rounded(values: Iterable[float | None]) -> list[float | None]:
    """Keep five digits, which is plenty for a chart. JSON has no NaN, so that becomes a gap."""
    return [None if value is None or value != value else float(f"{value:.5g}") for value in values]
