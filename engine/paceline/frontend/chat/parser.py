"""Splits a reply into reasoning, content and tool calls as its text arrives.

The grammar is written as generators, which yield when they need more text. So it reads like a parser of whole
replies, and gives the same result wherever the text was cut.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from itertools import groupby
from secrets import token_hex
from typing import Literal, TypeVar

from paceline.frontend.chat.formats import NAME_END, ReasoningFormat, ToolFormat
from paceline.frontend.markers import split_at_marker

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Kind = Literal["reasoning", "content", "call"]

_PIECE = 256  # characters. Long text is read in pieces, so that what is left of it is cheap to copy
_SPACE = re.compile(r"\s*")
_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_NAME = re.compile(r"[\w.-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_BRACKETS = re.compile(r'[^"\[\]{}]*')


@dataclass(frozen=True)
class Call:
    index: int
    id: str
    name: str


@dataclass
class Part:
    """More of the reasoning, of the content, or of one call's arguments."""

    kind: Kind
    text: str
    call: Call | None = None


@dataclass(frozen=True)
class Markup:
    """What to look for in the replies to one request."""

    reasoning: ReasoningFormat | None = None
    starts_reasoning: bool = False  # the prompt has already opened it
    tools: ToolFormat | None = None
    tool_names: Collection[str] = ()
    one_call: bool = False

    @property
    def markers(self) -> list[str]:
        thinking = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        return thinking + ([self.tools.start, self.tools.end, NAME_END] if self.tools else [])


