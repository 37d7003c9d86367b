"""Resolves the relative paths in a suite or a gate against the folder of its file."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline_bench.suite.fields import as_list
from paceline_bench.suite.overrides import VARIABLE


def resolve_paths(node: Any, folder: Path) -> Any:
    """Return `node` with every path in it resolved. Pydantic models are changed in place."""
    if isinstance(node, Path):
        return folder / os.path.expanduser(node)  # noqa: PTH111  # Path's raises for an unknown user.
    if isinstance(node, list):
        return [resolve_paths(each, folder) for each in node]
    if isinstance(node, dict):
        return {key: resolve_paths(each, folder) for key, each in node.items()}
    if isinstance(node, BaseModel):
        for key, value in vars(node).items():
            if value and key == "command":  # A bare word such as `serve` is never a path.
                node.__dict__[key] = [
                    as_local(word, folder) if re.search("[./]", word) else word for word in value
                ]
            elif value and key in ("model", "model_name", "tokenizer", "python", "program"):
                resolved = [as_local(word, folder) for word in as_list(value)]
                node.__dict__[key] = resolved if isinstance(value, list) else resolved[0]
            else:
                node.__dict__[key] = resolve_paths(value, folder)
    return node


def as_local(word: str, folder: Path) -> str:
    """Resolve a word that may be a name or a path. It is a path if it begins like one, or if it exists."""
    if word.startswith("random:") and re.search("[./]", word):  # a config's path, and not a built-in shape
        return "random:" + as_local(word.removeprefix("random:"), folder)
    path = folder / os.path.expanduser(word)  # noqa: PTH111
    is_path = word.startswith(("./", "../", "~/")) or (word and os.path.exists(path))  # noqa: PTH110
    return os.path.normpath(path) if is_path and not VARIABLE.search(word) else word
