"""Turns a JSON schema into Lark rules, for values that are written in something other than JSON.

Like llguidance's own grammar for JSON, the rules keep an object's properties in one order. They may allow
more than the schema, against which the finished value is checked.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from paceline.frontend.params import RequestError
from paceline.frontend.structured_output.branches import branches, properties, required
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.grammars import regex_terminal
from paceline.frontend.structured_output.json_schema import CALENDAR_DAY, Schema, schema_grammars, subschemas

_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_TEXT = r"([\w.~!$&'()*+,;=:@/-]|%[0-9a-fA-F]{2})*"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# The usual spellings of each format that llguidance enforces in JSON.
_FORMATS = {
    "date": CALENDAR_DAY,
    "time": _TIME,
    "date-time": f"({CALENDAR_DAY})T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"(H:){7}H|(H(:H){0,2})?::(H(:H){0,3})?".replace("H", "[0-9a-fA-F]{1,4}"),
    "uuid": r"H{8}-H{4}-H{4}-H{4}-H{12}".replace("H", "[0-9a-fA-F]"),
    "uri": rf"[a-z][a-z0-9+.-]*://({_LABEL}(\.{_LABEL})*(:\d+)?)?(/{_URI_TEXT})?(\?{_URI_TEXT})?(#{_URI_TEXT})?",
}
_ENDS_ANCHORED = re.compile(r"(?<!\\)(\\\\)*\$$")


class ValueGrammar(ABC):
    """The rules for the values of one schema document, `root`. A subclass says how each type is written."""

    def __init__(self, builder: GrammarBuilder, root: Schema) -> None:
        self.builder = builder
        self.root = root
        self._rules: dict[str, str] = {}

    @abstractmethod
    def alternatives(self, schema: Any) -> list[str]:
        """Return the ways to write a value of `schema`."""

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self.builder.reserve()  # first, since a schema may refer to itself
            self.builder.define(self._rules[key], self.builder.one_of(self.alternatives(schema)))
        return self._rules[key]

    def branches(self, schema: Any) -> list[Schema]:
        if not (found := branches(schema, self.root)):
            raise RequestError(f"No value fits the schema {json.dumps(schema):.200}.", "tools")
        return found

    def json(self, schema: Any) -> str:
        """Match a value of a part of `root`, written as JSON."""
        document = {"allOf": [json.loads(json.dumps(schema))], "$defs": {"root": deepcopy(self.root)}}
        references = [each for each in subschemas(document["allOf"]) if "$ref" in each]
        if not references:
            return self.builder.embed(
                schema_grammars(schema if isinstance(schema, dict) else {}, compact=False)
            )
        for each in subschemas(document):
            if isinstance(each.get("$ref"), str) and each["$ref"].partition("/")[0] == "#":
                each["$ref"] = "#/$defs/root" + each["$ref"][1:]
        return self.builder.embed(schema_grammars(document, compact=False))

    def members(
        self,
        member: Callable[[str | None, Any], str],
        schema: Any,
        separator: str,
        sort: bool = False,
    ) -> str:
        """Match the members of an object. `member` takes a key, or None for any key, and a schema."""
        objects = [branch for branch in self.branches(schema) if branch["type"] == "object"]
        if not objects:
            raise RequestError("The schema of a tool's arguments must allow an object.", "tools")
        return self.builder.one_of(self._members(member, branch, separator, sort) for branch in objects)

    def _members(
        self, member: Callable[[str | None, Any], str], schema: Schema, separator: str, sort: bool
    ) -> str:
        others = schema.get("additionalProperties", True)
        listed = {key: each for key, each in properties(schema).items() if each is not False}
        listed |= {key: others for key in required(schema) if key not in listed}
        needed = set(required(schema))
        if "const" in schema:
            listed = {key: {"const": value} for key, value in schema["const"].items()}
            needed, others = set(listed), False
        # Built from the last member back. `first` is the rest if none has come yet, and `later` if one has.
        first = later = ""
        if others is not False and not listed:
            other = self.builder.rule(member(None, others))
            first = f"({other} ({separator} {other})*)?"
        for key in reversed(sorted(listed, key=str.lower) if sort else list(listed)):
            one = self.builder.rule(member(key, listed[key]))
            first = self.builder.one_of([f"{one} {later}"] + ([] if key in needed else [first]))
            later = self.builder.rule(f"({separator} {one}){'' if key in needed else '?'} {later}")
        return first

    def items(self, item: Callable[[Any], str], schema: Schema, separator: str) -> str:
        """Match the items of an array."""
        leading, others = schema.get("prefixItems", []), schema.get("items", True)
        if "const" in schema:
            leading, others = [{"const": value} for value in schema["const"]], False
        elif isinstance(others, list):
            leading, others = others, schema.get("additionalItems", True)
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        if most == 0 or (others is False and not leading):
            return ""
        head = leading[:most] or [others]
        text = f" {separator} ".join(map(item, head))
        if others is not False and most != len(head):
            bounds = f"{max(least - len(head), 0)},{'' if most is None else most - len(head)}"
            text += f" ({separator} {item(others)}){{{bounds}}}"
        return self.builder.rule(text) + ("" if least or leading else "?")


def string_pattern(schema: Schema) -> str | None:
    """Return a terminal for the characters of the strings that `schema` allows, or None if it allows all."""
    if "const" in schema:
        return regex_terminal(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", schema["const"]))
    conditions = []
    if isinstance(pattern := schema.get("pattern"), str):
        head = "" if pattern.startswith("^") else "(?s:.*)"
        tail = "" if _ENDS_ANCHORED.search(pattern) else "(?s:.*)"
        conditions.append(regex_terminal(f"{head}(?:{_without_anchors(pattern)}){tail}"))
    if str(schema.get("format")) in _FORMATS:
        conditions.append(regex_terminal(_FORMATS[schema["format"]]))
    least, most = _count(schema, "minLength") or 0, _count(schema, "maxLength")
    if least or most is not None:
        conditions.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return " & ".join(conditions) or None


def _without_anchors(pattern: str) -> str:
    """Drop each `^` and `$` that is neither escaped nor in a class of characters."""
    return re.sub(r"(\\.|\[(?:\\.|[^\]\\])*\])|[$^]", lambda match: match[1] or "", pattern)


def _count(schema: Schema, keyword: str) -> int | None:
    count = schema.get(keyword)
    return int(count) if isinstance(count, int | float) and 0 <= count < 2**31 - 1 else None
