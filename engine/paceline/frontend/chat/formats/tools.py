"""The description of how a model writes its tool calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from paceline.frontend.chat.formats.arguments.base import ANY_OBJECT
from paceline.frontend.chat.formats.calls import CallShape, JsonCall
from paceline.frontend.chat.reader import ReplyReader, Tool
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.json_schema import Schema

_FIRST_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|.*")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """`start`, each call between `call_start` and `call_end` with `separator` between calls, and `end`.

    In all of these, a line break or a space at either end stands for any whitespace, or none.
    """

    name: str
    call: CallShape = field(default_factory=JsonCall)
    start: str = ""
    call_start: str = ""
    call_end: str = ""
    separator: str = "\n"
    end: str = ""
    marker_optional: bool = False  # calls that open the reply need no marker
    stop: tuple[str, ...] = ()  # tokens with which the model hands over to the tools

    @property
    def marker(self) -> str:
        """The tag that opens the calls."""
        match = _FIRST_TAG.match((self.start + self.call_start).lstrip())
        return match[0].rstrip() if match else ""

    @property
    def markup(self) -> tuple[str, ...]:
        return self.start, self.call_start, self.call_end, self.separator, self.end, *self.call.markup

    @property
    def _after_marker(self) -> str:
        return (self.start + self.call_start).lstrip().removeprefix(self.marker)

    def read(self, reader: ReplyReader, marked: bool) -> Parsing[bool]:
        """Read the calls after the marker, and return whether there were any. If not, the caller rewinds."""
        calls_before = complete_calls = reader.calls
        has_next = yield from reader.accept(self._after_marker)
        while has_next and (yield from self.call.read(reader, marked)):
            reader.end_call()
            complete_calls = reader.calls
            if not (yield from reader.accept(self.call_end)):
                yield from reader.ends_within(self.call_end)
            yield from reader.accept(self.separator)
            reader.commit()
            has_next = yield from reader.accept(self.call_start)
        if reader.calls == calls_before:
            return False
        if reader.calls > complete_calls:  # the last one broke off
            yield from reader.read_until([closer] if (closer := (self.end or self.call_end).strip()) else [])
        elif has_next and self.start and self.call_start:  # what followed the last one was none
            yield from reader.read_until([self.end.strip()] if self.end else [])
        else:
            reader.rewind(0)
            if not (yield from reader.accept(self.end)):
                yield from reader.ends_within(self.call_start, self.end)
        return True

    def grammar(
        self, builder: GrammarBuilder, tools: Iterable[Tool], several: bool, bare: bool = False
    ) -> str:
        """Match what follows the marker. With `bare`, that starts a reply which could also be free text."""
        opening = builder.markup(" " + self._after_marker.lstrip())
        call_end = builder.markup(self.call_end)
        call = calls_of(builder, tools, self.call.head, self.call.rest)
        first = f"{opening} {call}"
        if bare:

            def lazy_head(builder: GrammarBuilder, name: str) -> str:
                return builder.rule(f"{opening} {self.call.head(builder, name)}", "lazy")

            first = calls_of(builder, tools, lazy_head, self.call.rest)
        more = f"({builder.markup(self.separator + self.call_start)} {call} {call_end})*" if several else ""
        return builder.rule(f"{first} {call_end} {more} {builder.markup(self.end)}")

    def write(self, calls: Iterable[tuple[str, dict[str, Any], str]]) -> str:
        """Return calls as the model writes them, from each one's name, arguments and id."""
        written = (self.call_start + self.call.write(*call) + self.call_end for call in calls)
        text = self.start + self.separator.join(written) + self.end
        return text.removeprefix(self.marker) if self.marker_optional else text


def calls_of(
    builder: GrammarBuilder,
    tools: Iterable[Tool],
    head: Callable[[GrammarBuilder, str], str],
    rest: Callable[[GrammarBuilder, Schema], str],
) -> str:
    """Match one call to any of `tools`. Those that are not strict share one grammar for their arguments."""
    groups: dict[str | None, list[Tool]] = defaultdict(list)
    for tool in tools:
        groups[tool.schema_json if tool.strict else None].append(tool)
    return builder.one_of(
        f"{builder.one_of(head(builder, tool.name) for tool in group)} "
        + rest(builder, group[0].schema if group[0].strict else ANY_OBJECT)
        for group in groups.values()
    )
