"""The one conversation type, which every chat API and `LLM.chat` translate their requests into."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from paceline.frontend.chat.messages import ContentFormat, Message
from paceline.frontend.params import RequestError

Json = dict[str, Any]


class Function(msgspec.Struct):
    """A tool that the model may call."""

    name: str
    parameters: Json | None = None
    strict: bool | None = None


class AllowedTools(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools in the shape of OpenAI's chat API, and how to prompt the model with them.

    A response format, a structural tag and a thinking budget are fields of `SamplingParams`.
    """

    messages: list[Message]
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    content_format: ContentFormat | Literal["auto"] | None = None  # None takes the configured one

    def __post_init__(self) -> None:
        # As in vLLM, a variable that is null keeps its default.
        variables = (self.chat_template_kwargs or {}).items()
        self.chat_template_kwargs = {name: value for name, value in variables if value is not None}
        # With `allowed_tools`, the model sees only the tools that it names.
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools":
            self.tools, self.tool_choice = _narrow(self.tools or [], self.tool_choice.get("allowed_tools"))

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, dict)

    @property
    def one_call(self) -> bool:
        return self.parallel_tool_calls is False or isinstance(self.tool_choice, dict)

    def callable_functions(self) -> dict[str, Function]:
        """Validate the tools and the tool choice, and return what the model may call, by name."""
        listed = [_read_function(tool, "tools") for tool in self.tools or []]
        functions = {function.name: function for function in listed}
        if isinstance(self.tool_choice, dict):
            name = _chosen_name(self.tool_choice, functions)
            return {name: functions[name]}
        if self.tool_choice not in (None, "none", "auto", "required"):
            raise RequestError("tool_choice must be none, auto, required or a function.", "tool_choice")
        if self.tool_choice == "required" and not functions:
            raise RequestError('tool_choice "required" needs tools.', "tool_choice")
        return {} if self.tool_choice == "none" else functions


def _narrow(tools: list[Json], given: object) -> tuple[list[Json], Literal["auto", "required"]]:
    try:
        allowed = msgspec.convert(given, AllowedTools)
    except msgspec.ValidationError as error:
        raise RequestError(f"allowed_tools in tool_choice is not valid: {error}.", "tool_choice") from None
    by_name = {_read_function(tool, "tools").name: tool for tool in tools}
    names = {_chosen_name(choice, by_name) for choice in allowed.tools}
    return [tool for name, tool in by_name.items() if name in names], allowed.mode


def _chosen_name(choice: Json, listed: Container[str]) -> str:
    if (name := _read_function(choice, "tool_choice").name) not in listed:
        raise RequestError(f"tool_choice names {name[:200]!r}, which is not in tools.", "tool_choice")
    return name


def _read_function(tool: Json, field: str) -> Function:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise RequestError(f"{field} may hold only the type function.", field)
    if "function" not in tool:
        raise RequestError(f'An entry of {field} needs the key "function", which holds its name.', field)
    try:
        function = msgspec.convert(tool["function"], Function)
    except msgspec.ValidationError as error:
        raise RequestError(f"A function in {field} is not valid: {error}.", field) from None
    if not function.name:
        raise RequestError(f"A function in {field} has an empty name.", field)
    return function
