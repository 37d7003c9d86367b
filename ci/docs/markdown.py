"""Writes tables whose cells are already Markdown."""

import re
from collections.abc import Iterable

NUMERIC = re.compile(r"(\*\*)?≤? ?\d[\d,.]*[%×]?(\*\*)?( \(.*\))?|–|invalid|skipped|")


def markdown_table(lines: Iterable[dict[str, str]]) -> str:
    """Make a column for each key that has text in any line. Columns of numbers are aligned right."""
    found = list(lines)
    headers = [key for key in _merged_keys(found) if any(line.get(key) for line in found)]
    body = [[line.get(key, "").replace("|", r"\|") for key in headers] for line in found]
    rule = ["--:" if all(map(NUMERIC.fullmatch, column)) else "---" for column in zip(*body, strict=True)]
    written = [re.sub(" +", " ", f"| {' | '.join(cells)} |") for cells in (headers, *body)]
    return "\n".join([written[0], f"|{'|'.join(rule)}|", *written[1:]])


def _merged_keys(lines: list[dict[str, str]]) -> list[str]:
    """Return all the keys. One that earlier lines lack goes after its neighbour in its own line."""
    keys: list[str] = []
    for line in lines:
        place = 0
        for key in line:
            if key not in keys:
                keys.insert(place, key)
            place = keys.index(key) + 1
    return keys


def code(text: object) -> str:
    return f"`{text}`"


def one_line(docstring: str) -> str:
    return " ".join(docstring.split())
