"""From messages and tools to sequences: what the chat and responses routes share."""

from dataclasses import replace

import msgspec

from paceline.frontend.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from paceline.frontend.chat.parser import Markup
from paceline.frontend.chat.template import images_in
from paceline.frontend.grammar import after_reasoning, call_rules, output_rules
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError, SamplingParams
from paceline.server.openai.schemas import Conversation, Json
from paceline.server.service import Service

Tools = dict[str, Json | None]  # each name's schema of arguments


class _Function(msgspec.Struct):
    name: str
    parameters: Json | None = None


def render_prompt(service: Service, body: Conversation, messages: list[Json]) -> str:
    config = service.config
    if body.chat_template and not config.trust_request_chat_template:
        raise RequestError(
            "chat_template needs a server with --trust-request-chat-template.", "chat_template"
        )
    variables = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(body, name))}
    if body.reasoning_effort:
        variables["enable_thinking"] = body.reasoning_effort != "none"
    return service.input_processor.assets.template.render(
        messages,
        tools=None
        if body.tool_choice == "none" and config.exclude_tools_when_tool_choice_none
        else body.tools,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template=body.chat_template,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
    )


def admit_conversation(
    service: Service, body: Conversation, messages: list[Json], params: SamplingParams
) -> tuple[list[Sequence], Markup]:
    """The sequences that answer `messages`, and what to look for in their text."""
    config, input_processor = service.config, service.input_processor
    tools, forced = _callable_tools(body)
    prompt = render_prompt(service, body, messages)
    one_call = body.parallel_tool_calls is False or isinstance(body.tool_choice, dict)
    reasoning = REASONING_FORMATS.get(config.reasoning_parser or "")
    starts_reasoning = reasoning is not None and prompt.rstrip().endswith(reasoning.start)
    markup = Markup(reasoning, starts_reasoning, None, tools, one_call)
    rules = None
    if forced:
        if params.structured_outputs:
            raise RequestError("A forced tool call cannot also have a response format.", "tool_choice")
        # The grammar makes any model write bare calls, whatever its own format.
        style = TOOL_FORMATS[config.tool_call_parser or "hermes"]
        markup, rules = replace(markup, tools=replace(style, unmarked=True)), call_rules(tools, not one_call)
    elif params.structured_outputs:
        rules = output_rules(params.structured_outputs)
    elif tools:
        if not config.tool_call_parser:
            raise RequestError('tool_choice "auto" needs a server with --tool-call-parser.', "tool_choice")
        markup = replace(markup, tools=TOOL_FORMATS[config.tool_call_parser])
    sequences = input_processor.admit(
        [prompt],
        params,
        add_special_tokens=bool(body.add_special_tokens),  # the template writes them
        priority=body.priority or 0,
        cache_salt=body.cache_salt,
        rules=rules and after_reasoning(rules, markup, input_processor.tokenizer.token_id),
        shown=markup.markers,
        images=images_in(messages),
    )
    return sequences, markup


def _callable_tools(body: Conversation) -> tuple[Tools, bool]:
    """The tools that the model may call, and whether it must."""
    functions = [_function(tool, "tools") for tool in body.tools or []]
    tools = {function.name: function.parameters for function in functions}
    if isinstance(body.tool_choice, dict):
        name = _function(body.tool_choice, "tool_choice").name
        if name not in tools:
            raise RequestError(f"tool_choice names {name[:200]!r}, which is not in tools.", "tool_choice")
        return {name: tools[name]}, True
    if body.tool_choice == "required" and not tools:
        raise RequestError('tool_choice "required" needs tools.', "tool_choice")
    return {} if body.tool_choice == "none" else tools, body.tool_choice == "required"


def _function(tool: Json, field: str) -> _Function:
    if tool.get("type", "function") != "function":
        raise RequestError(f"{field} may hold only the type function.", field)
    try:
        function = msgspec.convert(tool.get("function"), _Function)
    except msgspec.ValidationError as error:
        raise RequestError(f"A function in {field} is not valid: {error}.", field) from None
    if not function.name:
        raise RequestError(f"A function in {field} has an empty name.", field)
    return function
