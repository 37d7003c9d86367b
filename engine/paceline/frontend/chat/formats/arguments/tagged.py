"""Arguments as a row of XML-like tags, as Qwen3-Coder, GLM, MiniMax-M2 and DeepSeek-V3.2 write them.

A string is written as it is, with no quotes or escapes, so only the tool's schema says whether `42` is one.
"""

from dataclasses import dataclass
from typing import Any

from paceline.frontend.chat.formats.arguments.base import Arguments, constant_words, to_json, typed_json
from paceline.frontend.chat.reader import ReplyReader
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.markers import markup_pieces
from paceline.frontend.structured_output.branches import branches, property_schema
from paceline.frontend.structured_output.builder import SPACE, GrammarBuilder
from paceline.frontend.structured_output.grammars import quoted
from paceline.frontend.structured_output.json_schema import Schema
from paceline.frontend.structured_output.value_grammar import ValueGrammar, string_pattern


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(Arguments):
    """Each argument is `key_start`, its key, `key_end`, its value and `value_end`. `end` follows the last."""

    key_start: str
    key_end: str
    value_end: str
    end: str
    padding: str = ""  # on both sides of a value, and no part of it
    json_key_end: str = ""  # where the format has one, it replaces `key_end` before all but strings

    @property
    def markup(self) -> tuple[str, ...]:
        return self.key_start, self.key_end, self.value_end, self.end, self.json_key_end

    def read(self, reader: ReplyReader, schema: Schema) -> Parsing[bool]:
        key_ends = {markup_pieces(each)[0]: each for each in (self.key_end, self.json_key_end) if each}
        reader.emit_arguments("{")
        is_first = True
        while (yield from reader.accept(self.key_start)):
            key, marker = yield from reader.read_until(key_ends)
            if not marker or not (yield from reader.accept(key_ends[marker].removeprefix(marker))):
                yield from reader.read_until([self.end])
                return False
            reader.emit_key(key, is_first)
            is_first = False
            allowed = branches(property_schema(schema, key, schema), schema)
            if self.json_key_end:
                allowed = [{"type": "string"}] if key_ends[marker] == self.key_end else []
            if not (yield from self._read_value(reader, allowed)):
                return False
        if (yield from reader.ends_within(self.key_start, self.end)):
            return False
        yield from reader.accept(self.end)
        reader.emit_arguments("}")
        return True

    def _read_value(self, reader: ReplyReader, allowed: list[Schema]) -> Parsing[bool]:
        closers = [self.padding + self.value_end, self.value_end]
        yield from reader.exactly(self.padding)
        types = {branch["type"] for branch in allowed}
        if "string" in types and types <= {"string", "boolean", "null"}:  # so it can be streamed
            for word in [word for branch in allowed for word in constant_words(branch)]:
                if (yield from reader.exactly(word + closers[0])):
                    reader.emit_arguments(typed_json(word, allowed))
                    return True
            return (yield from reader.emit_string_until(closers))
        text, closer = yield from reader.read_until(closers)
        if closer:
            reader.emit_arguments(typed_json(text, allowed))
        return bool(closer)

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str:
        values = _TaggedValues(builder, schema, self)
        return f"{values.members(values.member, schema, separator='')} {SPACE} {builder.markup(self.end)}"

    def write(self, arguments: dict[str, Any]) -> str:
        lines = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            key_end = self.key_end if is_string else self.json_key_end or self.key_end
            text = self.padding + (value if is_string else to_json(value)) + self.padding
            lines.append(self.key_start + key + key_end + text + self.value_end)
        return "\n".join([*lines, self.end])


class _TaggedValues(ValueGrammar):
    """Here a value runs from the end of its key to the end of its closing tag."""

    def __init__(self, builder: GrammarBuilder, root: Schema, syntax: TaggedArguments) -> None:
        super().__init__(builder, root)
        self._syntax = syntax

    def member(self, key: str | None, schema: Any) -> str:
        syntax = self._syntax
        stop = f"\\x{{{ord(syntax.key_end[0]):x}}}"
        name = f"/[^<>\\n{stop}]{{1,128}}/" if key is None else quoted(key)
        return f"{SPACE} {self.builder.markup(syntax.key_start)} {name} {self.value(schema)}"

    def alternatives(self, schema: Any) -> list[str]:
        syntax, builder = self._syntax, self.builder
        allowed = self.branches(schema)
        padding, closer = builder.literal(syntax.padding), syntax.padding + syntax.value_end
        patterns = [string_pattern(branch) for branch in allowed if branch["type"] == "string"]
        found = []
        if None in patterns:
            found.append(builder.text_until({syntax.value_end: ""}))
        elif patterns:
            found.append(builder.text_before(" | ".join(f"({each})" for each in patterns), closer))
        found = [f"{builder.markup(syntax.key_end)} {padding} {text}" for text in found]
        others = [branch for branch in allowed if branch["type"] != "string"]
        if others and (None not in patterns or syntax.json_key_end):
            values = [self.json({"anyOf": others} if patterns else schema)]
            values += [quoted(word) for branch in others for word in constant_words(branch)]
            key_end = builder.markup(syntax.json_key_end or syntax.key_end)
            found.append(f"{key_end} {padding} {builder.one_of(values)} {builder.literal(closer)}")
        return found
