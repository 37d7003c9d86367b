"""A reply whose output is a list of items: runs of reasoning, runs of text, and tool calls.

Both OpenAI's Responses and Anthropic's Messages have this shape, and stream it as named events.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.json import encode

from paceline.frontend.chat.events import Call, Event
from paceline.frontend.chat.turn import Turn
from paceline.frontend.output_processor import Sequence
from paceline.server.openai.reply import StreamableReply
from paceline.server.openai.schemas import Json
from paceline.server.sequence_parser import SequenceParser


@dataclass
class Item:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ItemsReply(StreamableReply):
    """Parses one sequence into items, and tells its subclass as each opens, grows and closes."""

    def __init__(self, turn: Turn, *, streaming: bool, with_reasoning: bool) -> None:
        self.sequences = turn.sequences
        (self.sequence,), (parser,) = turn.sequences, turn.parsers
        self.parser = SequenceParser(self.sequence, parser)
        self.parsers = (self.parser,)
        self.streaming = streaming
        self.items: list[Item] = []
        self._with_reasoning = with_reasoning
        self._started = False
        self._open_item: Item | None = None
        self._unsent_events: list[bytes] = []

    def on_start(self) -> None:
        """The first token has come, so the number of cached tokens is known."""

    @abstractmethod
    def on_open(self, item: Item) -> None: ...

    @abstractmethod
    def on_text(self, item: Item, text: str) -> None: ...

    @abstractmethod
    def on_close(self, item: Item, *, was_cut: bool) -> None: ...

    @abstractmethod
    def on_finish(self) -> Json:
        """The sequence has ended and its items are closed. Return the whole response."""

    def add_event(self, name: str, /, **fields: Any) -> None:
        if self.streaming:
            self._unsent_events.append(
                b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))
            )

    def take_events(self) -> bytes:
        events, self._unsent_events = self._unsent_events, []
        return b"".join(events)

    def events(self, sequence: Sequence) -> bytes:
        self._parse_new_tokens()
        return self.take_events()

    def last_events(self) -> bytes:
        self.response_body()
        return self.take_events()

    def response_body(self) -> Json:
        self._parse_new_tokens()
        self._close_item(was_cut=self._is_in_call or self.sequence.finish_reason != "stop")
        return self.on_finish()

    @property
    def _is_in_call(self) -> bool:
        return bool(self._open_item and self._open_item.call)

    def _parse_new_tokens(self) -> None:
        if not self._started:
            self._started = True
            self.on_start()
        for event in self.parser.new_events():
            if event.kind != "reasoning" or self._with_reasoning:
                self._apply(event)

    def _apply(self, event: Event) -> None:
        if event.kind == "call_end":
            self._close_item()
            return
        kind = event.kind if event.kind in ("reasoning", "text") else "call"
        item = self._open_item
        if not item or (item.kind, item.call) != (kind, event.call):
            self._close_item(was_cut=self._is_in_call)
            item = self._open_item = Item(len(self.items), kind, event.call)
            self.items.append(item)
            self.on_open(item)
        if event.text:
            item.pieces.append(event.text)
            self.on_text(item, event.text)

    def _close_item(self, was_cut: bool = False) -> None:
        if item := self._open_item:
            self._open_item = None
            self.on_close(item, was_cut=was_cut)
