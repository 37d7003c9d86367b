"""Arguments as literals that are not quite JSON: Python's keyword arguments, and Gemma 4's objects."""

import re
from dataclasses import dataclass
from typing import Any

from paceline.frontend.chat.formats.arguments.base import (
    MAX_DEPTH,
    Arguments,
    constant_words,
    to_json,
    typed_json,
)
from paceline.frontend.chat.reader import ReplyReader
from paceline.frontend.chat.scanner import SCALAR, Parsing
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.grammars import quoted
from paceline.frontend.structured_output.json_schema import Schema
from paceline.frontend.structured_output.value_grammar import ValueGrammar, string_pattern

_QUOTES = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}  # with what may stand between them
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")
_BARE_KEY = r"""/[^\s:=,(){}\[\]<>"'][^\n:=,(){}\[\]<>"']{0,127}/"""
_KEY_BEFORE_COLON = r"""/[^\s:,{}<>"'][^\n:,{}<>"']{0,127}/"""
_IN_SINGLE_QUOTES = r"""/([^'\\\n\r]|\\['"\\nrtbf])*/"""


@dataclass(frozen=True, kw_only=True)
class LiteralArguments(Arguments):
    """Bare keys and their values between `brackets`. A value is a scalar, a list or an object.

    A string stands between two `delimiter`s, with no escapes, and then the keys of nested objects are bare
    too. With no delimiter, strings and nested keys are quoted and escaped as in Python.
    """

    brackets: str = "()"
    assignment: str = "="
    delimiter: str = ""
    sorted_keys: bool = False

    @property
    def opener(self) -> str:
        return self.brackets[0]

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.delimiter,)

    def read(self, reader: ReplyReader, schema: Schema) -> Parsing[bool]:
        yield from reader.accept(self.opener)
        return (yield from self._read_object(reader, self.assignment, self.brackets[1], depth=0))

    def _read_object(self, reader: ReplyReader, assignment: str, closer: str, depth: int) -> Parsing[bool]:
        reader.emit_arguments("{")
        is_first = True
        while not (yield from reader.accept(closer)):
            reader.emit_arguments("" if is_first else ", ")
            is_first = False
            if (is_closed := (yield from self._read_string(reader))) is None:
                key, marker = yield from reader.read_until([assignment, closer])
                if marker != assignment:
                    return False
                reader.emit_arguments(to_json(key.strip()))
            elif not (is_closed and (yield from reader.accept(assignment))):
                return False
            reader.emit_arguments(": ")
            if not (yield from self._read_value(reader, depth + 1)):
                return False
            yield from reader.accept(",")
        reader.emit_arguments("}")
        return True

    def _read_value(self, reader: ReplyReader, depth: int) -> Parsing[bool]:
        if depth > MAX_DEPTH:
            return False
        if (is_closed := (yield from self._read_string(reader))) is not None:
            return is_closed
        if (yield from reader.accept("{")):
            return (yield from self._read_object(reader, ":", "}", depth))
        if (yield from reader.accept("[")):
            return (yield from self._read_list(reader, depth))
        word = yield from reader.run(SCALAR)
        if not word or not reader.unread:
            yield from reader.ends_within(self.delimiter)
            return False
        reader.emit_arguments(typed_json(word, []))
        return True

    def _read_list(self, reader: ReplyReader, depth: int) -> Parsing[bool]:
        reader.emit_arguments("[")
        is_first = True
        while not (yield from reader.accept("]")):
            reader.emit_arguments("" if is_first else ", ")
            is_first = False
            if not (yield from self._read_value(reader, depth + 1)):
                return False
            yield from reader.accept(",")
        reader.emit_arguments("]")
        return True

    def _read_string(self, reader: ReplyReader) -> Parsing[bool | None]:
        """Emit a string, and return whether it was closed. Return None if no string comes next."""
        quote = yield from reader.peek()
        if self.delimiter and (yield from reader.exactly(self.delimiter)):
            return (yield from reader.emit_string_until([self.delimiter]))
        if quote not in _QUOTES:
            return None
        reader.advance(1)
        reader.emit_arguments('"')
        while True:
            yield from reader.run(_QUOTES[quote], reader.emit_string_characters)
            if (character := (yield from reader.character())) != "\\":
                reader.emit_arguments('"' if character else "")
                return bool(character)
            reader.emit_arguments((yield from _read_escape(reader)))

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str:
        return _LiteralValues(builder, schema, self).object(schema, self.brackets, self.assignment, bare=True)

    def write(self, arguments: dict[str, Any]) -> str:
        members = [key + self.assignment + self._write(value) for key, value in arguments.items()]
        return self.brackets[0] + ("," if self.delimiter else ", ").join(members) + self.brackets[1]

    def _write(self, value: Any) -> str:
        if not self.delimiter:
            return to_json(value) if isinstance(value, str | list | dict) else str(value)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._write(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._write, value)) + "]"
        return self.delimiter + value + self.delimiter if isinstance(value, str) else to_json(value)


