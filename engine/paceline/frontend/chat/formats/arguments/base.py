"""What every syntax of arguments offers, and the one that most models use: JSON."""

import ast
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn

from paceline.frontend.chat.reader import ReplyReader
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.structured_output.branches import may_allow, type_of
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.json_schema import Schema, schema_grammars

ANY_OBJECT: Schema = {"type": "object"}
MAX_DEPTH = 64  # of nested values, each of which is read by a generator of its own
# Templates write constants through Jinja's `string` filter as often as through `tojson`.
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


class Arguments(ABC):
    """A syntax of arguments, from their first character to their last. A subclass is a frozen dataclass."""

    @property
    def opener(self) -> str:
        """The character that the arguments start with, if there is one."""
        return ""

    @property
    def markup(self) -> tuple[str, ...]:
        """The fixed text in the syntax, in which special tokens have to reach the parser."""
        return ()

    @abstractmethod
    def read(self, reader: ReplyReader, schema: Schema) -> Parsing[bool]:
        """Emit the arguments as JSON, and return whether they were complete."""

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str: ...

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str: ...


@dataclass(frozen=True)
class JsonArguments(Arguments):
    @property
    def opener(self) -> str:
        return "{"

    def read(self, reader: ReplyReader, schema: Schema) -> Parsing[bool]:
        return bool((yield from reader.json_value(reader.emit_arguments)))

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str:
        return builder.embed(schema_grammars(schema, compact=False))

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def constant_words(branch: Schema) -> list[str]:
    """Return the spellings of the booleans or the null that a schema of one type allows."""
    return [
        word
        for word, value in CONSTANTS.items()
        if type_of(value) == branch["type"] and branch.get("const", value) == value
    ]


def typed_json(text: str, branches: list[Schema]) -> str:
    """Return a value written without quotes as JSON: a string, unless it reads as an allowed value."""
    if any(branch.get("const") == text for branch in branches):
        return to_json(text)
    try:
        encoded = _as_json(text.strip())
        value = json.loads(encoded, parse_constant=_refuse)
        is_allowed = not isinstance(value, str) and any(may_allow(branch, value) for branch in branches)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return to_json(text)
    return encoded if is_allowed or all(branch["type"] != "string" for branch in branches) else to_json(text)


def _as_json(text: str) -> str:
    """Return JSON as it is, and convert a Python literal."""
    try:
        json.loads(text)
    except ValueError:
        if text in CONSTANTS or text.startswith(("[", "{")):
            return json.dumps(ast.literal_eval(text))
    return text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
