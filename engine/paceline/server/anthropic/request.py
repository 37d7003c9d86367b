"""The bodies of Anthropic's requests, and their conversion into a chat request."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from paceline.frontend.params import RequestError
from paceline.server.openai.schemas import (
    Body,
    ChatRequest,
    Json,
    NamedSchema,
    Refused,
    ResponseFormat,
    Shape,
    read_as,
)

# Claude Code opens its system prompt with this line, which varies and so would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Blocks that only Anthropic's servers can read, or that its hosted tools left in a conversation.
_SKIPPED_BLOCKS = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")

# The fields that a chat request has under the same name.
_SHARED_FIELDS = (
    "max_tokens",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "cache_salt",
    "ignore_eos",
    "skip_special_tokens",
)


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body, kw_only=True):
    """The fields that make the prompt."""

    messages: list[Message]
    system: str | list[Json] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None
    mcp_servers: Refused = None

    def as_chat_request(self) -> ChatRequest:
        self.refuse_unsupported()
        if not self.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        messages = _system_messages(self.system or [], "system")
        for message in self.messages:
            messages += _chat_messages(message)
        chat = ChatRequest(model=self.model, messages=messages, tools=_functions(self.tools or []))
        # A final assistant message is a prefill, which the reply continues, unless a call follows its text.
        # An empty one has been dropped.
        last = messages[-1] if messages else {}
        ends_in_text = "content" in last and "tool_calls" not in last
        if self.messages[-1].role == last.get("role") == "assistant" and ends_in_text:
            chat.add_generation_prompt, chat.continue_final_message = False, True
        if choice := self.tool_choice:
            chat.tool_choice = _tool_choice(choice)
            chat.parallel_tool_calls = not choice.disable_parallel_tool_use
        if self.output_config:
            chat.reasoning_effort = self.output_config.effort
        variables = {}
        if thinking := self.thinking:
            variables["enable_thinking"] = thinking.type != "disabled"
            chat.thinking_token_budget = thinking.budget_tokens
        chat.chat_template_kwargs = variables | (self.chat_template_kwargs or {})
        return chat


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    cache_salt: str | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @property
    def is_slow(self) -> bool:
        return bool(self.tools or self.thinking or self._output_format)

    @property
    def _output_format(self) -> OutputFormat | None:
        return (self.output_config and self.output_config.format) or self.output_format

    def as_chat_request(self) -> ChatRequest:
        chat = super().as_chat_request()
        for name in _SHARED_FIELDS:
            setattr(chat, name, getattr(self, name))
        chat.stop = self.stop_sequences
        if form := self._output_format:
            chat.response_format = ResponseFormat("json_schema", NamedSchema(form.schema))
        return chat


def _functions(tools: list[Tool]) -> list[Json]:
    """Convert the client's own tools. Those of another type are Anthropic's, whose schemas it keeps."""
    functions = []
    for tool in tools:
        # "function" is OpenAI's shape, which must be refused and not left out.
        if tool.type not in (None, "custom", "function"):
            continue
        if not tool.name or tool.input_schema is None:
            raise RequestError("Each entry of tools needs a name and an input_schema.", "tools")
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input_schema,
            "strict": tool.strict,
        }
        function = {key: value for key, value in fields.items() if value is not None}
        functions.append({"type": "function", "function": function})
    return functions


def _tool_choice(choice: ToolChoice) -> Literal["none", "auto", "required"] | Json:
    if choice.type == "any":
        return "required"
    if choice.type != "tool":
        return choice.type
    if not choice.name:
        raise RequestError("A tool_choice of type tool needs a name.", "tool_choice")
    return {"type": "function", "function": {"name": choice.name}}


class _Block(Struct):
    type: str


class _Text(Struct):
    text: str


class _Thought(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Media(Struct):
    """An image or a document."""

    source: _Source
    title: str | None = None


class _SearchResult(Struct):
    title: str
    source: str
    content: list[_Text]


class _ToolReference(Struct):
    tool_name: str


def _system_messages(content: str | list[Json], field: str) -> list[Json]:
    texts = [read_as(_Text, block, field).text for block in _blocks(content)]
    parts = [_text_part(kept) for text in texts if (kept := _BILLING_HEADER.sub("", text))]
    return [{"role": "system", "content": parts}] if parts else []


def _chat_messages(message: Message) -> list[Json]:
    """Convert one message. Its tool results become messages of their own, before the rest of it."""
    if message.role == "system":
        return _system_messages(message.content, "messages")
    results: list[Json] = []
    parts: list[Json] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    for block in _blocks(message.content):
        match _read(_Block, block).type, message.role:
            case "thinking", "assistant":
                thoughts.append(_read(_Thought, block).thinking)
            case "tool_use", "assistant":
                use = _read(_ToolUse, block)
                function = {"name": use.name, "arguments": use.input}
                calls.append({"id": use.id, "type": "function", "function": function})
            case "tool_result", "user":
                results.append(_tool_message(_read(_ToolResult, block)))
            case kind, _ if not _SKIPPED_BLOCKS.fullmatch(kind):
                parts.append(_content_part(block))
    fields = {"content": parts, "reasoning": "\n".join(thoughts), "tool_calls": calls}
    rest = {key: value for key, value in fields.items() if value}
    return [*results, {"role": message.role} | rest] if rest else results


def _tool_message(result: _ToolResult) -> Json:
    parts = list(map(_content_part, _blocks(result.content or "")))
    if result.is_error:  # chat templates have no other place for it
        parts.insert(0, _text_part("Error:"))
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}


def _content_part(block: Json) -> Json:
    match kind := _read(_Block, block).type:
        case "text":
            return _text_part(_read(_Text, block).text)
        case "image" | "document":
            return _media_part(kind, _read(_Media, block))
        case "search_result":
            found = _read(_SearchResult, block)
            return _text_part("\n".join([found.title, found.source, *(each.text for each in found.content)]))
        case "tool_reference":  # every tool is in the prompt already, deferred or not
            return _text_part(_read(_ToolReference, block).tool_name)
    raise RequestError(f"messages cannot hold a block of type {kind[:50]!r} there.", "messages")


def _media_part(kind: str, media: _Media) -> Json:
    source = media.source
    match kind, source.type:
        case "image", "base64":
            return {
                "type": "image_url",
                "image_url": {"url": f"data:{source.media_type};base64,{source.data}"},
            }
        case "image", "url":
            return {"type": "image_url", "image_url": {"url": source.url}}
        case "document", "text":
            return _text_part(f"{media.title}\n{source.data}" if media.title else source.data)
    supported = "base64 or url" if kind == "image" else "text"
    raise RequestError(
        f"The source of each {kind} must be of type {supported}, not {source.type[:50]!r}.", "messages"
    )


def _blocks(content: str | list[Json]) -> list[Json]:
    return [_text_part(content)] if isinstance(content, str) else content


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _read(kind: type[Shape], block: Json) -> Shape:
    return read_as(kind, block, "messages")
