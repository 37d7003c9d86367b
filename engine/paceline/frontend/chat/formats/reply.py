"""The format of a whole reply: reasoning, then text and tool calls."""

import re
from dataclasses import dataclass

from paceline.frontend.chat.formats.tools import ToolFormat
from paceline.frontend.chat.reader import ReplyReader, ReplyRules, Thought
from paceline.frontend.chat.scanner import SPACE, Parsing
from paceline.frontend.structured_output.builder import SPACE as OPTIONAL_SPACE
from paceline.frontend.structured_output.builder import GrammarBuilder

_NEWLINES = re.compile(r"\n*")
_PROMPT_TAIL = 64  # characters that hold any marker, with the whitespace that a template puts after it


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Reasoning between `start` and `end`, which opens the reply."""

    name: str
    start: str
    end: str
    # The model reasons unless it is told not to, and may leave out `start`.
    start_optional: bool = False
    # Tags that the model may put around the text after its reasoning.
    text_start: str = ""
    text_end: str = ""


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How one model writes its replies."""

    reasoning: ReasoningFormat | None = None
    tools: tuple[ToolFormat, ...] = ()  # the spellings that it may use, with the usual one first
    tolerated: tuple[ToolFormat, ...] = ()  # others with the same markers, which only the parser takes

    def describe(self) -> str:
        tools = self.tools[0].name if self.tools else "none"
        return f"tool calls: {tools}, reasoning: {self.reasoning.name if self.reasoning else 'none'}"

    @property
    def stop(self) -> tuple[str, ...]:
        return self.tools[0].stop if self.tools else ()

    def markup(self, rules: ReplyRules) -> tuple[str, ...]:
        """Return the fixed text that the parser looks for. With none, a reply is plain text."""
        found = [text for each in self.tools + self.tolerated if rules.tools for text in each.markup]
        if reasoning := self.reasoning:
            found += [reasoning.start, reasoning.end, reasoning.text_start, reasoning.text_end]
        return tuple(found)

    def thought_after(self, prompt: str, prefilled: int) -> Thought:
        """Return where `prompt` leaves the model. Its last `prefilled` characters are the reply's start."""
        if not self.reasoning:
            return "closed"
        start, end = self.reasoning.start.strip(), self.reasoning.end.strip()
        tail = prompt[-prefilled - _PROMPT_TAIL :].rstrip()
        if prefilled:
            return "open" if tail.rfind(start) > tail.rfind(end) else "closed"
        return "open" if tail.endswith(start) else "closed" if tail.endswith(end) else "optional"

    def read(self, reader: ReplyReader) -> Parsing[None]:
        tools = self.tools + self.tolerated if reader.rules.tools else ()
        dropped = list(self.stop) if tools else []
        if (reasoning := self.reasoning) and (yield from self._starts_thought(reader, reasoning, tools)):
            yield from reader.run(SPACE)
            yield from self._read_thought(reader, reasoning, tools)
            if reader.calls:
                dropped.append(reasoning.end)
            elif reasoning.text_start and (yield from reader.accept(reasoning.text_start)):
                dropped.append(reasoning.text_end)
            yield from reader.run(_NEWLINES if reader.rules.answer else SPACE)
        if not reader.calls and (bare := tuple(each for each in tools if each.marker_optional)):
            reader.emit("text", (yield from self._read_calls(reader, bare, marker="")) or "")
        markers = [each.marker for each in tools if each.marker]
        if reader.rules.answer and not reader.calls:
            # Calls can only come in place of the answer, which is free to quote a marker.
            for marker in markers:
                if (yield from reader.accept(marker)):
                    reader.emit("text", (yield from self._read_calls(reader, tools, marker)) or "")
                    break
            if not reader.calls:
                markers = dropped = []
        while marker := (yield from reader.emit_until("text", markers + dropped)):
            if marker.lstrip() in dropped:
                yield from reader.run(SPACE)
            else:
                reader.emit("text", (yield from self._read_calls(reader, tools, marker)) or "")

    def _starts_thought(
        self, reader: ReplyReader, reasoning: ReasoningFormat, tools: tuple[ToolFormat, ...]
    ) -> Parsing[bool]:
        rules = reader.rules
        if (yield from reader.accept(reasoning.start)) or rules.thought == "open":
            return True
        if rules.thought != "expected" or not rules.is_free:
            return False
        # A closing tag shows that all before it was a thought.
        markers = [reasoning.end, reasoning.start.strip(), *(each.marker for each in tools if each.marker)]
        _, marker = yield from reader.read_until(markers)
        reader.rewind(0)
        return marker == reasoning.end

    def _read_thought(
        self, reader: ReplyReader, reasoning: ReasoningFormat, tools: tuple[ToolFormat, ...]
    ) -> Parsing[None]:
        """Read up to the closing tag, or through a call, which also ends the thought."""
        markers = [reasoning.end, *(each.marker for each in tools if each.marker)]
        endings = "", reasoning.end  # the first is the end of the text
        while (marker := (yield from reader.emit_until("reasoning", markers))).lstrip() not in endings:
            if (text := (yield from self._read_calls(reader, tools, marker))) is None:
                return
            reader.emit("reasoning", text)

    def _read_calls(
        self, reader: ReplyReader, tools: tuple[ToolFormat, ...], marker: str
    ) -> Parsing[str | None]:
        """Read the calls after `marker`. If there are none, return the consumed text, marker included."""
        reader.commit()
        for each in tools:
            if marker and each.marker != marker.lstrip():
                continue
            if (yield from each.read(reader, marked=bool(marker))):
                yield from reader.run(SPACE)
                return None
            # Give up a JSON object whole: reading it again from each marker inside it would be quadratic.
            if marker and "{" in (tried := reader.consumed_since(0)):
                return marker + tried
            reader.rewind(0)
        return marker

    def grammar(self, builder: GrammarBuilder, rules: ReplyRules) -> str:
        calls = self._calls_by_marker(builder, rules)
        body = (
            self._free_content(builder, rules, calls)
            if rules.is_free
            else self._constrained_content(builder, rules, calls)
        )
        reasoning = self.reasoning
        if not reasoning or (rules.thought == "closed" and not rules.is_free):
            return body
        gap = "" if rules.is_free else r"/\n{1,2}/?"
        thought = builder.text_until(
            {reasoning.end: f"{gap} {body}"} | {marker: then for marker, then in calls.items() if marker},
            may_end=rules.is_free and rules.thinking_budget is None,
            max_tokens=rules.thinking_budget,
        )
        if rules.thought == "open":
            return thought
        start = reasoning.start.strip()
        return f"{builder.opener(start) if rules.is_free else builder.literal(start)} {thought} | {body}"

    def _calls_by_marker(self, builder: GrammarBuilder, rules: ReplyRules) -> dict[str, str]:
        """Return, for each marker, what may follow it up to the end of the reply."""
        if not rules.tools:
            return {}
        text = builder.reserve()
        found: dict[str, list[str]] = {}
        for each in self.tools[:1] if rules.must_call else self.tools:
            # With no closing tag, free text could not be told from one more call.
            goes_on = rules.is_free and not rules.one_call and bool(each.end or not each.start)
            several = not rules.one_call and bool(each.start or not goes_on)
            calls = each.grammar(builder, rules.tools, several)
            found.setdefault(each.marker, []).append(f"{calls} {text if goes_on else self._ending(builder)}")
        exits = {marker: builder.one_of(alternatives) for marker, alternatives in found.items()}
        builder.define(
            text, builder.text_until({marker: exits[marker] for marker in exits if marker}, may_end=True)
        )
        return exits

    def _free_content(self, builder: GrammarBuilder, rules: ReplyRules, calls: dict[str, str]) -> str:
        without = [self.reasoning.start] if self.reasoning else []
        exits = {marker: then for marker, then in calls.items() if marker}
        bare = [
            f"{each.grammar(builder, rules.tools, not rules.one_call, bare=True)} {self._ending(builder)}"
            for each in self.tools
            if rules.tools and each.marker_optional
        ]
        return builder.one_of([builder.text_until(exits, may_end=True, without=without), *bare])

    def _constrained_content(self, builder: GrammarBuilder, rules: ReplyRules, calls: dict[str, str]) -> str:
        """Match calls with nothing before them, or else the answer."""
        found = [f"{builder.literal(marker)} {then}" for marker, then in calls.items()]
        found += [calls[each.marker] for each in self.tools if each.marker_optional and each.marker in calls]
        if rules.answer and not rules.must_call:
            found.append(builder.embed(rules.answer.grammars(builder.tokens)))
        return builder.one_of(found)

    def _ending(self, builder: GrammarBuilder) -> str:
        """Match what may stand between the last call and the end of the sequence."""
        stops = [builder.literal(stop) for stop in self.stop if not builder.is_end_of_sequence(stop)]
        return f"{OPTIONAL_SPACE} {builder.one_of(stops)}?" if stops else OPTIONAL_SPACE
