"""Read a model's JSON files, and explain why a file cannot be read. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from paceline.config import ConfigError


def read_json(path: Path, kind: type = dict) -> Any:
    """Parse a file that must hold a `kind`, dict or list. A file that is absent gives an empty one."""
    if not path.exists():
        return kind()
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, f"it is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise unreadable(path, f"it must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def unreadable(path: Path, cause: object) -> ConfigError:
    """Return the error to raise. It gives `cause`, unless the file is missing, empty or a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        return ConfigError(f"cannot read {path}: {error.strerror}")
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer; `git lfs pull` fetches the real file"
    return ConfigError(f"cannot read {path}: {cause if start else 'it is empty'}")


def _decode_special_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN as `{"__float__": "Infinity"}`, since JSON has neither."""
    return float(str(fields["__float__"])) if len(fields) == 1 and "__float__" in fields else fields
