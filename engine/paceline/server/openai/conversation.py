"""Turns messages and tools into sequences, for both the chat and the responses routes."""

from dataclasses import replace

import msgspec

from paceline.frontend.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from paceline.frontend.chat.messages import images_in
from paceline.frontend.chat.parser import Markup
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.structured_output.constraints import (
    AfterReasoning,
    Constraint,
    constraint_from_params,
    forced_tool_calls,
)
from paceline.server.openai.schemas import Conversation, Json
from paceline.server.service import Service

Tools = dict[str, Json | None]  # by name, the schema of each tool's arguments


class _Function(msgspec.Struct):
    name: str
    parameters: Json | None = None


def render_prompt(service: Service, body: Conversation, messages: list[Json]) -> str:
    """Return the text of the prompt, as the chat template writes it."""
    config = service.config
    if body.chat_template and not config.trust_request_chat_template:
        raise RequestError(
            "chat_template needs a server with --trust-request-chat-template.", "chat_template"
        )
    variables = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(body, name))}
    if body.reasoning_effort:
        variables["enable_thinking"] = body.reasoning_effort != "none"
    hide_tools = body.tool_choice == "none" and config.exclude_tools_when_tool_choice_none
    return service.input_processor.assets.template.render(
        messages,
        tools=None if hide_tools else body.tools,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template=body.chat_template,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
    )


def admit_conversation(
    service: Service, body: Conversation, messages: list[Json], params: SamplingParams
) -> tuple[list[Sequence], Markup]:
    """Return the sequences that answer `messages`, and the markup to parse their text with."""
    config, input_processor = service.input_processor.assets.config, service.input_processor
    tools, must_call = _callable_tools(body)
    prompt = render_prompt(service, body, messages)
    one_call = body.parallel_tool_calls is False or isinstance(body.tool_choice, dict)
    constraint: Constraint | None = None
    tool_format = None
    if must_call:
        if params.structured_outputs:
            raise RequestError("A forced tool call cannot also have a response format.", "tool_choice")
        constraint = forced_tool_calls(tools, parallel=not one_call)
        # The grammar makes any model write bare calls, whatever its own format.
        tool_format = replace(TOOL_FORMATS[config.tool_call_parser or "hermes"], marker_optional=True)
    elif params.structured_outputs:
        constraint = constraint_from_params(params.structured_outputs)
    elif tools:
        if not config.tool_call_parser:
            raise RequestError('tool_choice "auto" needs a server with --tool-call-parser.', "tool_choice")
        tool_format = TOOL_FORMATS[config.tool_call_parser]
    reasoning = REASONING_FORMATS.get(config.reasoning_parser or "")
    markup = Markup(
        reasoning=reasoning,
        starts_reasoning=reasoning is not None and prompt.rstrip().endswith(reasoning.start),
        tools=tool_format,
        tool_names=tools,
        one_call=one_call,
        constrained=constraint is not None,
    )
    if constraint and reasoning:
        constraint = AfterReasoning(
            answer=constraint,
            markers=reasoning,
            opened_by_prompt=markup.starts_reasoning,
            start_token_id=input_processor.tokenizer.token_id(reasoning.start),
            end_token_id=input_processor.tokenizer.token_id(reasoning.end),
        )
    sequences = input_processor.admit(
        [prompt],
        params,
        add_special_tokens=bool(body.add_special_tokens),  # off by default: the template writes them
        priority=body.priority or 0,
        cache_salt=body.cache_salt,
        constraint=constraint,
        kept_special_tokens=markup.markers,
        images=images_in(messages),
    )
    return sequences, markup


def _callable_tools(body: Conversation) -> tuple[Tools, bool]:
    """Return the tools that the model may call, and whether it must call one."""
    functions = [_read_function(tool, "tools") for tool in body.tools or []]
    tools = {function.name: function.parameters for function in functions}
    if isinstance(body.tool_choice, dict):
        name = _read_function(body.tool_choice, "tool_choice").name
        if name not in tools:
            raise RequestError(f"tool_choice names {name[:200]!r}, which is not in tools.", "tool_choice")
        return {name: tools[name]}, True
    if body.tool_choice == "required" and not tools:
        raise RequestError('tool_choice "required" needs tools.', "tool_choice")
    return {} if body.tool_choice == "none" else tools, body.tool_choice == "required"


def _read_function(tool: Json, field: str) -> _Function:
    if tool.get("type", "function") != "function":
        raise RequestError(f"{field} may hold only the type function.", field)
    try:
        function = msgspec.convert(tool.get("function"), _Function)
    except msgspec.ValidationError as error:
        raise RequestError(f"A function in {field} is not valid: {error}.", field) from None
    if not function.name:
        raise RequestError(f"A function in {field} has an empty name.", field)
    return function
