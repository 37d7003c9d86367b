"""Splits a reply into reasoning, text and tool calls as it arrives: the reasoning and tool-call parser."""

from collections.abc import Collection

from paceline.frontend.chat.events import Event
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.reader import ReplyReader, ReplyRules

_CHUNK_CHARACTERS = 256  # long text is fed in chunks, so that the unread rest is cheap to copy


class ReplyParser:
    """Parses one reply incrementally."""

    def __init__(self, format: ChatFormat, rules: ReplyRules, earlier_ids: Collection[str] = ()) -> None:
        self._reader = ReplyReader(rules, earlier_ids)
        self._parsing = format.read(self._reader)

    def feed(self, text: str, last: bool) -> list[Event]:
        """Add text, and return the events that it settles. `last` says that the reply ends here."""
        reader = self._reader
        for start in range(0, len(text) or 1, _CHUNK_CHARACTERS):
            reader.unread += text[start : start + _CHUNK_CHARACTERS]
            reader.ended = last and start + _CHUNK_CHARACTERS >= len(text)
            next(self._parsing, None)
        events, reader.events = reader.events, []
        return events
