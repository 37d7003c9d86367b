"""Finds the sessions in a file or a folder: one JSON object each, alone, in an array or on its own line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.userfiles import first_character, open_text, parse_json, read_objects, read_text

SUFFIXES = (".json", ".jsonl")


def session_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's JSON files by name. Hidden files and subfolders are left out."""
    if not path.is_dir():
        return [path]
    visible = (file for file in path.iterdir() if not file.name.startswith(".") and file.is_file())
    if not (files := sorted(file for file in visible if file.suffix.lower() in SUFFIXES)):
        raise BadInput(f"{path} holds no {' or '.join(SUFFIXES)} file")
    return files


def read_session_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(location, object)` for each session."""
    for file in session_files(path):
        if _is_one_indented_object(file):
            yield str(file), parse_json(read_text(file), file)
        else:
            yield from read_objects(file)


def _is_one_indented_object(path: Path) -> bool:
    if first_character(path) != "{" or path.suffix.lower() == ".jsonl":
        return False
    with open_text(path) as file:
        first_line = next(line for line in file if line.strip())
    return not first_line.rstrip().endswith("}")
