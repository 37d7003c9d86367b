"""Splits a reply into reasoning, content and tool calls as its text arrives.

This is both the reasoning parser and the tool-call parser. It is a recursive-descent parser whose methods are
generators, which yield when they need more text. So the result is the same wherever the text was cut.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from itertools import groupby
from secrets import token_hex
from typing import Literal, TypeVar

from paceline.frontend.chat.old_formats import ARGUMENTS_MARKER, ReasoningFormat, ToolFormat
from paceline.frontend.markers import split_at_marker

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # yields to wait for text, and returns a Result
Kind = Literal["reasoning", "content", "call"]

_CHUNK_CHARACTERS = 256  # long text is fed in chunks, so that the unread rest is cheap to copy
_SPACE = re.compile(r"\s*")
_NEWLINES = re.compile(r"\n*")
_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_NAME = re.compile(r"[\w.-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_BRACKETS = re.compile(r'[^"\[\]{}]*')


@dataclass(frozen=True)
class Call:
    """A tool call whose name is known. Its arguments follow in parts."""

    index: int
    id: str
    name: str


@dataclass
class Part:
    """A delta: more of the reasoning, of the content, or of one call's arguments."""

    kind: Kind
    text: str
    call: Call | None = None


@dataclass(frozen=True)
class Markup:
    """The formats of reasoning and tool calls to parse in the replies to one request."""

    reasoning: ReasoningFormat | None = None
    starts_reasoning: bool = False  # the prompt has already opened it
    tools: ToolFormat | None = None
    tool_names: Collection[str] = ()
    one_call: bool = False  # drop every call but the first
    constrained: bool = False  # the content follows a grammar, so a space that starts it belongs to it

    @property
    def markers(self) -> list[str]:
        """The strings that the parser looks for, which must stay in the text even as special tokens."""
        thinking = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        return thinking + ([self.tools.start, self.tools.end, ARGUMENTS_MARKER] if self.tools else [])


