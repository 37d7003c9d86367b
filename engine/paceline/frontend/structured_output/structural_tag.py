"""Turns vLLM's `structural_tag` into a grammar: text in which tags hold their content to a format.

It comes in two shapes. The older lists `structures` and `triggers`. The newer is a tree under `format`.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import gbnf_to_lark

from paceline.frontend.params import RequestError
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.grammars import lark, regex_terminal
from paceline.frontend.structured_output.json_schema import schema_grammars

_FIELD = "structural_tag"


class _Format(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool


class AnyText(_Format, tag="any_text"):
    pass


class Regex(_Format, tag="regex"):
    pattern: str


class Grammar(_Format, tag="grammar"):
    grammar: str


class Sequence(_Format, tag="sequence"):
    elements: "list[Format]"


class Or(_Format, tag="or"):
    elements: "list[Format]"


class Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | list[str]

    @property
    def ends(self) -> list[str]:
        return [self.end] if isinstance(self.end, str) else self.end


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: list[str]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = (
    ConstString
    | JsonSchema
    | AnyText
    | Regex
    | Grammar
    | Sequence
    | Or
    | Tag
    | TriggeredTags
    | TagsWithSeparator
)


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any] | None = None


class _Document(msgspec.Struct):
    format: Format | None = None
    structures: list[_Structure] = []
    triggers: list[str] = []


def read_structural_tag(source: str) -> Format:
    try:
        document = msgspec.json.decode(source, type=_Document)
    except (RecursionError, ValueError) as error:
        raise RequestError(f"{_FIELD} is not valid: {error}.", _FIELD) from None
    if document.format:
        return document.format
    if not document.structures:
        raise RequestError(f"{_FIELD} needs a format, or structures and triggers.", _FIELD)
    tags = [Tag(each.begin, JsonSchema(each.schema or True), each.end) for each in document.structures]
    return TriggeredTags(document.triggers, tags)


def fixed_text(format: Format) -> Iterator[str]:
    pending = [format]
    while pending:
        match pending.pop():
            case ConstString(value):
                yield value
            case Tag() as tag:
                yield from (tag.begin, *tag.ends)
                pending.append(tag.content)
            case Sequence(elements) | Or(elements):
                pending += elements
            case TriggeredTags(_, tags):
                pending += tags
            case TagsWithSeparator(tags, separator):
                yield separator
                pending += tags


def expression(builder: GrammarBuilder, format: Format, ends: list[str]) -> str:
    """Match `format` and then one of `ends`, if there are any. Free text needs to know what ends it."""
    ends = [] if "" in ends else ends
    ending = builder.one_of(map(builder.literal, ends)) if ends else ""
    match format:
        case AnyText():
            return builder.text_until(dict.fromkeys(ends, ""), may_end=not ends)
        case TriggeredTags():
            return _triggered(builder, format, ends, ending)
        case Sequence(elements):
            return _sequence(builder, elements, ends) if elements else ending
        case Or(elements) if elements:
            return builder.one_of(expression(builder, each, ends) for each in elements)
        case Tag():
            return (
                f"{builder.literal(format.begin)} {expression(builder, format.content, format.ends)} {ending}"
            )
        case TagsWithSeparator(tags, separator) if tags:
            tag = builder.one_of(expression(builder, each, []) for each in tags)
            more = "" if format.stop_after_first else f"({builder.literal(separator)} {tag})*"
            return f"({tag} {more}){'' if format.at_least_one else '?'} {ending}"
        case ConstString(value):
            return f"{builder.literal(value)} {ending}"
        case JsonSchema(schema):
            grammars = schema_grammars(schema if isinstance(schema, dict) else {}, compact=False)
            return f"{builder.embed(grammars)} {ending}"
        case Regex(pattern):
            terminal = regex_terminal(pattern)
            return builder.one_of([builder.text_before(terminal, end) for end in ends] or [terminal])
        case Grammar(source):
            try:
                return f"{builder.embed([lark(gbnf_to_lark.any_to_lark(source))])} {ending}"
            except Exception as error:  # the converter raises nothing narrower
                raise RequestError(f"A grammar in {_FIELD} is not valid: {error!s:.500}", _FIELD) from None
    raise RequestError(f"A list of elements or tags in {_FIELD} is empty.", _FIELD)


def _sequence(builder: GrammarBuilder, elements: list[Format], ends: list[str]) -> str:
    first, *rest = elements
    if not rest:
        return expression(builder, first, ends)
    if not isinstance(first, AnyText | TriggeredTags | Regex):
        return f"{expression(builder, first, [])} {_sequence(builder, rest, ends)}"
    match rest[0]:  # the fixed text that comes next is what ends `first`
        case ConstString(value):
            marker, rest[0] = value, ConstString("")
        case Tag(begin, content, end):
            marker, rest[0] = begin, Tag("", content, end)
        case _ if isinstance(first, Regex):
            marker = ""
        case _:
            raise RequestError(f"In {_FIELD}, only a const_string or a tag may follow free text.", _FIELD)
    return f"{expression(builder, first, [marker])} {_sequence(builder, rest, ends)}"


def _triggered(builder: GrammarBuilder, format: TriggeredTags, ends: list[str], ending: str) -> str:
    text = builder.reserve()
    after_tag = ending if format.stop_after_first else text
    bodies: dict[str, list[str]] = {}
    for tag in format.tags:
        trigger = next((each for each in format.triggers if each and tag.begin.startswith(each)), None)
        if trigger is None:
            raise RequestError(f"In {_FIELD}, no trigger starts the tag {tag.begin[:100]!r}.", _FIELD)
        marker = builder.marker_in(tag.begin, trigger)
        rest = Tag(tag.begin.removeprefix(marker), tag.content, tag.end)
        bodies.setdefault(marker, []).append(f"{expression(builder, rest, [])} {after_tag}")
    exits = {marker: builder.one_of(each) for marker, each in bodies.items()}
    builder.define(text, builder.text_until(exits | dict.fromkeys(ends, ""), may_end=not ends))
    if format.at_least_one and exits:
        return builder.one_of(f"{builder.literal(marker)} {then}" for marker, then in exits.items())
    return text
