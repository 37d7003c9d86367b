"""Translates a tokenizer's `response_template`, transformers' description of a reply, into our formats.

transformers' own parser cannot serve here: importing it brings in torch, it holds a call back until it is
complete, and it gives no grammar.
"""

import re
from typing import Any

from paceline.frontend.chat.formats.arguments.base import Arguments, JsonArguments
from paceline.frontend.chat.formats.arguments.literal import LiteralArguments
from paceline.frontend.chat.formats.arguments.tagged import TaggedArguments
from paceline.frontend.chat.formats.calls import JsonCall, NamedCall
from paceline.frontend.chat.formats.reply import ReasoningFormat
from paceline.frontend.chat.formats.tools import ToolFormat
from paceline.frontend.markers import markup_pieces

Field = dict[str, Any]

NAME = "response_template"
_HOLE = "\0"
_PATTERN_PIECE = re.compile(
    r"""(?P<group>\(\?P<\w+>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\))
    | (?P<space>(?:\\s|\\n|\n|\[(?:[ ]|\\[snrt])+\])[*+?]\??|\\s)
    | (?P<optional>\(\?:(?:\\.|[^()\\])*\)[?*]|[$^]|(?:\\\W|[^\\()\[\]|.*+?{}])\?)
    | (?P<newline>\\n)
    | \\(?P<escaped>\W)
    | (?P<plain>[^\\()\[\]|.*+?])""",
    re.VERBOSE,
)


class UntranslatableError(ValueError):
    """The template uses something that our formats cannot describe."""


def reasoning_format(template: Field) -> ReasoningFormat | None:
    fields = template["fields"]
    field = next(
        (fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields), None
    )
    if not field:
        return None
    start, end = _delimiter(field, "open").strip(), _delimiter(field, "close").strip()
    if not (start and end):
        raise UntranslatableError("its reasoning lacks an opening or a closing tag")
    return ReasoningFormat(name=NAME, start=start, end=end)


def tool_format(template: Field) -> ToolFormat | None:
    if not (field := template["fields"].get("tool_calls")):
        return None
    opener, closer = _delimiter(field, "open").lstrip(), _delimiter(field, "close").rstrip()
    before_name, has_name, after_name = opener.partition(_HOLE)
    content = field.get("content")
    if not before_name or _HOLE in after_name + closer:
        raise UntranslatableError("its calls lack an opening tag, or capture more than a name")
    if has_name:
        arguments, closer = _arguments(content, field.get("content_args", {}), closer)
        call = NamedCall(after_name=after_name + "\n", arguments=arguments)
        return ToolFormat(name=NAME, call_start=before_name, call=call, call_end=closer)
    if content == "python-call-list":
        call = NamedCall(arguments=LiteralArguments())
        return ToolFormat(name=NAME, start=opener + "\n[", call=call, separator=", ", end="]\n" + closer)
    if content != "json":
        raise UntranslatableError(f"its calls hold {content} with no name")
    transform = field.get("transform") or {}
    function = transform.get("function", transform)
    keys = {f"{key}_key": _source_key(function, key) for key in ("name", "arguments")}
    json_call = JsonCall(name_key=keys["name_key"], arguments_key=keys["arguments_key"])
    if field.get("transform_each"):
        return ToolFormat(name=NAME, start=opener + "\n[", call=json_call, separator=", ", end="]\n" + closer)
    return ToolFormat(name=NAME, call_start=opener + "\n", call=json_call, call_end="\n" + closer)


def _source_key(function: Any, key: str) -> str:
    """Return the key in the model's JSON that a transform such as `{"name": "{content.tool}"}` reads."""
    if isinstance(function, dict) and key in function:
        return function[key].strip("{}").removeprefix("content.")
    return key


def _arguments(content: str, options: Field, closer: str) -> tuple[Arguments, str]:
    """Return the syntax of a named call's arguments, and the part of `closer` that it leaves over."""
    if content == "json" and options.get("string_delims"):
        delimiter = options["string_delims"][0][0]
        return LiteralArguments(brackets="{}", assignment=":", delimiter=delimiter), "\n" + closer
    if content == "json":
        return JsonArguments(), "\n" + closer
    if (
        content != "xml-inline"
        or len(parts := _spell(options["tag_pattern"]).split(_HOLE)) != 3
        or not closer
    ):
        raise UntranslatableError(f"its arguments are {content} of an unknown shape")
    key_start, key_end, value_end = parts
    end = markup_pieces(closer.lstrip())[0]
    arguments = TaggedArguments(
        key_start=key_start.lstrip(),
        key_end=key_end.rstrip("\n"),
        padding="\n" if key_end.endswith("\n") else "",
        value_end=value_end.strip(),
        end=end,
    )
    return arguments, closer.lstrip().removeprefix(end)


def _delimiter(field: Field, side: str) -> str:
    if pattern := field.get(f"{side}_pattern"):
        return _spell(pattern)
    literal = field.get(side, "")
    return literal[0] if isinstance(literal, list) else literal


def _spell(pattern: str) -> str:
    """Return the markup that a regular expression matches, with a hole for each named group."""
    text, position = "", 0
    while position < len(pattern):
        if not (match := _PATTERN_PIECE.match(pattern, position)):
            raise UntranslatableError(f"the pattern {pattern!r} has no single spelling")
        fixed = {"group": _HOLE, "space": "\n", "newline": "\n", "optional": ""}
        text += fixed.get(str(match.lastgroup), match["escaped"] or match["plain"])
        position = match.end()
    return text