class ReplyParser:
    """Parses one reply incrementally. `calls` counts the tool calls so far."""

    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self._markup = markup
        self._unread = ""
        self._ended = False  # no more text will come
        self._consumed: list[str] = []  # text consumed as markup, kept in case it turns out to be content
        self._parts: list[Part] = []
        self._coroutine = self._reply()

    def feed(self, text: str, last: bool) -> list[Part]:
        """Add text, and return the parts that it settles. `last` says that the reply ends here."""
        for start in range(0, len(text) or 1, _CHUNK_CHARACTERS):
            self._unread += text[start : start + _CHUNK_CHARACTERS]
            self._ended = last and start + _CHUNK_CHARACTERS >= len(text)
            next(self._coroutine, None)
        parts, self._parts = self._parts, []
        runs = groupby(parts, lambda part: (part.kind, part.call))
        return [Part(kind, "".join([part.text for part in run]), call) for (kind, call), run in runs]

    def _reply(self) -> Parsing[None]:
        reasoning, tools = self._markup.reasoning, self._markup.tools
        if reasoning and ((yield from self._accept(reasoning.start)) or self._markup.starts_reasoning):
            yield from self._consume_run(_SPACE)
            yield from self._emit_until("reasoning", [reasoning.end])
            yield from self._consume_run(_NEWLINES if self._markup.constrained else _SPACE)
        if tools and tools.marker_optional:
            yield from self._calls(tools, marker="")
        while marker := (yield from self._emit_until("content", [tools.start] if tools else [])):
            assert tools
            yield from self._calls(tools, marker)

    def _emit_until(self, kind: Kind, markers: list[str]) -> Parsing[str]:
        """Emit text up to a marker. Return the marker with the whitespace before it, or "" at the end."""
        space: list[str] = []
        while True:
            before, marker, self._unread = split_at_marker(self._unread, markers)
            if self._ended and not marker:
                self._emit(kind, "".join(space) + before + self._unread)
                self._unread = ""
                return ""
            if shown := before.rstrip() if markers else before:
                self._emit(kind, "".join(space) + shown)
                space.clear()
            space.append(before[len(shown) :])
            if marker:
                return "".join(space) + marker
            yield

    def _calls(self, tools: ToolFormat, marker: str) -> Parsing[None]:
        """Parse the calls after `marker`. Text that turns out to be no call is content, marker included."""
        self._consumed.clear()
        calls_before = self.calls
        in_list = yield from self._accept("[")
        while (yield from self._call(tools, marked=bool(marker))):
            yield from self._consume_run(_BETWEEN_CALLS)
            self._consumed.clear()
        if self.calls == calls_before:
            self._emit("content", marker)
        if "{" in (
            tried := self._consumed_since(0)
        ):  # emit it whole: parsing it again at each marker is quadratic
            return self._emit("content", tried)
        self._rewind(0)
        if self.calls > calls_before:
            for closer in filter(None, ["]" * in_list, tools.end]):
                if not (yield from self._accept(closer)) and closer.startswith(self._unread.lstrip()):
                    self._unread = ""  # the reply ended inside it
            yield from self._consume_run(_SPACE)
        return None

    def _call(self, tools: ToolFormat, marked: bool) -> Parsing[bool]:
        """Parse one call, and return whether there was one. `marked` says that a marker came before it."""
        if (yield from self._accept("{")):
            return (yield from self._call_object(tools, marked))
        if not (marked and tools.name_first):
            return False
        yield from self._consume_run(_SPACE)
        name = yield from self._consume_run(_NAME)
        yield from self._accept(ARGUMENTS_MARKER)
        if not name or (yield from self._peek()) != "{":
            return False
        yield from self._value(self._start_call(tools, name))
        return True

    def _call_object(self, tools: ToolFormat, marked: bool) -> Parsing[bool]:
        """Parse a call's JSON object, whose opening brace has been consumed."""
        name, arguments, call = None, None, None
        while (yield from self._peek()) == '"':
            key = _decode_string((yield from self._value(None)))
            yield from self._accept(":")
            if key in ("arguments", "parameters") and arguments is None:
                if name and (yield from self._peek()) == "{":
                    call = self._start_call(tools, name)
                arguments = yield from self._value(call)
            else:
                value = yield from self._value(None)
                # With no marker, only a tool's name tells a call from other JSON.
                if (
                    key == "name"
                    and not call
                    and (marked or _decode_string(value) in self._markup.tool_names)
                ):
                    name = _decode_string(value)
            if not (yield from self._accept(",")):
                break
        closed = yield from self._accept("}")
        if name and closed and not call:  # the arguments came first, as a string, or not at all
            call = self._start_call(tools, name)
            given = arguments if arguments and arguments not in ("null", '""') else "{}"
            self._emit("call", _decode_string(given) or given, call)
        return call is not None

    def _start_call(self, tools: ToolFormat, name: str) -> Call:
        call = Call(self.calls, tools.id_prefix + token_hex(tools.id_length)[: tools.id_length], name)
        self.calls += 1
        return call

    def _value(self, call: Call | None) -> Parsing[str]:
        """Consume one JSON value and return its text. With a `call`, also emit it as its arguments."""
        first = yield from self._peek()
        if first not in ("{", "[", '"'):
            return (yield from self._consume_run(_SCALAR))
        start, depth, in_string = len(self._consumed), 0, False
        while character := (yield from self._character(call)):
            if character == "\\":
                yield from self._character(call)
            in_string ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if not depth and not in_string:
                break
            yield from self._consume_run(_IN_STRING if in_string else _IN_BRACKETS, call)
        return self._consumed_since(start)

    def _character(self, call: Call | None) -> Parsing[str]:
        while not self._unread and not self._ended:
            yield
        return self._advance(1, call)

    def _consume_run(self, run: re.Pattern[str], call: Call | None = None) -> Parsing[str]:
        """Consume and return the longest run of a class of characters."""
        start = len(self._consumed)
        while match := run.match(self._unread):
            self._advance(match.end(), call)
            if self._unread or self._ended:
                break
            yield
        return self._consumed_since(start)

    def _peek(self) -> Parsing[str]:
        """Consume whitespace, and return the next character without consuming it."""
        yield from self._consume_run(_SPACE)
        return self._unread[:1]

    def _accept(self, word: str) -> Parsing[bool]:
        """Consume `word` and the whitespace before it, or else nothing. Return whether it was there."""
        start = len(self._consumed)
        yield from self._consume_run(_SPACE)
        while not self._unread.startswith(word):
            if self._ended or not word.startswith(self._unread):
                self._rewind(start)
                return False
            yield
        self._advance(len(word))
        return True

    def _advance(self, count: int, call: Call | None = None) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        self._consumed.append(text)
        if call:
            self._emit("call", text, call)
        return text

    def _consumed_since(self, start: int) -> str:
        return "".join(self._consumed[start:])

    def _rewind(self, start: int) -> None:
        self._unread = self._consumed_since(start) + self._unread
        del self._consumed[start:]

    def _emit(self, kind: Kind, text: str, call: Call | None = None) -> None:
        if text and not (call and call.index and self._markup.one_call):
            self._parts.append(Part(kind, text, call))


def _decode_string(value: str) -> str | None:
    """Decode a JSON string. Return None for any other value."""
    try:
        return json.loads(value).encode().decode() if value.startswith('"') else None
    except ValueError:  # also half of a surrogate pair, which no reply could carry
        return None
