"""Reads the text and JSON files that users write, and names the file and line of any fault."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from paceline_bench.errors import BadInput, repeated

MAX_FILE_BYTES = 2 << 30
SURROGATE = re.compile("[\ud800-\udfff]")
"""Half of a UTF-16 pair. JSON can spell one, but no tokenizer or encoder accepts it."""


def checked_size(path: Path, max_bytes: int = MAX_FILE_BYTES) -> int:
    """Return the size of a regular file, or raise `BadInput` if it is missing or too large."""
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
def open_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Iterator[TextIO]:
    """Open a UTF-8 file. An error while it is being read becomes `BadInput`."""
    checked_size(path, max_bytes)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        # The error's offset counts from the start of a buffer, so the line is found by reading again.
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            line = next((number for number, text in enumerate(file, 1) if SURROGATE.search(text)), 1)
        raise BadInput(f"{path}, line {line} is not UTF-8: save the file as UTF-8") from None


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    with open_text(path, max_bytes) as file:
        return file.read()


def first_character(path: Path) -> str:
    """Return the first character that is not white space, which tells JSON from other text."""
    with open_text(path) as file:
        return file.read(4096).lstrip()[:1]


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)[0]!r} appears twice in one object")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_duplicate_keys)


def parse_json(text: str, where: object) -> Any:
    """Parse JSON, and refuse a key that appears twice. `where` names the text in an error."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON: {error}") from None


def _json_lines(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        where = f"{path}, line {number}"
        text = line.removeprefix("\ufeff").rstrip()  # Files that were joined each bring a byte-order mark.
        if text.lstrip() == "{":
            raise BadInput(f"{where}: write each object on one line, or put them all in one JSON array")
        if text:
            yield where, parse_json(text, where)


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(location, object)` for each object of a JSON array or a JSON Lines file."""
    with open_text(path) as file:
        if first_character(path) == "[":
            array = parse_json(file.read(), path)
            entries: Iterator[tuple[str, Any]] = (
                (f"{path}, entry {number}", entry) for number, entry in enumerate(array, 1)
            )
        else:
            entries = _json_lines(path, file)
        for where, entry in entries:
            if not isinstance(entry, dict):
                raise BadInput(f"{where}: expected an object, but found {entry!r:.60}")
            yield where, entry
