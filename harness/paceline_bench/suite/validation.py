"""Validates a suite or a gate, and words each error with its path, its cause and the nearest valid name."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paceline_bench.errors import BadInput, nearest
from paceline_bench.userfiles import SURROGATE

MAX_DEPTH = 64
MAX_ERRORS_SHOWN = 5
M = TypeVar("M", bound=BaseModel)


def check_tree(node: Any, where: object, depth: int = 0) -> None:
    """Refuse nesting that is too deep to walk, and strings that could not be stored or passed on."""
    if depth > MAX_DEPTH:
        raise BadInput(f"{where} is nested more than {MAX_DEPTH} levels deep")
    if isinstance(node, str) and ("\0" in node or SURROGATE.search(node)):
        raise BadInput(f"{where}: {node!r:.60} holds a NUL, or half of a Unicode character")
    for child in (
        (*node, *node.values()) if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        check_tree(child, where, depth + 1)


def validate(model: type[M], document: Any, where: object) -> M:
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        # A union fails once for each of its members. The error with the deepest path says most.
        found: dict[str, str] = {}
        for error in sorted(failure.errors(), key=lambda error: error["type"].endswith("_type")):
            path = _path(document, error)
            if not any(other == path or other.startswith((f"{path}.", f"{path}[")) for other in found):
                found[path] = f"{where}: {path}{': ' * bool(path)}{_cause(model, error)}"
            if len(found) == MAX_ERRORS_SHOWN:
                break
        raise BadInput("\n".join(found.values())) from None


def _path(node: Any, error: ErrorDetails) -> str:
    """Return where the error is in the file. pydantic's location also names the members of unions."""
    path = ""
    for step in error["loc"]:
        if isinstance(node, list) and isinstance(step, int) and step < len(node):
            node, path = node[step], f"{path}[{step}]"
        elif isinstance(node, dict) and step in node:
            node, path = node[step], f"{path}.{step}"
    return (f"{path}.{error['loc'][-1]}" if error["type"] == "missing" else path).lstrip(".")


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for part in get_args(annotation) for model in _models_in(part)]


def _keys_beside(root: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """Return the keys that are allowed in the object that holds `location`."""
    models = [root]
    for step in location[:-1]:
        fields = [model.model_fields[step] for model in models if step in model.model_fields]
        tagged = [
            m
            for m in models
            if "type" in m.model_fields and step in get_args(m.model_fields["type"].annotation)
        ]
        models = [model for field in fields for model in _models_in(field.annotation)] or tagged or models
    return list(
        dict.fromkeys(field.alias or key for model in models for key, field in model.model_fields.items())
    )


def _cause(root: type[BaseModel], error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            key = str(error["loc"][-1])
            if error["loc"][1:] and key in root.model_fields:
                return "unknown key here; did you mean it for the top level?"
            return "unknown key" + nearest(key, _keys_beside(root, error["loc"]))
        case "missing":
            return "is required"
        case "union_tag_not_found":
            return "needs a type: serving, latency, throughput, capacity, accuracy, tool_calls or fidelity"
        case "union_tag_invalid":
            tags = context["expected_tags"].replace("'", "").split(", ")
            return f"there is no type {context['tag']!r}{nearest(context['tag'], tags)}"
        case "value_error":
            return str(context["error"])
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be an object"
    value = "" if error["loc"][-1:] == ("api_key",) else f" (found {error['input']!r:.60})"
    return error["msg"].removeprefix("Input ") + value
