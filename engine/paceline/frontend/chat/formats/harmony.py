"""Harmony, the format of gpt-oss. A reply is a row of messages, each with a header that says what it is."""

import re
from dataclasses import dataclass
from functools import partial

from paceline.frontend.chat.events import EventKind
from paceline.frontend.chat.formats.calls import NamedCall
from paceline.frontend.chat.formats.reply import ChatFormat, ReasoningFormat
from paceline.frontend.chat.formats.tools import ToolFormat, calls_of
from paceline.frontend.chat.reader import ReplyReader, ReplyRules, Thought
from paceline.frontend.chat.scanner import Parsing
from paceline.frontend.structured_output.builder import GrammarBuilder
from paceline.frontend.structured_output.grammars import quoted
from paceline.frontend.structured_output.json_schema import Schema

_CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_START, _RECIPIENT = "<|start|>assistant", " to=functions."
_CLOSERS = (_END, "<|call|>", "<|return|>")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_FUNCTION_NAME = re.compile(r"to=functions\.(.+?)(?:\s+(?:json|code))?\s*(?:<\||$)")

_ANALYSIS = ReasoningFormat(name="openai_gptoss", start=f"{_CHANNEL}analysis{_MESSAGE}", end=_END)
_CALL = ToolFormat(
    name="openai",
    call_start=f"{_CHANNEL}commentary{_RECIPIENT}",
    call=NamedCall(after_name=f" {_CONSTRAIN}json{_MESSAGE}"),
    stop=_CLOSERS[1:],
)


@dataclass(frozen=True, kw_only=True)
class Harmony(ChatFormat):
    reasoning: ReasoningFormat | None = _ANALYSIS
    tools: tuple[ToolFormat, ...] = (_CALL,)

    def markup(self, rules: ReplyRules) -> tuple[str, ...]:
        return _CHANNEL, _CONSTRAIN, _MESSAGE, _START, *_CLOSERS

    def thought_after(self, prompt: str, prefilled: int) -> Thought:
        if not prefilled:
            return "optional"
        return "open" if prompt.rpartition(_CHANNEL)[2].startswith("analysis") else "closed"

    def read(self, reader: ReplyReader) -> Parsing[None]:
        seen: set[EventKind] = set()
        kind: EventKind | None = "reasoning" if reader.rules.thought == "open" else "text"
        if not reader.rules.continues and (yield from _at_header(reader)):
            kind = yield from _read_header(reader)
        while True:
            if kind:
                reader.emit(kind, "\n\n" if kind in seen else "")
                seen.add(kind)
            yield from reader.until(_CLOSERS, partial(reader.emit, kind) if kind else lambda _: None)
            reader.commit()
            if not (yield from reader.peek()):
                return
            kind = (yield from _read_header(reader)) if (yield from _at_header(reader)) else "text"

    def grammar(self, builder: GrammarBuilder, rules: ReplyRules) -> str:
        literal = builder.literal
        json_type = f'((" " | " "? {literal(_CONSTRAIN)}) "json")?'

        def header(channel: str, content_type: str = "") -> str:
            # In separate lexemes, as in the header of a call: the lexer cannot go back to a shorter one.
            return f'{literal(_CHANNEL)} "{channel}" {content_type} {literal(_MESSAGE)}'

        headers = [_CHANNEL, _MESSAGE, _START]
        # A header that was spelled out inside a text would start a call that no grammar holds.
        text_until = partial(builder.text_until, never=_MESSAGE if rules.tools else "")
        text = text_until({}, may_end=True, without=[*headers, _END])
        if rules.answer:
            text = builder.embed(rules.answer.grammars(builder.tokens))
        if rules.thought == "closed" and not rules.must_call:
            return text
        last = [] if rules.must_call else [f"{header('final', json_type)} {text}"]
        if rules.tools:
            last.append(f"{_calls(builder, rules, json_type)} {self._ending(builder)}")
        body = builder.one_of(last)
        if rules.is_free:
            preamble = text_until({_END: f"{literal(_START)} {body}"}, may_end=True, without=headers)
            body = builder.one_of([body, f"{header('commentary')} {preamble}"])
        if rules.thought == "closed":
            return f"{literal(_END + _START)} {body}"
        thought = text_until(
            {_END: f"{literal(_START)} {body}"}, without=headers, max_tokens=rules.thinking_budget
        )
        return thought if rules.thought == "open" else f"{header('analysis')} {thought} | {body}"


def _calls(builder: GrammarBuilder, rules: ReplyRules, json_type: str) -> str:
    """Match a call. The template names the recipient before the channel, and the model usually after it."""
    channel = f'{builder.literal(_CHANNEL)} ("commentary" | "analysis")'

    def head(builder: GrammarBuilder, name: str) -> str:
        recipient = quoted(_RECIPIENT + name)
        return f"{recipient} {channel} | {channel} {recipient}"

    def rest(builder: GrammarBuilder, schema: Schema) -> str:
        return f"{json_type} {builder.literal(_MESSAGE)} {NamedCall().rest(builder, schema)}"

    return calls_of(builder, rules.tools, head, rest)


def _at_header(reader: ReplyReader) -> Parsing[bool]:
    start = reader.position()
    for opener in (_CHANNEL, _START, " to="):
        if (yield from reader.accept(opener)):
            reader.rewind(start)
            return True
    return bool(reader.unread.strip()) and (yield from reader.ends_within(_CHANNEL, _START))


def _read_header(reader: ReplyReader) -> Parsing[EventKind | None]:
    """Return what the message's body is. For a call, read its arguments too, and return None."""
    header, marker = yield from reader.read_until([_MESSAGE])
    if not marker:
        return None
    function = _FUNCTION_NAME.search(header)
    if function and reader.rules.tools and (yield from reader.peek()) in ("{", ""):
        reader.start_call(function[1], _CALL.call.ids.choose(reader, function[1]))
        if (yield from reader.json_value(reader.emit_arguments)):
            reader.end_call()
        return None
    channel = _CHANNEL_NAME.search(header)
    return "reasoning" if channel and channel[1] == "analysis" else "text"


HARMONY = Harmony()
