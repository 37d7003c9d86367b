"""Converts a Responses request into the chat API's messages and fields."""

import msgspec

from paceline.frontend.params import INT64, RequestError, check_number
from paceline.server.openai.responses.encrypted_content import unpack_reasoning
from paceline.server.openai.responses.tools import Toolbox, function_name
from paceline.server.openai.schemas import Json, NamedSchema, ResponseFormat, ResponsesRequest, read_as

# What a hosted tool left in a conversation that began elsewhere. The model is not shown those tools either.
_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "tool_search_output",
    "web_search_call",
)


class _Text(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        if not self.content and (packed := unpack_reasoning(self.encrypted_content or "")):
            return packed
        return "\n".join(part.text for part in self.content or self.summary or [])


class _Call(msgspec.Struct):
    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None  # of a function
    input: str = ""  # of a custom tool


class _AdditionalTools(msgspec.Struct):
    tools: list[Json]


def fill_chat_fields(body: ResponsesRequest, items: list[Json]) -> Toolbox:
    """Move each field to where a chat request has it. Return the tools, with those that `items` add."""
    if body.top_logprobs or body.n not in (None, 1):
        name = "top_logprobs" if body.top_logprobs else "n"
        raise RequestError(f"{name} is not supported on this route.", name)
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError("include cannot ask for logprobs on this route.", "include")
    if body.max_output_tokens is not None:
        check_number("max_output_tokens", body.max_output_tokens, True, 0, INT64)
        body.max_tokens = body.max_output_tokens
    if body.reasoning:
        body.reasoning_effort = body.reasoning.effort
    if body.text and (form := body.text.format):
        if form.type == "json_schema" and form.schema is None:
            raise RequestError("text.format of type json_schema needs a schema.", "text")
        body.response_format = ResponseFormat(
            form.type, None if form.schema is None else NamedSchema(form.schema)
        )
    tools = list(body.tools or [])
    for item in items:
        if item.get("type") == "additional_tools":
            tools += read_as(_AdditionalTools, item, "input").tools
    toolbox = Toolbox(tools)
    body.tools = list(toolbox.functions.values())
    if isinstance(body.tool_choice, dict):
        body.tools, body.tool_choice = toolbox.choose(body.tool_choice)
    return toolbox


def as_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    """Return the chat messages. The reasoning, text and calls of one turn become one assistant message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def assistant_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match kind := item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                _add_content(assistant_turn(), item.get("content"))
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if text := read_as(_Reasoning, item, "input").text:
                    turn = assistant_turn()
                    turn["reasoning"] = f"{turn['reasoning']}\n{text}" if "reasoning" in turn else text
            case "function_call" | "custom_tool_call":
                call = read_as(_Call, item, "input")
                arguments = call.arguments if kind == "function_call" else {"input": call.input}
                function = {"name": function_name(call.name, call.namespace), "arguments": arguments}
                calls = assistant_turn().setdefault("tool_calls", [])
                calls.append({"id": call.call_id, "type": "function", "function": function})
            case "function_call_output" | "custom_tool_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
                )
            case _ if kind != "additional_tools" and kind not in _HOSTED_ITEMS:
                raise RequestError(f"input cannot hold an item of type {kind!r:.200}.", "input")
    if not messages:
        raise RequestError("input must hold at least one message.", "input")
    return messages


def _add_content(turn: Json, content: object) -> None:
    if content is not None:
        turn.setdefault("content", []).extend(content if isinstance(content, list) else [content])
