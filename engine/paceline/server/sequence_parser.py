"""Feeds a sequence's new text to its reply parser, and counts the tokens of its reasoning."""

from paceline.frontend.chat.events import Event
from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.frontend.output_processor import Sequence

TOKENS_AT_ONCE = 512  # about 2 ms of parsing


class SequenceParser:
    def __init__(self, sequence: Sequence, parser: ReplyParser) -> None:
        self.num_reasoning_tokens = 0
        self._sequence, self._parser = sequence, parser
        self._num_parsed_tokens = 0
        self._unread_events: list[Event] = []
        self._num_started_calls = self._num_ended_calls = 0
        self._may_reason = True
        self._parsed_end = False

    @property
    def has_cut_call(self) -> bool:
        """Whether some call lacks its end, as when a stop string falls within its arguments."""
        return self._num_ended_calls < self._num_started_calls

    @property
    def has_ready_calls(self) -> bool:
        """Whether there are calls, and the client can run them all."""
        return self._num_started_calls > 0 and not self.has_cut_call

    def parse_reasoning(self) -> bool:
        """Parse some more of the reasoning that opens a reply, and return whether more may be waiting.

        It is fed a token at a time, to be counted. All of a long one at once would stall other streams.
        """
        events: list[Event] = []
        end = min(self._num_parsed_tokens + TOKENS_AT_ONCE, len(self._sequence.texts))
        while self._may_reason and self._num_parsed_tokens < end:
            events += self._feed_until(self._num_parsed_tokens + 1)
        if self._may_reason and len(events) > 1:
            events = [Event("reasoning", "".join([event.text for event in events]))]
        self._unread_events += events
        return self._may_reason and end < len(self._sequence.texts)

    def new_events(self) -> list[Event]:
        """Return the events that the text since the last call settles."""
        while self.parse_reasoning():
            pass
        events, self._unread_events = self._unread_events, []
        sequence = self._sequence
        if self._num_parsed_tokens < len(sequence.texts):
            events += self._feed_until(len(sequence.texts))
        if sequence.finish_reason is not None and not self._parsed_end:  # an abort comes with no token
            events += self._feed(sequence.text_from(len(sequence.texts)), is_last=True)
        return events

    def _feed_until(self, end: int) -> list[Event]:
        sequence, start = self._sequence, self._num_parsed_tokens
        self._num_parsed_tokens = end
        is_last = sequence.finish_reason is not None and end == len(sequence.texts)
        return self._feed("".join(sequence.texts[start:end]), is_last)

    def _feed(self, text: str, is_last: bool) -> list[Event]:
        self._parsed_end = is_last
        events = self._parser.feed(text, is_last)
        for event in events:
            self._may_reason &= event.kind == "reasoning"
            if self._may_reason:
                self.num_reasoning_tokens = self._num_parsed_tokens
            self._num_started_calls += event.kind == "call_start"
            self._num_ended_calls += event.kind == "call_end"
        return events
