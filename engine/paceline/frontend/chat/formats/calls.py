"""The two shapes of one tool call: a JSON object that holds its name, or its name and then its arguments."""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from paceline.frontend.chat.formats.arguments.base import Arguments, JsonArguments, to_json
from paceline.frontend.chat.reader import ReplyReader
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.structured_output.builder import SPACE, GrammarBuilder
from paceline.frontend.structured_output.grammars import quoted
from paceline.frontend.structured_output.json_schema import Schema

_JSON = JsonArguments()
_ID_CHARACTERS = re.compile(r"[\w-]*")
_COLON, _COMMA = "/: ?/", r"/,[ \t\r\n]{0,8}/"


@dataclass(frozen=True)
class CallIds:
    """How the ids of a format's calls look."""

    prefix: str = "call_"
    length: int = 24

    @property
    def pattern(self) -> str:
        """A terminal for an id as the model writes it."""
        return f"/[a-zA-Z0-9]{{{self.length}}}/"

    def choose(self, reader: ReplyReader, name: str, written: str = "") -> str:
        """Return a new id: the one that the model wrote, so that its history repeats it, or a random one."""
        if written and reader.is_new_id(written):
            return written
        return self.prefix + token_hex(self.length)[: self.length]

    def written(self, id: str) -> str:
        return id


@dataclass(frozen=True)
class NumberedIds(CallIds):
    """Kimi's ids, `functions.NAME:N`. Its template writes a call's id in place of its name."""

    prefix: str = "functions."

    @property
    def pattern(self) -> str:
        return "/[0-9]{1,6}/"

    def choose(self, reader: ReplyReader, name: str, written: str = "") -> str:
        number = int(written) if written.isdecimal() and len(written) < 10 else 0
        if not reader.is_new_id(f"{self.prefix}{name}:{number}"):
            number = reader.calls_in_conversation
        while not reader.is_new_id(f"{self.prefix}{name}:{number}"):
            number += 1
        return f"{self.prefix}{name}:{number}"

    def written(self, id: str) -> str:
        return id.rpartition(":")[2] if ":" in id else "0"


@dataclass(frozen=True, kw_only=True)
class CallShape(ABC):
    ids: CallIds = CallIds()

    @property
    def markup(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def read(self, reader: ReplyReader, marked: bool) -> Parsing[bool]:
        """Read a call, and return whether it was complete. Unless `marked`, it must be to a listed tool."""

    @abstractmethod
    def head(self, builder: GrammarBuilder, name: str) -> str:
        """Match a call as far as it takes to know its tool."""

    @abstractmethod
    def rest(self, builder: GrammarBuilder, schema: Schema) -> str:
        """Match what follows `head`."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any], id: str) -> str: ...


@dataclass(frozen=True, kw_only=True)
class JsonCall(CallShape):
    """`{"name": NAME, "arguments": {...}}`."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    id_key: str = ""  # of an id that may follow the arguments

    def read(self, reader: ReplyReader, marked: bool) -> Parsing[bool]:
        if not (yield from reader.accept("{")):
            return False
        name, arguments, started, streamed = None, None, False, False
        while (yield from reader.peek()) == '"':
            key = _decode_string((yield from reader.json_value()))
            yield from reader.accept(":")
            if key in (self.arguments_key, "arguments", "parameters") and arguments is None:
                streamed = bool(name) and (yield from reader.peek()) == "{"
                if name and streamed and not started:
                    self._start(reader, name)
                    started = True
                arguments = yield from reader.json_value(reader.emit_arguments if streamed else None)
                if arguments is None:
                    return False
            else:
                value = _decode_string((yield from reader.json_value()))
                if key == self.name_key and not started and (marked or reader.find_tool(value)):
                    name = value
                    # After a marker, a listed name is proof enough, so the client need not wait for more.
                    if name and marked and reader.find_tool(name):
                        self._start(reader, name)
                        started = True
            if not (yield from reader.accept(",")):
                break
        closed = yield from reader.accept("}")
        if name and closed and not streamed and (marked or arguments is not None):
            # The arguments came first, as a string, or not at all.
            if not started:
                self._start(reader, name)
            given = arguments if arguments and arguments not in ("null", '""') else "{}"
            reader.emit_arguments(_decode_string(given) or given)
            return True
        return streamed

    def _start(self, reader: ReplyReader, name: str) -> None:
        reader.start_call(name, self.ids.choose(reader, name))

    def head(self, builder: GrammarBuilder, name: str) -> str:
        # In the lexemes of JSON, so that a call and a JSON answer can start alike.
        return f'"{{" {SPACE} {quoted(to_json(self.name_key))} {_COLON} {quoted(to_json(name))}'

    def rest(self, builder: GrammarBuilder, schema: Schema) -> str:
        text = f"{_COMMA} {quoted(to_json(self.arguments_key))} {_COLON} {_JSON.grammar(builder, schema)}"
        if self.id_key:
            text += f' ({_COMMA} {quoted(to_json(self.id_key))} {_COLON} "\\"" {self.ids.pattern} "\\"")?'
        return f'{text} {SPACE} "}}"'

    def write(self, name: str, arguments: dict[str, Any], id: str) -> str:
        return to_json({self.name_key: name, self.arguments_key: arguments})


@dataclass(frozen=True, kw_only=True)
class NamedCall(CallShape):
    """The tool's name, `id_marker` and an id if the format has one, `after_name`, and the arguments."""

    after_name: str = ""
    arguments: Arguments = _JSON
    id_marker: str = ""

    @property
    def markup(self) -> tuple[str, ...]:
        return self.after_name, self.id_marker, *self.arguments.markup

    def read(self, reader: ReplyReader, marked: bool) -> Parsing[bool]:
        name = yield from reader.read_name()
        tool, id = reader.find_tool(name), ""
        if not (tool or (name and marked)):
            return False
        if self.id_marker:
            if not (yield from reader.accept(self.id_marker)):
                return False
            id = yield from reader.run(_ID_CHARACTERS)
        if not (yield from reader.accept(self.after_name)):
            return False
        first = yield from reader.peek()
        if not first or self.arguments.opener not in ("", first):
            return False
        # With nothing else to end the name, only a tag shows that this is a call, and not prose.
        if not (self.after_name.strip() or self.arguments.opener or first == self.arguments.markup[0][:1]):
            return False
        reader.start_call(name, self.ids.choose(reader, name, id))
        return (yield from self.arguments.read(reader, tool.schema if tool else {}))

    def head(self, builder: GrammarBuilder, name: str) -> str:
        return quoted(name)

    def rest(self, builder: GrammarBuilder, schema: Schema) -> str:
        id = f"{builder.literal(self.id_marker)} {self.ids.pattern}" if self.id_marker else ""
        return f"{id} {builder.markup(self.after_name)} {self.arguments.grammar(builder, schema)}"

    def write(self, name: str, arguments: dict[str, Any], id: str) -> str:
        written_id = self.id_marker + self.ids.written(id) if self.id_marker else ""
        return name + written_id + self.after_name + self.arguments.write(arguments)


def _decode_string(value: str | None) -> str | None:
    """Decode a JSON string. Return None for any other value."""
    try:
        return json.loads(value).encode().decode() if value and value.startswith('"') else None
    except ValueError:  # also half of a surrogate pair, which no reply could carry
        return None
