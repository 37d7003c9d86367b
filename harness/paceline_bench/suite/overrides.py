"""What the command line and the environment change in a suite, before it is validated."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from paceline_bench.errors import BadInput

Document = dict[str, Any]
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")


def parse_setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise BadInput(f"--set {text}: write KEY=VALUE")
    return key.strip(), as_value(value)


def as_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def same_key(one: str, other: str) -> bool:
    return one.replace("-", "_") == other.replace("-", "_")


def objects_in(node: Any) -> Iterator[Document]:
    if isinstance(node, dict):
        yield node
    for child in list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from objects_in(child)


def set_everywhere(document: Any, key: str, value: Any) -> bool:
    """Replaces the key wherever it appears. In `a.b`, it is `a` that must appear, and `b` may be new."""
    first, *path = key.split(".")
    places = [(node, name) for node in objects_in(document) for name in node if same_key(name, first)]
    for step in path:
        places = [place for node, name in places for place in _step(node, name, step)]
    for node, name in places:
        node[name] = value
    return bool(places)


def _step(node: Any, name: Any, step: str) -> list[tuple[Any, Any]]:
    child = node.setdefault(name, {}) if isinstance(node, dict) else node[name]
    if isinstance(child, list):
        named = [each.get("name") if isinstance(each, dict) else None for each in child]
        return [(child, index) for index, each in enumerate(named) if step in ("*", each, str(index))]
    if not isinstance(child, dict):
        return []
    return [
        (child, key) for key in [key for key in child if step == "*" or same_key(key, step)] or {step} - {"*"}
    ]


def with_environment(node: Any) -> Any:
    """Fills in `${NAME}` and `${NAME:-default}`. An unset name stays, for whoever needs it to report."""
    if isinstance(node, dict):
        return {key: with_environment(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(with_environment, node))
    if isinstance(node, str):
        return VARIABLE.sub(
            lambda match: os.environ.get(match[1]) or (match[0] if match[2] is None else match[2]), node
        )
    return node
