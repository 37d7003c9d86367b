"""Rewrites a JSON schema into one that llguidance compiles, and whose grammar fits it closely.

The result may allow more than the user's schema, against which the finished output is checked.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from paceline.frontend.params import RequestError
from paceline.frontend.structured_output.grammars import Grammars, compiles

Schema = dict[str, Any]

_DATA_KEYWORDS = ("const", "enum", "default", "example", "examples")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ENDLESS_COUNT = 2**31 - 1
_LARGEST_BOUND = 2**63 - 1024  # llguidance holds a bound as a double, and then as an int64
# Keywords that llguidance refuses, with the values at which they forbid nothing.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}
_KEYWORDS_THAT_ADD_PROPERTIES = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")
_DRAFTS = ("http://json-schema.org/draft", "https://json-schema.org/draft")

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = _YEAR + r"-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
CALENDAR_DAY = f"{_DATE}|{_LEAP_DAY}"

# Space only after a separator, and little of it, so that a model cannot pad its way to the token limit.
_SPACED = {"item_separator": r",( |\n[ \t]{0,20})?", "key_separator": ": ?"}
_COMPACT = {"item_separator": ",", "key_separator": ":"}


def schema_grammars(schema: Schema, *, compact: bool) -> Grammars:
    schema = deepcopy(schema)
    for subschema in subschemas(schema):
        _refuse_inexact_constants(subschema)
        _drop_annotations(subschema)
        use_numeric_exclusive_bounds(subschema)
        _keep_dates_in_calendar(subschema)
        _fit_counts(subschema)
        _fit_huge_bounds(subschema)
        _exclude_whole_bounds(subschema)
    # With coerce_one_of, the grammar reads oneOf as anyOf.
    options = {"whitespace_flexible": False, "coerce_one_of": True} | (_COMPACT if compact else _SPACED)
    return [{"json_schema": schema | {"x-guidance": options}}]


def close_arguments(schema: Schema) -> Schema:
    """A tool that lists its arguments takes no others, unless its schema may name more elsewhere."""
    closed = {"type": "object"} | schema
    try:
        lists_every_argument = set(schema.get("required", ())) <= set(schema["properties"])
    except (KeyError, TypeError):  # llguidance says what is wrong, if anything is
        return closed
    if lists_every_argument and schema.keys().isdisjoint(_KEYWORDS_THAT_ADD_PROPERTIES):
        closed.setdefault("additionalProperties", False)
    return closed


def string_grammars(**keywords: str) -> Grammars:
    """Return the grammar of a JSON string with this `format` or `pattern`."""
    return [{"json_schema": {"type": "string", **keywords}}]


def is_enforced_format(name: str) -> bool:
    """Return whether llguidance knows a format. By JSON Schema's default, any other only annotates."""
    return compiles(string_grammars(format=name))


def subschemas(node: Any) -> Iterator[Schema]:
    """Yield every object that may be a schema, parents first. The caller may edit each in place.

    A $ref can point under any key, such as OpenAPI's `components`, so unknown keys are entered too.
    """
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                    pending += value.values()
                elif keyword not in _DATA_KEYWORDS:
                    pending.append(value)


def use_numeric_exclusive_bounds(schema: Schema) -> None:
    """In draft 4 and OpenAPI 3.0, `exclusiveMinimum` is a flag on `minimum`. Make it a bound of its own."""
    for inclusive, exclusive in (_LOWER_BOUNDS, _UPPER_BOUNDS):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _refuse_inexact_constants(schema: Schema) -> None:
    pending = [schema.get("const"), schema.get("enum")]
    while pending:
        value = pending.pop()
        if isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            raise RequestError(
                f"A const or enum holds {value!s:.50}, but integers beyond 2^53 cannot be enforced exactly. "
                "Give it as a string."
            )


def _drop_annotations(schema: Schema) -> None:
    for keyword, values in _NO_OP_VALUES.items():
        if keyword in schema and schema[keyword] in values:
            del schema[keyword]
    if isinstance(schema.get("format"), str) and not is_enforced_format(schema["format"]):
        del schema["format"]
    if isinstance(schema.get("$schema"), str) and not schema["$schema"].startswith(_DRAFTS):
        del schema["$schema"]
    if isinstance(schema.get("$dynamicAnchor"), str):
        schema.setdefault("$anchor", schema.pop("$dynamicAnchor"))


def _keep_dates_in_calendar(schema: Schema) -> None:
    """By itself, llguidance allows the year 0, and 29 February in any year."""
    if schema.get("format") in ("date", "date-time"):
        schema.setdefault("pattern", f"^({CALENDAR_DAY})")


def _fit_counts(schema: Schema) -> None:
    for keyword, count in _numbers(schema, _COUNTS).items():
        if keyword.startswith("max") and count >= _ENDLESS_COUNT:
            del schema[keyword]
        elif count == int(count):
            schema[keyword] = int(count)  # some generators write 3.0


def _fit_huge_bounds(schema: Schema) -> None:
    """Move an int64's bounds just inside llguidance's range, and drop those of wider types."""
    for keyword, bound in _numbers(schema, _LOWER_BOUNDS + _UPPER_BOUNDS).items():
        sign = 1 if keyword in _UPPER_BOUNDS else -1
        if sign * bound > 2**63:
            del schema[keyword]
        elif sign * bound > _LARGEST_BOUND:
            schema[keyword] = sign * _LARGEST_BOUND


def _exclude_whole_bounds(schema: Schema) -> None:
    """llguidance allows a whole exclusive bound if the other bound is within 1 of it, as in (0, 0.5]."""
    lower, upper = _numbers(schema, _LOWER_BOUNDS), _numbers(schema, _UPPER_BOUNDS)
    low, high = max(lower.values(), default=-math.inf), min(upper.values(), default=math.inf)
    if not 0 < high - low < 1:
        return
    margin = (high - low) * 1e-12
    if low == lower.get("exclusiveMinimum") == int(low):
        schema["minimum"] = max(low + margin, math.nextafter(low, high))
    if high == upper.get("exclusiveMaximum") == int(high):
        schema["maximum"] = min(high - margin, math.nextafter(high, low))


def _numbers(schema: Schema, keywords: tuple[str, ...]) -> dict[str, float]:
    """Return those of `keywords` whose values are numbers. llguidance says what is wrong with the others."""
    return {keyword: schema[keyword] for keyword in keywords if type(schema.get(keyword)) in (int, float)}
