"""Flattens a JSON schema into its alternatives, for values that are written in something other than JSON."""

from functools import reduce
from operator import ge, gt, le, lt
from typing import Any
from urllib.parse import unquote

from paceline.frontend.structured_output.json_schema import Schema

TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_STEPS = 1024  # references may form a cycle
_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Return schemas that each have one `type`, and no reference, union or `enum` at their top.

    Together they allow at least what `schema` does. A keyword of the wrong shape is ignored.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        if (node := pending.pop(0)) is False:
            continue
        node = dict(node) if isinstance(node, dict) else {}
        if "$ref" in node:
            pending.append(_follow(node, root))
        elif parts := _pop_list(node, "allOf"):
            pending.append(reduce(_merge, (_follow(part, root) for part in parts), node))
        elif options := _pop_list(node, "anyOf") or _pop_list(node, "oneOf"):
            pending += [_merge(node, option) for option in options if option is not False]
        elif values := [node["const"]] if "const" in node else _pop_list(node, "enum"):
            found += [{"type": type_of(value), "const": value} for value in values if _fits(value, node)]
        else:
            found += [node | {"type": name} for name in _types(node)]
    return found


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def may_allow(branch: Schema, value: Any) -> bool:
    """Return whether a value has a branch's type, constant, bounds and items. No other keyword is checked."""
    if not _fits(value, branch) or branch.get("const", value) != value:
        return False
    if isinstance(value, list):
        allowed = branches(branch.get("items"), root={})
        return all(any(may_allow(each, item) for each in allowed) for item in value)
    bounds = [keyword for keyword in _BOUNDS if _is_number(value) and _is_number(branch.get(keyword))]
    return all(_BOUNDS[keyword](value, branch[keyword]) for keyword in bounds)


def property_schema(schema: Any, key: str, root: Schema) -> Schema:
    """Return the schema of one property of the objects that `schema` allows."""
    objects = [branch for branch in branches(schema, root) if branch["type"] == "object"]
    listed = [properties(branch)[key] for branch in objects if key in properties(branch)]
    return {"anyOf": listed or [branch.get("additionalProperties") or {} for branch in objects]}


def properties(schema: Schema) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def _types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return [name for name in names if name in (*TYPES, "integer")] or list(TYPES)


def _fits(value: Any, schema: Schema) -> bool:
    types = _types(schema)
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _pop_list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.pop(keyword, None)
    return value if isinstance(value, list) else []


def _follow(schema: Any, root: Schema) -> Any:
    """Replace a `$ref` by what it points to in `root`."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    target: Any = root
    for step in unquote(str(schema["$ref"])).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return _merge({key: value for key, value in schema.items() if key != "$ref"}, target)


def _merge(first: Schema, second: Any) -> Schema:
    if not isinstance(second, dict):
        return first
    merged = first | second
    if "properties" in merged:
        ours, theirs = properties(first), properties(second)
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | shared
    if "required" in merged:
        merged["required"] = required(first) + required(second)
    return merged
