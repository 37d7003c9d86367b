"""Learns what a chat template can write and how it wants its input, by rendering small conversations."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix
from typing import Any

from paceline.frontend.chat.messages import ContentFormat, Message, text_part

# Takes messages and template variables. It returns "" if the template refuses them.
Render = Callable[[list[Message], dict[str, Any]], str]

PROBE_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A count."},
        "word": {"type": "string", "description": "A word."},
    },
    "required": ["word"],
}
PROBE_CALLS: list[tuple[str, dict[str, Any]]] = [
    ("probe_one", {"count": 7, "word": "PROBE_FIRST"}),
    ("probe_two", {"word": "PROBE_SECOND"}),
]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PROBE_SCHEMA}}
    for name, _ in PROBE_CALLS
]
_QUESTION, _ANSWER, _THOUGHT, _RESULT = "PROBE_QUESTION", "PROBE_ANSWER", "PROBE_THOUGHT", "PROBE_RESULT"
_MENTIONS_DEVELOPER_ROLE = re.compile("['\"]developer['\"]")


def thinking_variables(enabled: bool) -> dict[str, Any]:
    """Return the switch for reasoning, under each name that templates give it."""
    return {
        "enable_thinking": enabled,
        "thinking": enabled,
        "thinking_mode": "enabled" if enabled else "disabled",
    }


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a conversation has to be fitted to. The defaults describe a template that takes anything."""

    has_system: bool = True
    has_developer: bool = True
    repeats_system: bool = True  # at the start
    has_late_system: bool = True
    repeats_roles: bool = True
    takes_empty_reply: bool = True
    lists_tools: bool = True
    needs_tool_details: bool = False  # a description and parameters
    max_calls: int = 2  # in one message; 2 stands for any number
    takes_argument_objects: bool = True
    takes_argument_strings: bool = True
    needs_null_content: bool = False  # beside calls
    needs_short_ids: bool = False
    has_results: bool = True
    needs_result_names: bool = False
    reasoning_is_a_part: bool = False
    has_text_beside_reasoning: bool = True  # in a message with calls
    writes_text_after_results: bool = False  # the text of a message with calls, which then ends the turn
    efforts: tuple[str, ...] = EFFORTS


@dataclass(frozen=True, kw_only=True)
class Samples:
    """What a template writes, from which its format is found."""

    calls: int  # how many of PROBE_CALLS are in `calls_turn`
    calls_turn: str
    text_turn: str
    end_of_turn: str
    tool_prompt: str  # "" if it does not list tools
    with_reasoning: str  # a reply that has reasoning, and prompts with reasoning on and off
    generation_prompts: tuple[str, ...]  # by default, with reasoning on, and with it off
    conversation: str  # with a message of every role
    removes: Callable[[str], bool]  # whether it drops what comes before this tag in an earlier reply


