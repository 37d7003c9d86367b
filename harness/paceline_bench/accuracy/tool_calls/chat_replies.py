"""Sends a chat request, whole or streamed, and reads the reply as a client's SDK would."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from paceline_bench.client.replies import excerpt, server_sent_events
from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, ServerError

ROUTE = "/v1/chat/completions"
FAILED = "the request failed"
CASE_FAILURES = (*REFUSALS, 500)
"""The statuses that a server gives for what is in a request or in its model's reply, and not for its load."""


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def decoded_arguments(self) -> Any:
        """Return the arguments' value, or their text if that is not JSON."""
        try:
            return msgspec.json.decode(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments


@dataclass
class ChatReply:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    error: ServerError | None = None
    """The server refused the request, failed on it, or answered with what no client could read."""

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length"

    def as_text(self) -> str:
        """Return the text, and then a line for each call."""
        if self.error:
            return f"({FAILED})"
        calls = ({"name": call.name, "arguments": call.decoded_arguments()} for call in self.calls)
        lines = [self.content.strip(), *(json.dumps(call, ensure_ascii=False) for call in calls)]
        return "\n".join(filter(None, lines))


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    """A whole message, or one delta of a stream."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class _Body(msgspec.Struct):
    """A whole response, or one chunk of a stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def ask(server: Server, fields: dict[str, Any], *, stream: bool, timeout_s: float) -> ChatReply:
    """Return the reply. A failure that says nothing of this request, such as a timeout, is raised."""
    body = json.dumps({"model": server.model_name("chat"), "stream": stream, **fields}).encode()
    try:
        data = server.fetch(ROUTE, body, timeout_s=timeout_s)
    except ServerError as error:
        if error.status not in CASE_FAILURES:
            raise
        return ChatReply(error=error)
    try:
        return read_stream(data) if stream else read_whole(data)
    except (ValueError, RecursionError) as error:
        return ChatReply(error=ServerError(f"the reply cannot be read: {error}"))


def read_whole(data: bytes) -> ChatReply:
    body = _decode(data)
    if not (body.choices and (message := body.choices[0].message)):
        raise ValueError(f"it has no message: {excerpt(data, 100)}")
    reply = ChatReply(
        finish_reason=body.choices[0].finish_reason,
        prompt_tokens=body.usage.prompt_tokens if body.usage else None,
    )
    _add_text(reply, message)
    reply.calls = [_extended(Call(), each) for each in message.tool_calls or ()]
    return reply


def read_stream(data: bytes) -> ChatReply:
    reply = ChatReply()
    calls: dict[int, Call] = {}
    chunks = [_decode(event) for event, _ in server_sent_events(data) if event not in (b"", b"[DONE]")]
    if not chunks:
        raise ValueError(f"it is no stream of events: {excerpt(data, 100)}")
    for choice in (choice for chunk in chunks for choice in chunk.choices or ()):
        reply.finish_reason = choice.finish_reason or reply.finish_reason
        delta = choice.delta or _Message()
        _add_text(reply, delta)
        for piece in delta.tool_calls or ():
            if piece.index is None:
                raise ValueError("a piece of a tool call has no index")
            calls[piece.index] = _extended(calls.get(piece.index, Call()), piece)
    reply.calls = [calls[index] for index in sorted(calls)]
    return reply


def _decode(data: bytes) -> _Body:
    body = msgspec.json.decode(data, type=_Body)
    if body.error:
        raise ValueError(f"it reports an error: {excerpt(str(body.error))}")
    return body


def _add_text(reply: ChatReply, message: _Message) -> None:
    reply.content += message.content or ""
    reply.reasoning += message.reasoning or message.reasoning_content or ""


def _extended(call: Call, piece: _ToolCall) -> Call:
    function = piece.function or _Function()
    return Call(
        id=call.id or piece.id or "",
        name=call.name + (function.name or ""),
        arguments=call.arguments + (function.arguments or ""),
    )
