"""Checks a finished JSON value against its schema, which may be stricter than the grammar was."""

from collections.abc import Iterator
from datetime import date
from fractions import Fraction
from functools import lru_cache
from math import isfinite
from typing import Any

import msgspec
from jsonschema import Draft201909Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from paceline.frontend.structured_output.grammars import accepts, quoted
from paceline.frontend.structured_output.json_schema import (
    Schema,
    is_enforced_format,
    string_grammars,
    subschemas,
    use_numeric_exclusive_bounds,
)

Errors = Iterator[ValidationError]

_MAX_MESSAGE_LENGTH = 300


def find_schema_violation(schema_json: str, value: Any) -> str | None:
    """Return how `value` breaks the schema, or None if it is valid."""
    error = best_match(_validator(schema_json).iter_errors(value))
    if error is None:
        return None
    return f"at {error.json_path[:100]}, {error.validator} fails: {error.message[:_MAX_MESSAGE_LENGTH]}"


@lru_cache(maxsize=128)
def _validator(schema_json: str) -> Any:
    schema = msgspec.json.decode(schema_json)
    # Before draft 2020-12, a list under `items` described a tuple.
    has_tuples = any(isinstance(each.get("items"), list) for each in subschemas(schema))
    draft = validators.validator_for(schema, Draft201909Validator if has_tuples else Draft202012Validator)
    for subschema in subschemas(schema):
        use_numeric_exclusive_bounds(subschema)
        subschema.pop("$schema", None)  # jsonschema would switch back to its own keywords there
    # An empty registry has no way to retrieve anything, so a remote $ref is never fetched.
    return validators.extend(draft, _KEYWORDS)(schema, registry=Registry())


def _matches(pattern: str, text: str) -> bool:
    """Patterns are read by llguidance, as in the grammar. Python's dialect differs, and can backtrack."""
    return accepts(string_grammars(pattern=pattern), quoted(text))


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _additional_properties(validator: Any, subschema: Schema | bool, value: Any, schema: Schema) -> Errors:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], subschema, path=key)


def _format(validator: Any, name: str, value: Any, schema: Schema) -> Errors:
    if not (isinstance(value, str) and is_enforced_format(name)):
        return
    is_valid = accepts(string_grammars(format=name), quoted(value))
    if not is_valid or (name in ("date", "date-time") and not _is_calendar_day(value[:10])):
        yield ValidationError(f"{value!r} is not a valid {name}")


def _is_calendar_day(text: str) -> bool:
    """llguidance's format allows the year 0, and 29 February in any year."""
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True


def _multiple_of(validator: Any, factor: float, value: Any, schema: Schema) -> Errors:
    """Divide in decimal: in binary, 0.3 is no multiple of 0.1."""
    if not validator.is_type(value, "number"):
        return
    overflowed = isinstance(value, float) and not isfinite(value)
    if overflowed or Fraction(str(value)) % Fraction(str(factor)):
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "format": _format,
    "multipleOf": _multiple_of,
    # Draft 4 has no such keywords, and llguidance enforces them in every draft.
    **{
        name: Draft202012Validator.VALIDATORS[name]
        for name in ("const", "exclusiveMinimum", "exclusiveMaximum")
    },
}
