"""Reads text that arrives in pieces, for a recursive-descent parser.

The methods are generators, which yield when they need more text. So a parser's result is the same wherever
the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from paceline.frontend.markers import markup_pieces, split_at_marker

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # yields to wait for text, and returns a Result
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")
SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_BRACKETS = re.compile(r'[^"\[\]{}]*')


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False  # no more text will come
        self._consumed: list[str] = []  # kept until `commit`, in case it has to be read again

    def position(self) -> int:
        return len(self._consumed)

    def consumed_since(self, position: int) -> str:
        return "".join(self._consumed[position:])

    def rewind(self, position: int) -> None:
        self.unread = self.consumed_since(position) + self.unread
        del self._consumed[position:]

    def commit(self) -> None:
        """Forget what has been consumed. The position is 0 again."""
        self._consumed.clear()

    def advance(self, count: int, sink: Sink | None = None) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self._consumed.append(text)
        if sink:
            sink(text)
        return text

    def character(self, sink: Sink | None = None) -> Parsing[str]:
        """Consume and return one character, or "" at the end."""
        while not self.unread and not self.ended:
            yield
        return self.advance(1, sink)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Parsing[str]:
        """Consume and return the longest run of a class of characters."""
        start = self.position()
        while match := characters.match(self.unread):
            self.advance(match.end(), sink)
            if self.unread or self.ended:
                break
            yield
        return self.consumed_since(start)

    def peek(self) -> Parsing[str]:
        """Consume whitespace, and return the next character without consuming it."""
        yield from self.run(SPACE)
        return self.unread[:1]

    def exactly(self, word: str) -> Parsing[bool]:
        """Consume `word` if it comes next, and return whether it did."""
        while not self.unread.startswith(word):
            if self.ended or not word.startswith(self.unread):
                return False
            yield
        self.advance(len(word))
        return True

    def accept(self, markup: str) -> Parsing[bool]:
        """Consume `markup`, and the whitespace before its pieces, or else nothing. Return which."""
        start = self.position()
        for piece in filter(None, markup_pieces(markup)):
            yield from self.run(SPACE)
            if not (yield from self.exactly(piece)):
                self.rewind(start)
                return False
        return True

    def ends_within(self, *markups: str) -> Parsing[bool]:
        """Return whether the text ends before one of `markups` is complete. If so, consume the rest."""
        start = self.position()
        for markup in markups:
            for piece in filter(None, markup_pieces(markup)):
                yield from self.run(SPACE)
                if not (yield from self.exactly(piece)):
                    if self.ended and piece.startswith(self.unread):
                        self.advance(len(self.unread))
                        return True
                    break
            self.rewind(start)
        return False

    def until(self, markers: Collection[str], sink: Sink) -> Parsing[str]:
        """Pass the text before the first marker to `sink`. Return that marker, or "" at the end.

        What this consumes cannot be rewound.
        """
        while True:
            before, marker, self.unread = split_at_marker(self.unread, markers)
            if self.ended and not marker:
                before, self.unread = before + self.unread, ""
            if before:
                sink(before)
            if marker or self.ended:
                return marker or ""
            yield

    def read_until(self, markers: Collection[str]) -> Parsing[tuple[str, str]]:
        """Consume and return the text before the first marker, and that marker or "" at the end."""
        start = self.position()
        marker = yield from self.until(markers, self._consumed.append)
        text = self.consumed_since(start)
        self._consumed.append(marker)
        return text, marker

    def json_value(self, sink: Sink | None = None) -> Parsing[str | None]:
        """Consume one JSON value and return its text, or None if the text ends inside it."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            return (yield from self.run(SCALAR))
        start, depth, in_string = self.position(), 0, False
        while character := (yield from self.character(sink)):
            if character == "\\":
                yield from self.character(sink)
            in_string ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if not depth and not in_string:
                return self.consumed_since(start)
            yield from self.run(_IN_STRING if in_string else _IN_BRACKETS, sink)
        return None
