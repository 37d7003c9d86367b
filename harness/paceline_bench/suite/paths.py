"""Makes the paths in a suite or a gate start at its folder."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline_bench.suite.fields import as_list
from paceline_bench.suite.overrides import VARIABLE


def resolve_paths(node: Any, folder: Path) -> Any:
    if isinstance(node, Path):
        return folder / os.path.expanduser(node)  # noqa: PTH111  # Path's raises for an unknown user.
    if isinstance(node, list):
        return [resolve_paths(each, folder) for each in node]
    if isinstance(node, dict):
        return {key: resolve_paths(each, folder) for key, each in node.items()}
    if isinstance(node, BaseModel):
        for key, value in vars(node).items():
            if value and key == "command":  # A bare word such as `serve` is no path, whatever lies there.
                node.__dict__[key] = [
                    as_local(word, folder) if re.search("[./]", word) else word for word in value
                ]
            elif value and key in ("model", "model_name", "tokenizer", "python", "program"):
                found = [as_local(word, folder) for word in as_list(value)]
                node.__dict__[key] = found if isinstance(value, list) else found[0]
            else:
                node.__dict__[key] = resolve_paths(value, folder)
    return node


def as_local(word: str, folder: Path) -> str:
    """A name such as a model's is a path only if it looks like one, or if that file exists."""
    path = folder / os.path.expanduser(word)  # noqa: PTH111
    is_path = word.startswith(("./", "../", "~/")) or (word and os.path.exists(path))  # noqa: PTH110
    return os.path.normpath(path) if is_path and not VARIABLE.search(word) else word
