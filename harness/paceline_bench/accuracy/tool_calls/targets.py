"""Turns the tool calls of a chat reply into text that an lm-eval task can score."""

import ast
import json
import re
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    """Parsed from JSON, or the text as it came if it is not JSON."""


def calls_in_message(message: dict[str, Any]) -> list[ToolCall]:
    calls = message.get("tool_calls") or filter(None, [message.get("function_call")])
    return [_from_json(call) for call in calls]


def as_text(calls: list[ToolCall]) -> str:
    """Write each call on a line, as `{"name": ..., "arguments": {...}}`."""
    return "\n".join(json.dumps(call._asdict(), ensure_ascii=False) for call in calls)


def describes(target: str, calls: list[ToolCall]) -> bool:
    """Return whether a task's target spells these calls, in JSON or as `name(key=value)`.

    A server parses the model's text, so the spacing and the order of keys are its own and must not count.
    """
    text = re.sub(r"</?tool_call>", "\n", target).strip()
    lines = [line for line in text.splitlines() if line.strip()]
    for pieces in ([text], lines):
        try:
            expected = [call for piece in pieces for call in _parse(piece.strip())]
        except (ValueError, SyntaxError, TypeError, KeyError, AttributeError):
            continue
        return expected == calls
    return False


def _parse(text: str) -> list[ToolCall]:
    try:
        value = json.loads(text)
    except ValueError:
        node = ast.parse(text, mode="eval").body
        return [_from_python(each) for each in (node.elts if isinstance(node, ast.List) else [node])]
    return [_from_json(each) for each in (value if isinstance(value, list) else [value])]


def _from_python(node: ast.expr) -> ToolCall:
    """lm-eval writes a target that is an object as Python does, so a literal is read too."""
    if not isinstance(node, ast.Call) or node.args:
        return _from_json(ast.literal_eval(node))
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    return ToolCall(ast.unparse(node.func), arguments)


def _from_json(call: dict[str, Any]) -> ToolCall:
    function = call.get("function", call)
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:  # The call may have been cut at the token limit.
            return ToolCall(function["name"], arguments)
    return ToolCall(function["name"], arguments)
