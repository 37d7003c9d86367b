"""Feeds a sequence's new text to its reply parser, and counts the tokens of its reasoning."""

from paceline.frontend.chat.events import Event
from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.frontend.output_processor import Sequence


class SequenceParser:
    def __init__(self, sequence: Sequence, parser: ReplyParser) -> None:
        self.num_reasoning_tokens = 0
        self._sequence, self._parser = sequence, parser
        self._num_parsed_tokens = 0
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

    def new_events(self) -> list[Event]:
        """Return the events that the text since the last call settles."""
        sequence, events = self._sequence, []
        num_tokens, has_ended = len(sequence.texts), sequence.finish_reason is not None
        while (start := self._num_parsed_tokens) < num_tokens:
            # Reasoning opens a reply. It is fed a token at a time to be counted, and the rest at once.
            end = self._num_parsed_tokens = start + 1 if self._may_reason else num_tokens
            events += self._feed("".join(sequence.texts[start:end]), has_ended and end == num_tokens)
        if has_ended and not self._parsed_end:  # an abort comes with no token
            events += self._feed(sequence.text_from(num_tokens), is_last=True)
        return events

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
