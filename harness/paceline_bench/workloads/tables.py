"""Reads a prompt file or a trace as rows with named columns, from CSV, JSON or JSON Lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from paceline_bench.errors import BadInput, repeated
from paceline_bench.userfiles import first_character, open_text, read_objects
from paceline_bench.workloads.csv_files import column_key, read_csv

GROUPED_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
GROUPED_BY_SPACES = re.compile(r"[1-9]\d{0,2}([\s']\d{3})+([.,]\d+)?")


@dataclass(frozen=True)
class TableRow:
    where: str
    """The file and line, for error messages."""
    cells: dict[str, Any]
    """By `column_key`."""
    decimal_comma: bool = False
    """Whether the file may write 1.5 as `1,5`. Spreadsheets that do so separate cells with semicolons."""

    @classmethod
    def from_object(cls, where: str, entry: dict[str, Any]) -> Self:
        cells = {column_key(key): value for key, value in entry.items()}
        if len(cells) < len(entry):
            raise BadInput(f"{where}: two columns are named {repeated(map(column_key, entry))[0]}")
        return cls(where, cells)

    def get(self, column: str) -> Any:
        """Return a cell as it was written, or None if it is missing or blank."""
        value = self.cells.get(column_key(column))
        return None if isinstance(value, str) and not value.strip() else value

    def error(self, column: str, expected: str) -> BadInput:
        """Return the error to raise for a cell that is not what was `expected`."""
        found = "nothing" if self.get(column) is None else f"{self.get(column)!r:.60}"
        return BadInput(f"{self.where}: {column} must be {expected}, but is {found}")

    def integer(self, column: str, least: int, most: int) -> int:
        text = self._without_digit_spaces(column)
        # "1,500" can only be a whole number if its comma groups thousands, but "1,000" may be one.
        grouped = GROUPED_BY_POINTS if self.decimal_comma else GROUPED_BY_COMMAS
        if grouped.fullmatch(text) and not re.fullmatch(r"\d+[.,]000", text):
            text = re.sub("[.,]", "", text)
        digits = re.fullmatch(r"(\d{1,18})([.,]00?)?", text)
        if not (digits and least <= int(digits[1]) <= most):
            raise self.error(column, f"a whole number from {least} to {most}, with no separators")
        return int(digits[1])

    def number(self, column: str) -> float:
        text = self._without_digit_spaces(column)
        ambiguous = r"[1-9]\d{0,2}[.,]\d{3}" if self.decimal_comma else r"[1-9]\d{0,2},\d{3}"
        # "1.70016E+12" does not pass: it is a long number that a spreadsheet has rounded.
        if not re.fullmatch(r"\d{1,18}([.,]\d+)?(e-\d+)?", text, re.I) or re.fullmatch(ambiguous, text):
            raise self.error(column, "a number such as 1500 or 1.5, with no thousands separator")
        return float(text.replace(",", "."))

    def _without_digit_spaces(self, column: str) -> str:
        """Return a cell's text without the spaces or apostrophes that group thousands, as in `1 500`."""
        text = str(self.get(column)).strip()
        return re.sub(r"[\s']", "", text) if GROUPED_BY_SPACES.fullmatch(text) else text


def read_table(path: Path, columns: list[str]) -> Iterator[TableRow]:
    """Yield the rows of a JSON array, a JSON Lines file, or a CSV file whose header has these columns."""
    if first_character(path) in ("[", "{"):
        for where, entry in read_objects(path):
            yield TableRow.from_object(where, entry)
        return
    with open_text(path) as file:
        header, rows = read_csv(path, file, columns)
        for where, cells in rows:
            named_cells = dict(zip(header.keys, cells, strict=True))
            yield TableRow(where, named_cells, decimal_comma=header.delimiter == ";")