class ReplyParser:
    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self._markup = markup
        self._text, self._ended = "", False  # what has come and is not yet read
        self._read: list[str] = []  # what has been read as markup, and may turn out to be none
        self._found: list[tuple[Kind, Call | None, str]] = []
        self._steps = self._reply()

    def feed(self, text: str, last: bool) -> list[Part]:
        for start in range(0, len(text) or 1, _PIECE):
            self._text += text[start : start + _PIECE]
            self._ended = last and start + _PIECE >= len(text)
            next(self._steps, None)
        found, self._found = self._found, []
        runs = groupby(found, lambda each: each[:2])
        return [Part(kind, "".join([each[2] for each in run]), call) for (kind, call), run in runs]

    def _reply(self) -> Reading[None]:
        reasoning, tools = self._markup.reasoning, self._markup.tools
        if reasoning and ((yield from self._take(reasoning.start)) or self._markup.starts_reasoning):
            yield from self._skip(_SPACE)
            yield from self._copy("reasoning", [reasoning.end])
            yield from self._skip(_SPACE)
        if tools and tools.unmarked:
            yield from self._calls(tools, marker="")
        while marker := (yield from self._copy("content", [tools.start] if tools else [])):
            assert tools
            yield from self._calls(tools, marker)

    def _copy(self, kind: Kind, markers: list[str]) -> Reading[str]:
        """Pass text on until a marker. Returns that with the space before it, or nothing at the end."""
        space: list[str] = []
        while True:
            before, marker, self._text = split_at_marker(self._text, markers)
            if self._ended and not marker:
                self._emit(kind, "".join(space) + before + self._text)
                self._text = ""
                return ""
            if shown := before.rstrip() if markers else before:
                self._emit(kind, "".join(space) + shown)
                space.clear()
            space.append(before[len(shown) :])
            if marker:
                return "".join(space) + marker
            yield

    def _calls(self, tools: ToolFormat, marker: str) -> Reading[None]:
        """Read a run of calls. What turns out to be none is content, and so is a marker with no call."""
        self._read.clear()
        before = self.calls
        listed = yield from self._take("[")
        while (yield from self._call(tools, marked=bool(marker))):
            yield from self._skip(_BETWEEN_CALLS)
            self._read.clear()
        if self.calls == before:
            self._emit("content", marker)
        if "{" in (tried := self._since(0)):  # read once, however many markers the object holds
            return self._emit("content", tried)
        self._rewind(0)
        if self.calls > before:
            for closer in filter(None, ["]" * listed, tools.end]):
                if not (yield from self._take(closer)) and closer.startswith(self._text.lstrip()):
                    self._text = ""  # the reply ended inside it
            yield from self._skip(_SPACE)
        return None

    def _call(self, tools: ToolFormat, marked: bool) -> Reading[bool]:
        if (yield from self._take("{")):
            return (yield from self._call_object(tools, marked))
        if not (marked and tools.name_first):
            return False
        yield from self._skip(_SPACE)
        name = yield from self._skip(_NAME)
        yield from self._take(NAME_END)
        if not name or (yield from self._peek()) != "{":
            return False
        yield from self._value(self._open(tools, name))
        return True

    def _call_object(self, tools: ToolFormat, marked: bool) -> Reading[bool]:
        name, arguments, call = None, None, None
        while (yield from self._peek()) == '"':
            key = _string((yield from self._value(None)))
            yield from self._take(":")
            if key in ("arguments", "parameters") and arguments is None:
                if name and (yield from self._peek()) == "{":
                    call = self._open(tools, name)
                arguments = yield from self._value(call)
            else:
                value = yield from self._value(None)
                # With no marker, only a tool's name tells a call from other JSON.
                if key == "name" and not call and (marked or _string(value) in self._markup.tool_names):
                    name = _string(value)
            if not (yield from self._take(",")):
                break
        closed = yield from self._take("}")
        if name and closed and not call:  # the arguments came first, as a string, or not at all
            call = self._open(tools, name)
            given = arguments if arguments and arguments not in ("null", '""') else "{}"
            self._emit("call", _string(given) or given, call)
        return call is not None

    def _open(self, tools: ToolFormat, name: str) -> Call:
        call = Call(self.calls, tools.id_prefix + token_hex(tools.id_length)[: tools.id_length], name)
        self.calls += 1
        return call

    def _value(self, call: Call | None) -> Reading[str]:
        """Read one JSON value, passing it on as it comes if it is a call's arguments."""
        first = yield from self._peek()
        if first not in ("{", "[", '"'):
            return (yield from self._skip(_SCALAR))
        start, depth, in_string = len(self._read), 0, False
        while letter := (yield from self._letter(call)):
            if letter == "\\":
                yield from self._letter(call)
            in_string ^= letter == '"'
            depth += (letter in "{[") - (letter in "}]")
            if not depth and not in_string:
                break
            yield from self._skip(_IN_STRING if in_string else _IN_BRACKETS, call)
        return self._since(start)

    def _letter(self, call: Call | None) -> Reading[str]:
        while not self._text and not self._ended:
            yield
        return self._advance(1, call)

    def _skip(self, run: re.Pattern[str], call: Call | None = None) -> Reading[str]:
        """Read the longest run of some class of characters."""
        start = len(self._read)
        while match := run.match(self._text):
            self._advance(match.end(), call)
            if self._text or self._ended:
                break
            yield
        return self._since(start)

    def _peek(self) -> Reading[str]:
        yield from self._skip(_SPACE)
        return self._text[:1]

    def _take(self, word: str) -> Reading[bool]:
        """Read `word` and the space before it, or else nothing."""
        start = len(self._read)
        yield from self._skip(_SPACE)
        while not self._text.startswith(word):
            if self._ended or not word.startswith(self._text):
                self._rewind(start)
                return False
            yield
        self._advance(len(word))
        return True

    def _advance(self, count: int, call: Call | None = None) -> str:
        text, self._text = self._text[:count], self._text[count:]
        self._read.append(text)
        if call:
            self._emit("call", text, call)
        return text

    def _since(self, start: int) -> str:
        return "".join(self._read[start:])

    def _rewind(self, start: int) -> None:
        self._text = self._since(start) + self._text
        del self._read[start:]

    def _emit(self, kind: Kind, text: str, call: Call | None = None) -> None:
        if text and not (call and call.index and self._markup.one_call):
            self._found.append((kind, call, text))


def _string(value: str) -> str | None:
    """What a JSON string holds. None for any other value."""
    try:
        return json.loads(value).encode().decode() if value.startswith('"') else None
    except ValueError:  # also half of a surrogate pair, which no reply could carry
        return None
