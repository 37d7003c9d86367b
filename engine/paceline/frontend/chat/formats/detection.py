"""Finds a checkpoint's format: the one whose parser reads back what the chat template writes."""

import json
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from paceline.config import ConfigError
from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.formats import catalog, response_template
from paceline.frontend.chat.formats.calls import JsonCall, NamedCall
from paceline.frontend.chat.formats.harmony import HARMONY
from paceline.frontend.chat.formats.reply import ChatFormat, ReasoningFormat
from paceline.frontend.chat.formats.tools import ToolFormat
from paceline.frontend.chat.reader import ReplyRules, Tool
from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.frontend.chat.traits import PROBE_CALLS, PROBE_SCHEMA, Samples

log = logging.getLogger("paceline")
Format = TypeVar("Format", ToolFormat, ReasoningFormat)

_PROBE_RULES = ReplyRules(tools=tuple(Tool(name, json.dumps(PROBE_SCHEMA), False) for name, _ in PROBE_CALLS))
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


@dataclass(frozen=True, kw_only=True)
class FormatSources:
    """What decides the format besides the chat template."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    response_template: dict[str, Any] | None = None
    added_tokens: Collection[str] = ()


def find_format(samples: Samples, sources: FormatSources) -> ChatFormat:
    """Choose by the names that the user gave, then by the `response_template`, then by the chat template."""
    assert HARMONY.reasoning
    tools = _named(
        [*catalog.tool_formats(), *HARMONY.tools], catalog.TOOL_ALIASES, sources, "tool_call_parser"
    )
    reasoning = _named(
        [*catalog.reasoning_formats(), HARMONY.reasoning],
        catalog.REASONING_ALIASES,
        sources,
        "reasoning_parser",
    )
    if HARMONY.tools[0] in tools or HARMONY.reasoning in reasoning or (not tools and _is_harmony(samples)):
        return HARMONY
    if tools:
        found = _read_back(tools, samples) or ChatFormat(tools=tuple(tools))
    else:
        found = _find_tools(samples, _declared(response_template.tool_format, sources), sources.added_tokens)
    if reasoning:
        named = _shown_reasoning(reasoning, samples) or reasoning[-1]
        # As in vLLM, whoever names this parser says that the model's replies start with reasoning.
        return replace(
            found, reasoning=replace(named, start_optional=True) if named.name == "qwen3" else named
        )
    declared = _declared(response_template.reasoning_format, sources)
    return replace(found, reasoning=declared or _find_reasoning(samples, found))


def _named(
    known: list[Format], aliases: dict[str, str], sources: FormatSources, setting: str
) -> list[Format]:
    if not (name := getattr(sources, setting)):
        return []
    for spelling in (name, aliases.get(name)):
        if found := [each for each in known if each.name == spelling]:
            return found
    names = ", ".join(sorted({each.name for each in known} | aliases.keys()))
    raise ConfigError(f"{setting} must be one of {names}, not {name}. Leave it out to have it found")


def _declared(translate: Callable[[dict[str, Any]], Format | None], sources: FormatSources) -> Format | None:
    try:
        return translate(sources.response_template) if sources.response_template else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # it is JSON of any shape
        log.warning("The chat template stands in for part of the tokenizer's response_template: %s", error)
        return None


def _is_harmony(samples: Samples) -> bool:
    return _reads_calls(HARMONY, samples) or "<|channel|>final<|message|>" in samples.text_turn


def _find_tools(samples: Samples, declared: ToolFormat | None, added_tokens: Collection[str]) -> ChatFormat:
    known = catalog.tool_formats()
    if declared:
        # A built-in format with the same tags knows more than a response_template can say, such as its ids.
        alike = [each for each in known if each.marker == declared.marker]
        return _read_back(alike, samples) or ChatFormat(tools=(declared,))
    if samples.calls:
        return _read_back(known, samples) or _read_back(_learn(samples), samples) or ChatFormat()
    # The template cannot write calls. Its instructions may name their marker, or else the tokenizer has it.
    for place in (samples.tool_prompt, added_tokens) if samples.tool_prompt else ():
        if named := [each for each in known if each.marker in place]:
            if len({each.marker for each in named}) == 1:
                named.sort(key=lambda each: -sum(_tags_in(text, place) for text in each.markup))
            return ChatFormat(tools=tuple(each for each in known if each.name == _likeliest(named).name))
    return ChatFormat()


def _tags_in(markup: str, place: Collection[str]) -> int:
    return sum(tag in place for tag in _TAG.findall(markup))


def _likeliest(formats: list[ToolFormat]) -> ToolFormat:
    """Many families share `<tool_call>`, so any other marker says more."""
    return next((each for each in formats if each.marker != "<tool_call>"), formats[0])


def _read_back(candidates: list[ToolFormat], samples: Samples) -> ChatFormat | None:
    for each in candidates:
        if _reads_calls(ChatFormat(tools=(each,)), samples):
            family = (other for other in candidates if (other.name, other.marker) == (each.name, each.marker))
            return ChatFormat(tools=(each,), tolerated=tuple(other for other in family if other != each))
    return None


def _reads_calls(candidate: ChatFormat, samples: Samples) -> bool:
    message = as_message(ReplyParser(candidate, _PROBE_RULES).feed(samples.calls_turn, last=True))
    functions = [call["function"] for call in message.get("tool_calls", [])]
    try:
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    except ValueError:
        return False
    return bool(calls) and calls == PROBE_CALLS[: samples.calls]


def _learn(samples: Samples) -> list[ToolFormat]:
    """Describe an unknown format by the text that its template writes around names and JSON arguments."""
    (name, arguments), (next_name, next_arguments) = PROBE_CALLS
    head, _, rest = samples.calls_turn.partition(name)
    after_name, has_json, rest = rest.partition(json.dumps(arguments))
    between, _, last = rest.partition(next_name)
    tail = last.partition(json.dumps(next_arguments))[2] if samples.calls > 1 else rest
    tail = tail.removesuffix(samples.end_of_turn)
    if not has_json or not _TAG.match(head.lstrip()):
        return []
    name_key = re.search(r'\{\s*"(\w+)":\s*"$', head)
    arguments_key = re.fullmatch(r'",\s*"(\w+)":\s*', after_name)
    call: JsonCall | NamedCall = NamedCall(after_name=after_name)
    if name_key and arguments_key:
        call = JsonCall(name_key=name_key[1], arguments_key=arguments_key[1])
        head, between = head.removesuffix(name_key[0]), between.removesuffix(name_key[0])
        between, tail = between.lstrip().removeprefix("}"), tail.lstrip().removeprefix("}")
    if samples.calls == 1 or (between.startswith(tail) and between.endswith(head)):
        return [ToolFormat(name="learned", call_start=head, call=call, call_end=tail)]
    return [ToolFormat(name="learned", start=head, call=call, separator=between, end=tail)]


def _find_reasoning(samples: Samples, found: ChatFormat) -> ReasoningFormat | None:
    known = catalog.reasoning_formats()
    if shown := _shown_reasoning(known, samples):
        return shown
    if any(each.name == "minimax" for each in found.tools):  # MiniMax-M1 reasons, and its template hides it
        return next(each for each in known if each.name == "qwen3")
    # Some templates show only that they remove a thought from an earlier reply. Of their models, DeepSeek-R1
    # always reasons, and may not say that it has begun. The others may never reason, so nothing is held back.
    is_r1 = any(each.name == "deepseek_v3" for each in found.tools)
    return next((each for each in known if each.start_optional == is_r1 and samples.removes(each.end)), None)


def _shown_reasoning(candidates: list[ReasoningFormat], samples: Samples) -> ReasoningFormat | None:
    """Return the format whose tags the template writes, in a reply or in a prompt."""
    shown = [
        each
        for each in candidates
        if any(tag.strip() in samples.with_reasoning for tag in (each.start, each.end))
        and each.text_start in samples.with_reasoning
    ]
    return max(shown, key=lambda each: bool(each.text_start), default=None)
