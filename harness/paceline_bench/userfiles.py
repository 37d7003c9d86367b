"""Reads the files that users write: text, JSON, and tables with named columns."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, starmap, zip_longest
from pathlib import Path
from typing import Any, TextIO

from paceline_bench.errors import BadInput, repeated

MAX_FILE_BYTES = 2 << 30
HEADER_WITHIN_LINES = 20
SURROGATE = re.compile("[\ud800-\udfff]")
"""JSON can spell half of a character, which no tokenizer or encoder takes."""


def checked_size(path: Path, max_bytes: int = MAX_FILE_BYTES) -> int:
    try:
        size = path.stat().st_size
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', error)}") from None
    if not path.is_file():
        raise BadInput(f"{path} is not a regular file")
    if size > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes >> 20:,} MiB")
    return size


@contextmanager
def _opened(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Iterator[TextIO]:
    checked_size(path, max_bytes)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        # The error counts from the start of a buffer, so the place is found by reading again.
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            line = next((number for number, text in enumerate(file, 1) if SURROGATE.search(text)), 1)
        raise BadInput(f"{path}, line {line} is not UTF-8: save the file as UTF-8") from None


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    with _opened(path, max_bytes) as file:
        return file.read()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)[0]!r} appears twice in one object")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str, where: object) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON: {error}") from None


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` name one column."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class TableRow:
    where: str
    cells: dict[str, Any]
    decimal_comma: bool = False
    """Spreadsheets part cells by semicolons where the comma is the decimal mark."""

    @classmethod
    def of(cls, where: str, entry: dict[str, Any]) -> "TableRow":
        if len(cells := {column_key(key): value for key, value in entry.items()}) < len(entry):
            raise BadInput(f"{where}: two columns are named {repeated(map(column_key, entry))[0]}")
        return cls(where, cells)

    def get(self, column: str) -> Any:
        value = self.cells.get(column_key(column))
        return None if isinstance(value, str) and not value.strip() else value

    def refuse(self, column: str, wanted: str) -> BadInput:
        found = "nothing" if self.get(column) is None else f"{self.get(column)!r:.60}"
        return BadInput(f"{self.where}: {column} must be {wanted}, but is {found}")

    def count(self, column: str, least: int, most: int) -> int:
        # Not "1.000" or "1,000": a spreadsheet may mean one or a thousand.
        digits = re.fullmatch(r"(\d{1,18})([.,]00?)?", str(self.get(column)).strip())
        if not (digits and least <= int(digits[1]) <= most):
            raise self.refuse(column, f"a whole number from {least} to {most}, with no separators")
        return int(digits[1])

    def number(self, column: str) -> float:
        text = str(self.get(column)).strip()
        grouped = r"[1-9]\d{0,2}[.,]\d{3}" if self.decimal_comma else r"[1-9]\d{0,2},\d{3}"
        # Not "1.70016E+12", which is a spreadsheet's rounding of a long number.
        if not re.fullmatch(r"\d{1,18}([.,]\d+)?(e-\d+)?", text, re.I) or re.fullmatch(grouped, text):
            raise self.refuse(column, "a number such as 1500 or 1.5, with no thousands separator")
        return float(text.replace(",", "."))


def _opening(path: Path) -> str:
    with _opened(path) as file:
        return file.read(4096).lstrip()[:1]


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON array or a JSON Lines file, after its place."""
    with _opened(path) as file:
        if _opening(path) == "[":
            found = ((f"{path}, entry {n}", each) for n, each in enumerate(parse_json(file.read(), path), 1))
        else:
            lines = ((f"{path}, line {n}", line.rstrip()) for n, line in enumerate(file, 1))
            found = ((where, parse_json(line, where)) for where, line in lines if line)
        for where, entry in found:
            if not isinstance(entry, dict):
                raise BadInput(f"{where}: expected an object, but found {entry!r:.60}")
            yield where, entry


def read_table(path: Path, columns: list[str]) -> Iterator[TableRow]:
    """The rows of a JSON array, a JSON Lines file, or a CSV file whose header has these columns."""
    if _opening(path) in ("[", "{"):
        yield from starmap(TableRow.of, read_objects(path))
    else:
        with _opened(path) as file:
            yield from _csv_rows(path, file, columns)


def _csv_rows(path: Path, lines: Iterable[str], columns: list[str]) -> Iterator[TableRow]:
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    above, delimiter, header = _find_header(path, lines, columns)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    # A spreadsheet pads every row to its widest, so the header's last names may be empty.
    named = max((place for place, name in enumerate(header, 1) if name), default=0)
    start = above + 1
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", above + reader.line_num + 1
            if not any(map(str.strip, cells)) or list(map(column_key, cells)) == header:
                continue
            if any(map(str.strip, cells[named:])) or len(cells) > len(header) == 1:
                raise BadInput(
                    f"{where} has more cells than the header on line {above}: "
                    f"quote a cell that holds {delimiter!r}"
                )
            yield TableRow(where, dict(zip_longest(header[:named], cells[:named])), delimiter == ";")
    except csv.Error as error:
        raise BadInput(f"{path}, line {start}: {error}; check its quotes") from None


def _find_header(path: Path, lines: Iterable[str], columns: list[str]) -> tuple[int, str, list[str]]:
    wanted = set(map(column_key, columns))
    for number, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            header = list(map(column_key, next(csv.reader([line], delimiter=delimiter), [])))
            if wanted <= set(header):
                if twice := repeated(filter(None, header)):
                    raise BadInput(f"{path}, line {number}: two columns are named {twice[0]}")
                return number, delimiter, header
    raise BadInput(
        f"{path} does not begin as JSON does, and has no header with the columns {', '.join(columns)} "
        f"in its first {HEADER_WITHIN_LINES} lines"
    )