def _read_escape(reader: ReplyReader) -> Parsing[str]:
    """Return, in JSON's spelling, the escape whose backslash has been consumed."""
    letter = yield from reader.character()
    if letter in "'/":
        return letter
    if letter in '"\\bfnrt':
        return "\\" + letter
    if size := {"u": 4, "x": 2}.get(letter):
        digits = yield from reader.run(_HEX_DIGITS)
        if len(digits) >= size:
            return "\\u" + "0" * (4 - size) + digits
        letter += digits
    return to_json("\\" + letter)[1:-1]  # Python keeps the backslash of an escape that it does not know


class _LiteralValues(ValueGrammar):
    def __init__(self, builder: GrammarBuilder, root: Schema, syntax: LiteralArguments) -> None:
        super().__init__(builder, root)
        self._syntax = syntax

    def object(self, schema: Schema, brackets: str, assignment: str, bare: bool) -> str:
        def member(key: str | None, value: Any) -> str:
            return f"{self._key(key, bare)} /{assignment} ?/ {self.value(value)}"

        members = self.members(member, schema, "/, ?/", sort=self._syntax.sorted_keys)
        return f"{quoted(brackets[0])} {members} {quoted(brackets[1])}"

    def _key(self, key: str | None, bare: bool) -> str:
        """None stands for any key. One that would end early if it were bare may be a delimited string."""
        if bare and not self._syntax.delimiter:
            return _BARE_KEY if key is None else quoted(key)
        if key is None:
            any_string = self.value({"type": "string"})
            return f"({_KEY_BEFORE_COLON} | {any_string})" if bare else any_string
        return quoted(key) if bare and not {":", "}"} & set(key) else self.value({"const": key})

    def alternatives(self, schema: Any) -> list[str]:
        found = []
        for branch in self.branches(schema):
            if branch["type"] == "string":
                found += self._strings(branch)
            elif branch["type"] == "object":
                found.append(self.object(branch, "{}", ":", bare=bool(self._syntax.delimiter)))
            elif branch["type"] == "array":
                found.append(f'"[" {self.items(self.value, branch, "/, ?/")} "]"')
            else:
                found += list(map(quoted, constant_words(branch))) or [self.json(branch)]
        return found

    def _strings(self, schema: Schema) -> list[str]:
        builder, delimiter, pattern = self.builder, self._syntax.delimiter, string_pattern(schema)
        if delimiter:
            text = builder.text_before(pattern, delimiter) if pattern else builder.text_until({delimiter: ""})
            return [f"{builder.literal(delimiter)} {text}"]
        # In double quotes a string is JSON, where llguidance enforces its schema through any escape.
        inside = rf"{pattern} & /[^'\\\n\r]*/" if pattern else _IN_SINGLE_QUOTES
        return [self.json(schema), builder.lexeme(f'"\'" ({inside}) "\'"')]
