"""Fits a conversation to what its chat template can write, so that every message reaches the prompt.

One that the template can take is left alone, and then gives the prompt that transformers does.
"""

import hashlib
import re
from collections import defaultdict
from itertools import takewhile
from typing import Any

import msgspec

from paceline.frontend.chat.formats.arguments.base import to_json
from paceline.frontend.chat.formats.catalog import BARE_CALL_LIST
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.messages import SYSTEM_ROLES, ContentFormat, Message, text_part
from paceline.frontend.chat.traits import Traits, with_reasoning

Json = dict[str, Any]

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


class HistoryFitter:
    def __init__(self, traits: Traits, format: ChatFormat, content_format: ContentFormat) -> None:
        self._traits, self._content_format = traits, content_format
        self._tool_format = format.tools[0] if format.tools else None

    def fit_tools(self, tools: list[Json]) -> list[Json]:
        if not self._traits.needs_tool_details:
            return tools
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        fitted = []
        for tool in tools:
            function = tool["function"]
            missing = {key: value for key, value in defaults.items() if function.get(key) is None}
            fitted.append(tool | {"function": function | missing})
        return fitted

    def fit(self, messages: list[Message], tools: list[Json]) -> list[Message]:
        """Return the messages to render. `messages` are copies that this may change."""
        traits, messages = self._traits, _results_in_order(messages)
        if traits.needs_short_ids or traits.needs_result_names:
            self._link_results(messages)
        if traits.max_calls == 1:
            messages = _one_call_each(messages, self._content(""))
        if traits.writes_text_after_results:
            messages = [part for each in messages for part in _text_then_calls(each, self._content(""))]
        messages = [self._fit_reply(each) if each["role"] == "assistant" else each for each in messages]
        messages = self._fit_system(messages, self._tool_instructions(tools))
        fitted: list[Message] = []
        for message in messages:
            if message["role"] == "tool" and not traits.has_results:
                message["role"] = "user"
            if not traits.repeats_roles and fitted and _can_merge(fitted[-1], message):
                fitted[-1] = message | {"content": _join(fitted[-1]["content"], message["content"])}
            else:
                fitted.append(message)
        return fitted

    def _content(self, text: str) -> Any:
        return [text_part(text)] if self._content_format == "openai" else text

    def _link_results(self, messages: list[Message]) -> None:
        """Give calls and their results the ids and the names that the template needs."""
        traits, names = self._traits, {}
        for message in messages:
            for call in message.get("tool_calls", ()):
                if traits.needs_short_ids:
                    call["id"] = _short_id(str(call.get("id")))
                names[str(call.get("id"))] = call["function"]["name"]
            if message["role"] == "tool":
                if traits.needs_short_ids:
                    message["tool_call_id"] = _short_id(str(message.get("tool_call_id")))
                if traits.needs_result_names:
                    message.setdefault("name", names.get(str(message.get("tool_call_id")), ""))

    def _fit_reply(self, message: Message) -> Message:
        traits, calls = self._traits, message.get("tool_calls", [])
        reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
        if not (traits.takes_empty_reply or calls or reasoning or _text(message["content"])):
            # Leaving it out would join two of the user's turns, or put one straight after a tool's result.
            message["content"] = _join(message["content"], self._content(" "))
        if isinstance(reasoning, str):
            if calls and not traits.has_text_beside_reasoning:
                reasoning, message["content"] = _join(reasoning, _text(message["content"])), self._content("")
            if traits.reasoning_is_a_part:
                thought = {"type": "thinking", "thinking": reasoning}
                message["content"] = [thought, text_part(_text(message["content"]))]
            else:
                message = with_reasoning(message, reasoning)
        if calls and not traits.max_calls:
            written = (self._tool_format or BARE_CALL_LIST).write(
                (
                    call["function"]["name"],
                    _as_object(call["function"]["arguments"]) or {},
                    str(call.get("id")),
                )
                for call in calls
            )
            message["content"] = _join(message["content"], self._content(written))
            del message["tool_calls"]
        elif calls:
            for call in calls:
                call["function"]["arguments"] = self._fit_arguments(call["function"]["arguments"])
            if traits.needs_null_content:
                message["content"] = None
        return message

    def _fit_arguments(self, arguments: Any) -> Any:
        """A call that `max_tokens` cut short comes back as broken JSON, and must not end the conversation."""
        if not self._traits.takes_argument_objects:
            return arguments if isinstance(arguments, str) else to_json(arguments)
        if (decoded := _as_object(arguments)) is not None:
            return decoded
        return arguments if self._traits.takes_argument_strings and isinstance(arguments, str) else {}

    def _tool_instructions(self, tools: list[Json]) -> str:
        """Return a system prompt for a template that writes calls, but has no place for the list of tools."""
        if not tools or self._traits.lists_tools or not (self._traits.max_calls and self._tool_format):
            return ""
        listed = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._tool_format.write([("tool_name", {"argument_name": "value"}, "a1b2c3d4e")])
        return f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call like this:\n\n{example}"

    def _fit_system(self, messages: list[Message], instructions: str) -> list[Message]:
        traits = self._traits
        for message in messages:
            if message["role"] in SYSTEM_ROLES:
                message["role"] = message["role"] if traits.has_developer else "system"
                if isinstance(parts := message["content"], list) and all("text" in part for part in parts):
                    message["content"] = self._content(_text(parts))  # some templates read only the first
        leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
        rest = messages[len(leading) :]
        if instructions:
            leading.append({"role": "system", "content": self._content(instructions)})
        if instructions or not traits.repeats_system:
            while len(leading) > 1:
                last = leading.pop()
                leading[-1]["content"] = _join(leading[-1]["content"], last["content"])
        # A later one stays in its place, as the user's: moving it to the top would defeat the prefix cache.
        unsupported = ([] if traits.has_system else leading) + ([] if traits.has_late_system else rest)
        for message in unsupported:
            if message["role"] in SYSTEM_ROLES:
                message["role"] = "user"
        return leading + rest


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Put results right after their calls, and in their order: most templates show no ids to pair them by."""
    results: dict[int, Message] = {}  # by the identity of the call
    open_calls: dict[str, list[Json]] = defaultdict(list)  # by id, which a client may use again
    rest = []
    for message in messages:
        if message["role"] == "assistant" and not message.get("tool_calls"):
            open_calls.clear()
        for call in reversed(message.get("tool_calls", ())):
            open_calls[str(call.get("id"))].append(call)
        if message["role"] == "tool" and (answered := open_calls[str(message.get("tool_call_id"))]):
            results[id(answered.pop())] = message
        else:
            rest.append(message)
    ordered = []
    for message in rest:
        if calls := message.get("tool_calls", []):
            message["tool_calls"] = sorted(calls, key=lambda call: id(call) not in results)
        ordered += [message, *(results[id(call)] for call in calls if id(call) in results)]
    return ordered


def _text_then_calls(message: Message, no_content: Any) -> list[Message]:
    """Split a message that has both, so that its text keeps its place before the calls."""
    if not (message.get("tool_calls") and _text(message["content"]).strip()):
        return [message]
    calls = message.pop("tool_calls")
    return [message, {"role": "assistant", "content": no_content, "tool_calls": calls}]


def _one_call_each(messages: list[Message], no_content: Any) -> list[Message]:
    """Split each message with several calls into one for each call, followed by its result."""
    fitted: list[Message] = []
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            fitted.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        for place, call in enumerate(calls):
            fitted.append(
                (message if not place else {"role": "assistant", "content": no_content})
                | {"tool_calls": [call]}
            )
            fitted += results[place : place + 1]
        fitted += results[len(calls) :]
    return fitted


def _can_merge(first: Message, second: Message) -> bool:
    same_role = first["role"] == second["role"] != "tool"
    return same_role and "tool_calls" not in first and type(first["content"]) is type(second["content"])


def _join(first: Any, second: Any) -> Any:
    """Join two contents of one format, with a blank line between their texts."""
    if isinstance(first, str):
        return "\n\n".join(filter(None, (first, second)))
    if "text" in first[-1] and "text" in second[0]:
        return [*first[:-1], text_part(_join(first[-1]["text"], second[0]["text"])), *second[1:]]
    return first + second


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _as_object(arguments: Any) -> Json | None:
    try:
        decoded = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        return None
    return decoded if isinstance(decoded, dict) else None


def _short_id(id: str) -> str:
    return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