class Prober:
    def __init__(self, render: Render, source: str, content_format: ContentFormat) -> None:
        self._render, self._source, self._content_format = render, source, content_format
        self._question = self._message("user", _QUESTION)
        self._answer = self._message("assistant", _ANSWER)
        # The first way of giving a call that the template writes, if any.
        ways = product((False, True), (False, True))
        self._way = next((way for way in ways if self._writes_calls(self._calls(1, *way))), None)
        self._max_calls = 0 if self._way is None else 1 + self._writes_calls(self._calls(2, *self._way))

    def traits(self) -> Traits:
        tools = self._tool_traits()
        if not self._shows("user", "assistant", "user"):
            return Traits(**tools, has_developer=bool(_MENTIONS_DEVELOPER_ROLE.search(self._source)))
        return Traits(
            **tools,
            has_system=self._shows("system", "user"),
            # A template that writes any role that it is given would show the model one that it never saw.
            has_developer=bool(_MENTIONS_DEVELOPER_ROLE.search(self._source))
            and self._shows("system", "developer", "user", "assistant", "developer", "user"),
            repeats_system=self._shows("system", "system", "user"),
            has_late_system=self._shows("system", "user", "assistant", "system", "user"),
            repeats_roles=self._shows("user", "user", "assistant", "assistant", "user"),
            takes_empty_reply=bool(
                self._prompt([self._question, self._message("assistant", ""), self._question])
            ),
            reasoning_is_a_part=_THOUGHT not in self._turn(with_reasoning(self._answer, _THOUGHT))
            and self._writes_thinking_part(),
            efforts=tuple(each for each in EFFORTS if self._prompt([self._question], reasoning_effort=each)),
        )

    def _tool_traits(self) -> dict[str, Any]:
        calls = self._calls(1, *self._way or (False, False))
        named_result = self._result(calls) | {"name": PROBE_CALLS[0][0]}
        bare_tools = [{"type": "function", "function": {"name": "probe_bare"}}]
        found = {
            "lists_tools": bool(self._tool_prompt()),
            "needs_tool_details": not self._prompt([self._question], tools=bare_tools),
            "max_calls": self._max_calls,
            "has_results": _RESULT in self._after_calls(calls, named_result),
            "needs_result_names": _RESULT not in self._after_calls(calls, self._result(calls)),
        }
        if self._way is None:
            return found
        as_string, null_content = self._way
        return found | {
            "takes_argument_objects": not as_string,
            "takes_argument_strings": '{"word":  '
            in self._turn(self._with_call(calls, arguments='{"word":  ')),
            "needs_null_content": null_content,
            "needs_short_ids": not self._turn(self._with_call(calls, id="call_0123456789abcdef")),
            "has_text_beside_reasoning": bool(self._turn(with_reasoning(calls | self._answer, _THOUGHT))),
            "writes_text_after_results": _ANSWER
            in self._after_calls(calls | self._answer, named_result).partition(_RESULT)[2],
        }

    def samples(self) -> Samples:
        calls = self._calls(self._max_calls or 1, *self._way or (False, False))
        calls_turn = self._turn(calls) if self._max_calls else ""
        if calls_turn and PROBE_CALLS[0][0] not in calls_turn:  # it writes a call's id in place of its name
            for index, call in enumerate(calls["tool_calls"]):
                call["id"] = f"functions.{call['function']['name']}:{index}"
            calls_turn = self._turn(calls)
        before_text, _, end_of_turn = self._turn(self._answer).partition(_ANSWER)
        switches = [{}, thinking_variables(True), thinking_variables(False)]
        prompts = [self._prompt([self._question], **each) for each in switches]
        thoughts = [
            with_reasoning(self._answer, _THOUGHT),
            with_reasoning(calls, _THOUGHT),
            self._thinking_part(),
        ]
        return Samples(
            calls=self._max_calls,
            calls_turn=calls_turn.removeprefix(before_text),
            text_turn=before_text + _ANSWER + end_of_turn,
            end_of_turn=end_of_turn,
            tool_prompt=self._tool_prompt(),
            with_reasoning="".join(prompts + [self._turn(each, **switches[1]) for each in thoughts]),
            generation_prompts=tuple(map(self._generation_prompt, switches)),
            conversation=self._after_calls(calls, self._result(calls))
            + self._prompt([self._question, self._answer, self._question]),
            removes=self._removes,
        )

    def _generation_prompt(self, variables: dict[str, Any]) -> str:
        prompt = self._prompt([self._question], **variables)
        history = self._prompt([self._question], add_generation_prompt=False, **variables)
        return prompt[len(commonprefix([prompt, history])) :]  # noqa: RUF071 (these are no paths)

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [text_part(text)] if self._content_format == "openai" else text}

    def _calls(self, count: int, as_string: bool, null_content: bool) -> Message:
        calls = [
            {
                "id": f"probeid0{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments) if as_string else arguments},
            }
            for index, (name, arguments) in enumerate(PROBE_CALLS[:count])
        ]
        message = self._message("assistant", "") | {"tool_calls": calls}
        return message | {"content": None} if null_content else message

    def _with_call(self, message: Message, id: str | None = None, arguments: str | None = None) -> Message:
        call = message["tool_calls"][0]
        function = call["function"] | ({"arguments": arguments} if arguments else {})
        return message | {"tool_calls": [call | {"id": id or call["id"], "function": function}]}

    def _result(self, calls: Message) -> Message:
        return self._message("tool", _RESULT) | {"tool_call_id": calls["tool_calls"][0]["id"]}

    def _thinking_part(self) -> Message:
        return self._answer | {"content": [{"type": "thinking", "thinking": _THOUGHT}, text_part(_ANSWER)]}

    def _prompt(self, messages: list[Message], **variables: Any) -> str:
        return self._render(messages, {"tools": None, "add_generation_prompt": True} | variables)

    def _tool_prompt(self) -> str:
        prompt = self._prompt([self._question], tools=_TOOLS)
        return prompt if PROBE_CALLS[0][0] in prompt else ""

    def _after_calls(self, calls: Message, result: Message) -> str:
        return self._prompt([self._question, calls, result], tools=_TOOLS)

    def _turn(self, message: Message, **variables: Any) -> str:
        """Return what follows the user's text when `message` answers it."""
        text = self._prompt([self._question, message], tools=_TOOLS, add_generation_prompt=False, **variables)
        return text.partition(_QUESTION)[2]

    def _writes_calls(self, message: Message) -> bool:
        turn = self._turn(message)
        is_python_dict = "{'count': 7" in turn  # a template that expects a string has printed an object
        words = [str(arguments["word"]) for _, arguments in PROBE_CALLS[: len(message["tool_calls"])]]
        return all(word in turn for word in words) and not is_python_dict

    def _writes_thinking_part(self) -> bool:
        turn = self._turn(self._thinking_part())
        return _THOUGHT in turn and "'thinking'" not in turn and '"thinking"' not in turn

    def _shows(self, *roles: str) -> bool:
        """Return whether the text of every message reaches the prompt, in a conversation with these roles."""
        prompt = self._prompt([self._message(role, f"PROBE_{index}") for index, role in enumerate(roles)])
        return all(f"PROBE_{index}" in prompt for index in range(len(roles)))

    def _removes(self, tag: str) -> bool:
        thought = self._message("assistant", _THOUGHT + tag + _ANSWER)
        prompt = self._prompt([self._question, thought, self._question, self._answer, self._question])
        return prompt.count(_ANSWER) == 2 and _THOUGHT not in prompt
