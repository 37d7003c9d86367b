"""What a format needs to read one reply: the request's rules, a scanner, and somewhere to put events."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from paceline.frontend.chat.events import Call, Event, EventKind
from paceline.frontend.chat.scanner import Parsing, Scanner
from paceline.frontend.structured_output.constraints import Constraint
from paceline.frontend.structured_output.json_schema import Schema

# Where the prompt leaves the model: inside its reasoning, about to start it, free to start it, or past it.
# An "expected" thought needs no opening tag, so text is held back until a tag or the end shows what it is.
Thought = Literal["open", "expected", "optional", "closed"]


class Tool(NamedTuple):
    name: str
    schema_json: str
    strict: bool  # the arguments are held to the schema

    @property
    def schema(self) -> Schema:
        return msgspec.json.decode(self.schema_json)


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """What the replies to one request may hold. With a format, this makes both a parser and a grammar."""

    thought: Thought = "optional"
    thinking_budget: int | None = None
    continues: bool = False  # the prompt ends inside the assistant's message
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    one_call: bool = False
    answer: Constraint | None = None  # for the text

    @property
    def is_free(self) -> bool:
        """Whether the model may write any text."""
        return not self.must_call and self.answer is None


class ReplyReader(Scanner):
    def __init__(self, rules: ReplyRules, earlier_ids: Collection[str]) -> None:
        """`earlier_ids` are the ids of the conversation's calls so far."""
        super().__init__()
        self.rules = rules
        self.events: list[Event] = []
        self.calls = 0
        self._earlier_ids = earlier_ids
        self._own_ids: set[str] = set()
        self._call: Call | None = None  # the open call, unless it is being dropped

    def emit(self, kind: EventKind, text: str) -> None:
        if not text:
            return
        if self.events and self.events[-1].kind == kind:
            self.events[-1].text += text
        else:
            self.events.append(Event(kind, text, self._call if kind == "arguments" else None))

    def emit_until(self, kind: EventKind, markers: Collection[str]) -> Parsing[str]:
        """Emit text up to a marker. Return the marker with the whitespace before it, or "" at the end."""
        space: list[str] = []

        def emit_but_trailing_space(text: str) -> None:
            if shown := text.rstrip() if markers else text:
                self.emit(kind, "".join(space) + shown)
                space.clear()
            space.append(text[len(shown) :])

        if marker := (yield from self.until(markers, emit_but_trailing_space)):
            return "".join(space) + marker
        self.emit(kind, "".join(space))
        return ""

    def read_name(self) -> Parsing[str]:
        """Consume a tool's name, which may hold any character that a listed name does."""
        listed = re.escape("".join(sorted(set("".join(tool.name for tool in self.rules.tools)))))
        yield from self.peek()
        return (yield from self.run(re.compile(rf"[\w.\-{listed}]*"))).rstrip()

    def find_tool(self, name: str | None) -> Tool | None:
        return next((tool for tool in self.rules.tools if tool.name == name), None)

    @property
    def calls_in_conversation(self) -> int:
        return len(self._earlier_ids) + self.calls

    def is_new_id(self, id: str) -> bool:
        return id not in self._earlier_ids and id not in self._own_ids

    def start_call(self, name: str, id: str) -> None:
        self._call = None if self.calls and self.rules.one_call else Call(self.calls, id, name)
        self._own_ids.add(id)
        self.calls += 1
        if self._call:
            self.events.append(Event("call_start", call=self._call))

    def emit_arguments(self, text: str) -> None:
        if self._call:
            self.emit("arguments", text)

    def emit_string_characters(self, text: str) -> None:
        """Emit more of a JSON string whose opening quote has been emitted."""
        self.emit_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def emit_string_until(self, markers: Collection[str]) -> Parsing[bool]:
        """Emit the text before a marker as a JSON string. Return whether the marker was reached."""
        self.emit_arguments('"')
        if closed := bool((yield from self.until(markers, self.emit_string_characters))):
            self.emit_arguments('"')
        return closed

    def emit_key(self, key: str, is_first: bool) -> None:
        self.emit_arguments(f"{'' if is_first else ', '}{json.dumps(key, ensure_ascii=False)}: ")

    def end_call(self) -> None:
        if self._call:
            self.events.append(Event("call_end", call=self._call))
        self._call = None
