"""Applies `--set` and `${NAME}` to a suite's JSON, before it is validated."""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import T, as_list

Document = dict[str, Any]
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")
JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,2})?")
FLAGS = re.compile(r"args|\w*parameters")
"""The keys that hold a program's flags, in our suites and in vLLM's."""
UNTYPED = re.compile(rf"sampling|gen_kwargs|json_schema|sweep|{FLAGS.pattern}")
"""The keys whose objects are passed on as they are."""
NAMED_BY_THE_USER = ("engines", "parts", "limits")


def parse_setting(text: str) -> tuple[str, Any]:
    """Split the `KEY=VALUE` of a `--set`."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise BadInput(f"--set {text}: write KEY=VALUE")
    return key.strip(), as_value(value)


def as_value(text: str) -> Any:
    """Return the text as JSON if it is valid JSON, and otherwise as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def same_key(one: str, other: str) -> bool:
    return one.replace("-", "_") == other.replace("-", "_")


def objects_in(node: Any) -> Iterator[Document]:
    """Yield every JSON object in a document, parents first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from objects_in(child)


def map_values(node: Any, of_type: type[T], change: Callable[[T], Any]) -> Any:
    """Return a document with each value of this type changed, at any depth. Keys stay as they are."""
    if isinstance(node, dict):
        return {key: map_values(value, of_type, change) for key, value in node.items()}
    if isinstance(node, list):
        return [map_values(value, of_type, change) for value in node]
    return change(node) if isinstance(node, of_type) else node


def set_everywhere(document: Any, key: str, value: Any) -> bool:
    """Set a key wherever it appears, and return whether it did. In `a.b`, only `a` must appear already."""
    first, *path = key.split(".")
    places = [(node, name) for node in objects_in(document) for name in node if same_key(name, first)]
    for step in path:
        places = [place for node, name in places for place in _places_under(node, name, step)]
    for node, name in places:
        node[name] = value
    return bool(places)


def _places_under(node: Any, name: Any, step: str) -> list[tuple[Any, Any]]:
    """Return the (container, key) pairs under `node[name]` that `step` picks by key, name, index or `*`."""
    child = node.setdefault(name, {}) if isinstance(node, dict) else node[name]
    if isinstance(child, list):
        named = [each.get("name") if isinstance(each, dict) else None for each in child]
        return [(child, index) for index, each in enumerate(named) if step in ("*", each, str(index))]
    if not isinstance(child, dict):
        return []
    if step == "*":
        return [(child, key) for key in child]
    return [(child, key) for key in child if same_key(key, step)] or [(child, step)]


def with_environment(node: Any, parent: str = "") -> Any:
    """Expand `${NAME}` and `${NAME:-default}`. An unset name stays, and is reported where it is needed."""
    if isinstance(node, list):
        return [with_environment(each) for each in node]
    if not isinstance(node, dict):
        return VARIABLE.sub(_expand, node) if isinstance(node, str) else node
    expanded = {}
    for key, value in node.items():
        if parent in NAMED_BY_THE_USER:
            expanded[key] = with_environment(value)
        elif isinstance(value, dict) and UNTYPED.fullmatch(key):
            expanded[key] = _with_json_values(value, are_flags=bool(FLAGS.fullmatch(key)))
        else:
            expanded[key] = with_environment(value, key)
    return expanded


def _with_json_values(settings: Document, are_flags: bool = False) -> Document:
    """Expand an object that has no schema to convert its text. A key whose value is empty is left out."""

    def convert(node: Any) -> Any:
        if isinstance(node, dict):
            return _with_json_values(node)
        if isinstance(node, list):
            return list(map(convert, node))
        if not (isinstance(node, str) and VARIABLE.search(node)):
            return node
        text = with_environment(node)
        # A flag's number stays as it was written: it may be a revision or a key.
        is_json = text in ("true", "false", "null") or (JSON_NUMBER.fullmatch(text) and not are_flags)
        return as_value(text) if is_json else text or None

    return {key: convert(value) for key, value in settings.items() if not _expands_to_nothing(value)}


def _expands_to_nothing(value: Any) -> bool:
    return bool(value) and all(each and with_environment(each) == "" for each in as_list(value))


def _expand(variable: re.Match[str]) -> str:
    name, default = variable.groups()
    return os.environ.get(name) or (variable[0] if default is None else default)
