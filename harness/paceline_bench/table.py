"""A table of plain text, and how it is written in Markdown or a terminal."""

import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from rich import box, table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from tabulate import tabulate

NOTHING = "–"
STYLES = {"ok": "green", "passed": "green", "skipped": "yellow", "invalid": "red", "FAILED": "red"}
PROSE_WIDTH = 44
"""A column that is wider than this is prose."""
MIN_COLUMN_WIDTH = 11
"""No column is narrowed further, so that no number is ever cut."""
GAP = 2
"""Between two columns in a terminal."""


@dataclass
class Table:
    title: str
    headers: list[str]
    lines: list[list[str]]
    caption: str = ""

    @classmethod
    def of(cls, title: str, entries: Iterable[dict[str, str]], caption: str = "") -> Self:
        """Make a table with a line for each entry, and a column for each key that has a value in any."""
        found = list(entries)
        keys = dict.fromkeys(key for entry in found for key in entry)
        headers = [key for key in keys if any(entry.get(key, "") not in ("", NOTHING) for entry in found)]
        return cls(title, headers, [[entry.get(key, NOTHING) for key in headers] for entry in found], caption)

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it is aligned to the right."""
        columns = zip(*self.lines, strict=True)
        return [
            all(re.match(r"[+-]?\d|[–≤]|$", cell) and len(cell) < 30 and ".." not in cell for cell in column)
            for column in columns
        ]

    def markdown(self, max_chars: int) -> str:
        if not self.lines:
            return ""
        headers, *lines = ([escape(shortened(cell)) for cell in line] for line in (self.headers, *self.lines))
        sides = ["right" if right else "left" for right in self.numeric]
        padded = tabulate(lines, headers, tablefmt="pipe", colalign=sides, disable_numparse=True)
        # Padding to the widest cell would use up the room that a pull request's comment has.
        header, rule, *body = re.sub(" +", " ", padded).split("\n")
        parts = [
            f"## {escape(self.title)}",
            "",
            header,
            re.sub("-+", "--", rule),
            as_many_as_fit(body, max_chars),
        ]
        return "\n".join([*parts, "", escape(self.caption)]).rstrip() + "\n\n"

    def print(self, max_width: int | None = None) -> None:
        """Print the table within `max_width`. Without one, only its columns of prose may wrap."""
        if not self.lines:
            return
        out = Console(soft_wrap=True)
        lines = [list(map(one_line, line)) for line in (self.headers, *self.lines)]
        widths = _fitted_widths(
            list(zip(*lines, strict=True)),
            # People search logs, so by default a line is not wrapped unless it goes to a terminal.
            room=max_width or (out.width if out.is_terminal else 200),
            min_width=MIN_COLUMN_WIDTH if max_width else PROSE_WIDTH,
        )
        shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for header, right, width in zip(lines[0], self.numeric, widths, strict=True):
            shown.add_column(Text(header), justify="right" if right else "left", overflow="fold", width=width)
        for line in lines[1:]:
            shown.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in line))
        out.print(Text("\n".join(textwrap.wrap(one_line(self.title), max_width or sys.maxsize)), "bold"))
        for parts in out.render_lines(shown, out.options.update_width(sys.maxsize), pad=False):
            text = Text.assemble(*((part.text, part.style or "") for part in parts))
            text.rstrip()
            out.print(text)
        out.print(Text("\n".join([*textwrap.wrap(one_line(self.caption), max_width or sys.maxsize), ""])))


def _fitted_widths(columns: list[tuple[str, ...]], room: int, min_width: int) -> list[int]:
    """Narrow the widest columns until all fit: first as far as wrapping allows, and then within words."""
    widths = [max(1, *map(cell_len, column)) for column in columns]
    longest_words = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    for floors in ([max(min_width, word) for word in longest_words], [min_width] * len(columns)):
        while sum(widths) + GAP * (len(widths) - 1) > room:
            if not (may_shrink := [index for index, floor in enumerate(floors) if widths[index] > floor]):
                break
            widths[max(may_shrink, key=widths.__getitem__)] -= 1
    return widths


def number(value: float | None) -> str:
    """Write a number with at least three significant digits, and a large one without an exponent."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if abs(value) >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def plain(text: str) -> str:
    """Remove control characters, so that a name or a server's message cannot command the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "", text)


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def escape(text: str) -> str:
    """Escape text so that GitHub does not read it as markup, a link, an emoji or a mention."""
    text = re.sub(
        r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]*[a-z][\w+-]*:)|(?<=www)\.|^[-+]",
        r"\\\g<0>",
        one_line(text),
    )
    return text.replace("@", "@&#8203;")


def shortened(text: str, max_chars: int = 400) -> str:
    return text if len(text) <= max_chars else f"{text[:max_chars]}…"


def as_many_as_fit(lines: list[str], max_chars: int) -> str:
    """Join the lines that fit in `max_chars`, and say how many more there are."""
    count = sum(total <= max_chars for total in accumulate(len(line) + 1 for line in lines))
    return "\n".join(lines[:count] + ([f"\nAnd {len(lines) - count:,} more."] if lines[count:] else []))
