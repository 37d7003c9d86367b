"""Finds the data in a CSV file as spreadsheets save it: below any title, and without its rows of totals."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from paceline_bench.errors import BadInput, repeated
from paceline_bench.userfiles import MAX_FILE_BYTES

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20
TOTAL_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean|count):?", re.IGNORECASE)
FIGURE = re.compile(r"[\d.,' \xa0]+|=[A-Z]+\(.*\)")
"""A number with any separators, or a spreadsheet's formula."""


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalise a column's name: `Request tokens`, `request_tokens` and `RequestTokens` are one column."""
    return re.sub(r"[\W_]", "", name).casefold()


class CsvRow(NamedTuple):
    where: str
    cells: list[str]


@dataclass
class Header:
    line: int
    delimiter: str
    names: list[str]
    """As written. A spreadsheet pads every row to its widest, so the last names may be empty."""

    @cached_property
    def keys(self) -> list[str]:
        """The `column_key` of each column, up to the last that has a name."""
        keys = list(map(column_key, self.names))
        while keys and not keys[-1]:
            keys.pop()
        return keys

    @property
    def is_padded(self) -> bool:
        """Whether a space follows the delimiter, as in `id, prompt`. It is then no part of a cell."""
        return any(name.startswith(" ") for name in self.names[1:])

    def is_repeated_in(self, cells: list[str], is_first_row: bool) -> bool:
        """Return whether a row is the header again, as in files that were joined."""
        if len(self.keys) > 1:
            return all(column_key(cell) == key for cell, key in zip(cells, self.keys, strict=True))
        # With one column, a prompt can look like the header, so the match must be exact. The exception
        # is a title that differs from the header below it only in case.
        cell, name = cells[0].removeprefix("\ufeff"), self.names[0]
        return cell.casefold() == name.casefold() if is_first_row else cell == name


def read_csv(path: Path, lines: Iterator[str], columns: list[str]) -> tuple[Header, Iterator[CsvRow]]:
    """Return the header that has these columns, and the rows of data, each with a cell for every key."""
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    top, header = _find_header(path, lines, columns)
    rows = _rows_below(header, path, chain(top[header.line :], lines))
    return header, _without_totals(rows, len(header.keys))


def _find_header(path: Path, lines: Iterator[str], columns: list[str]) -> tuple[list[str], Header]:
    """Return the lines that were read in the search, and the header among them."""
    wanted = set(map(column_key, columns))
    top = list(islice(lines, HEADER_WITHIN_LINES))
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            header = Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
            if wanted <= set(header.keys):
                candidates.append(header)
                break
    if not candidates:
        raise BadInput(
            f"{path} is not JSON, and has no header with the columns {', '.join(columns)} "
            f"in its first {HEADER_WITHIN_LINES} lines"
        )
    header = candidates[0]
    if len(header.keys) == 1:  # This may be a title, such as "Prompt" above `id;prompt`.
        header = next((later for later in candidates if _heads_a_wider_table(later, top)), header)
    if twice := repeated(filter(None, header.keys)):
        raise BadInput(f"{path}, line {header.line}: two columns are named {twice[0]}")
    return top, header


def _heads_a_wider_table(header: Header, lines: list[str]) -> bool:
    next_line = next(filter(str.strip, lines[header.line :]), "")
    # An odd number of quotes above means that the line lies inside a quoted prompt.
    is_quoted = sum(line.count('"') for line in lines[: header.line - 1]) % 2
    return len(header.keys) > 1 and not is_quoted and (header.delimiter in next_line or '"' in next_line)


def _rows_below(header: Header, path: Path, lines: Iterable[str]) -> Iterator[CsvRow]:
    """Yield each row that is neither blank nor the header again."""
    row_lines: list[str] = []

    def remember(line: str) -> str:
        row_lines.append(line)
        return line

    reader = csv.reader(
        map(remember, lines), delimiter=header.delimiter, strict=True, skipinitialspace=header.is_padded
    )
    width, next_line, is_first_row = len(header.keys), header.line + 1, True
    try:
        for cells in reader:
            where, first_line = f"{path}, line {next_line}", row_lines[0]
            next_line += len(row_lines)
            row_lines.clear()
            if not any(map(str.strip, cells)):
                continue
            if any(map(str.strip, cells[width:])) or len(cells) > len(header.names) == 1:
                raise BadInput(
                    f"{where} has more cells than the header on line {header.line}: "
                    f"quote a cell that holds {header.delimiter!r}"
                )
            indent = len(first_line) - len(first_line.lstrip(" "))
            if header.is_padded and first_line[indent] != '"':
                cells[0] = " " * indent + cells[0]  # No delimiter precedes it, so these are no padding.
            cells = cells[:width] + [""] * (width - len(cells))
            if not header.is_repeated_in(cells, is_first_row):
                yield CsvRow(where, cells)
            is_first_row = False
    except csv.Error as error:
        raise BadInput(f"{path}, line {next_line}: {error}; check its quotes") from None


def _without_totals(rows: Iterable[CsvRow], width: int) -> Iterator[CsvRow]:
    """Leave out rows such as `Total,12` that sum or count the rows above them.

    "Total" can also be a prompt, so the figures decide. A row whose figures do not add up is data,
    unless it ends the file: then it could be either, and is refused.
    """
    sums = [0] * (width + 1)  # The last one counts the rows.
    sums_at_last_total = sums.copy()
    suspects: list[CsvRow] = []

    def suspects_add_up() -> bool:
        for row in suspects:
            for column, cell in enumerate(row.cells):
                expected = {
                    str(sums[n] - start) for n in (column, -1) for start in (0, sums_at_last_total[n])
                }
                digits = re.sub(r"[.,]00?$|\D", "", cell.strip())
                if cell.startswith("=") or digits in expected - {"0"}:
                    return True
        return False

    last_id = ""
    for row in rows:
        if _looks_like_total(row.cells) and not _is_next_id(row.cells[0], last_id):
            suspects.append(row)
            continue
        if suspects and suspects_add_up():
            sums_at_last_total, suspects = sums.copy(), []
        for data_row in (*suspects, row):
            sums[-1] += 1
            for column, cell in enumerate(data_row.cells):
                if len(cell) < 20 and cell.strip().isdecimal():
                    sums[column] += int(cell)
            yield data_row
        suspects, last_id = [], row.cells[0]
    if suspects and not suspects_add_up():
        raise BadInput(
            f"{suspects[0].where} looks like a row of totals, but its figures are not the sums of the "
            "rows above: delete it, or move it up if it is data"
        )


def _is_next_id(cell: str, previous: str) -> bool:
    """Return whether a row continues a numbering, as `3,Total` does below `2,Hello`. It is then data."""
    are_numbers = all(len(text) < 20 and text.strip().isdecimal() for text in (cell, previous))
    return are_numbers and int(cell) == int(previous) + 1


def _looks_like_total(cells: list[str]) -> bool:
    """Return whether a row holds a label such as "Total", a figure or more, and nothing else."""
    filled = [cell for cell in map(str.strip, cells) if cell]
    if not any(map(TOTAL_LABEL.fullmatch, filled)):
        return False
    return 0 < sum(bool(FIGURE.fullmatch(cell)) for cell in filled) == len(filled) - 1
