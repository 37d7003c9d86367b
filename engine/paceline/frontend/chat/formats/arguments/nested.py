"""Arguments as nested XML elements, as MiniMax-M3 writes them: a key is a tag, a list is `<item>` tags."""

from dataclasses import dataclass
from typing import Any

from paceline.frontend.chat.formats.arguments.base import MAX_DEPTH, Arguments, to_json, typed_json
from paceline.frontend.chat.reader import ReplyReader
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.structured_output.branches import branches, property_schema
from paceline.frontend.structured_output.builder import ANY_TEXT, GrammarBuilder
from paceline.frontend.structured_output.grammars import quoted
from paceline.frontend.structured_output.json_schema import Schema
from paceline.frontend.structured_output.value_grammar import ValueGrammar, string_pattern

_ITEM = "item"


@dataclass(frozen=True, kw_only=True)
class NestedArguments(Arguments):
    """The elements inside the element `parent`, and its closing tag. Every tag comes after `prefix`."""

    prefix: str
    parent: str

    @property
    def markup(self) -> tuple[str, ...]:
        return self.prefix, f"</{self.parent}>"

    def read(self, reader: ReplyReader, schema: Schema) -> Parsing[bool]:
        yield from reader.peek()
        return (yield from self._read_content(reader, schema, schema, depth=0))

    def _read_content(self, reader: ReplyReader, schema: Any, root: Schema, depth: int) -> Parsing[bool]:
        """Emit an element's content, and consume its closing tag."""
        allowed = branches(schema, root) if depth else [{"type": "object"}]
        types = {branch["type"] for branch in allowed}
        if types == {"string"}:
            is_closed = yield from reader.emit_string_until([self.prefix])
            return is_closed and bool((yield from self._read_tag(reader)))
        text, _ = yield from reader.read_until([self.prefix])
        if not (tag := (yield from self._read_tag(reader))) or depth > MAX_DEPTH:
            return False
        if tag.startswith("/") and (text or "string" in types or not types & {"array", "object"}):
            reader.emit_arguments(typed_json(text, allowed) if text or "string" in types else "null")
            return True
        is_array = "array" in types and (tag == _ITEM or "object" not in types)
        arrays = [branch for branch in allowed if branch["type"] == "array"]
        reader.emit_arguments("[" if is_array else "{")
        count = 0
        while not tag.startswith("/"):
            if is_array:
                reader.emit_arguments(", " if count else "")
                inner = {"anyOf": [_item_schema(branch, count) for branch in arrays]}
            else:
                reader.emit_key(tag, is_first=not count)
                inner = property_schema(schema, tag, root)
            count += 1
            if not (yield from self._read_content(reader, inner, root, depth + 1)):
                return False
            yield from reader.read_until([self.prefix])
            if not (tag := (yield from self._read_tag(reader))):
                return False
        reader.emit_arguments("]" if is_array else "}")
        return True

    def _read_tag(self, reader: ReplyReader) -> Parsing[str]:
        """Return the name in the tag whose prefix has been consumed, or "" if the text ends first."""
        tag, closer = yield from reader.read_until([">"])
        return tag.removeprefix("<") if closer else ""

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str:
        values = _NestedValues(builder, schema, self.prefix)
        members = values.members(values.element, schema, separator="")
        return f"{members} {builder.literal(self.prefix)} {builder.literal(self.markup[1])}"

    def write(self, arguments: dict[str, Any]) -> str:
        return f"{self._write(arguments)}{self.prefix}</{self.parent}>"

    def _write(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return value if isinstance(value, str) else to_json(value)
        elements = value.items() if isinstance(value, dict) else [(_ITEM, item) for item in value]
        return "".join(
            f"{self.prefix}<{tag}>{self._write(each)}{self.prefix}</{tag}>" for tag, each in elements
        )


def _item_schema(array: Schema, index: int) -> Any:
    leading = array.get("prefixItems")
    return leading[index] if isinstance(leading, list) and index < len(leading) else array.get("items")


class _NestedValues(ValueGrammar):
    """Here a value is an element's content, and the prefix of its closing tag."""

    def __init__(self, builder: GrammarBuilder, root: Schema, prefix: str) -> None:
        super().__init__(builder, root)
        self._prefix = prefix

    def element(self, key: str | None, schema: Any) -> str:
        name = r"/[^<>\/\n][^<>\n]{0,127}/" if key is None else quoted(key)
        return f'{self.builder.literal(self._prefix)} "<" {name} ">" {self.value(schema)} "<" "/" {name} ">"'

    def alternatives(self, schema: Any) -> list[str]:
        prefix = self.builder.literal(self._prefix)
        found = []
        for branch in self.branches(schema):
            if branch["type"] == "string":
                found.append(self.builder.text_before(string_pattern(branch) or ANY_TEXT, self._prefix))
            elif branch["type"] == "object":
                found.append(f"{self.members(self.element, branch, separator='')} {prefix}")
            elif branch["type"] == "array":
                found.append(f"{self.items(lambda item: self.element(_ITEM, item), branch, '')} {prefix}")
            else:
                found.append(f"{self.json(branch)} {prefix}")
        return found
