"""Reads a conversation in OpenAI's form, in ShareGPT's, or as a list of strings, into chat messages."""

import json
from typing import Any

from paceline_bench.workloads.request import Request
from paceline_bench.workloads.tables import TableRow

Message = dict[str, Any]
SHAREGPT_ROLES = {
    "human": "user",
    "observation": "user",  # A `tool` message needs the id of a call, which this form lacks.
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
}


def read_messages(row: TableRow, column: str) -> list[Message]:
    """Return every turn of the conversation in a cell, as OpenAI's chat messages."""
    turns = row.get(column)
    if not isinstance(turns, list) or not all(map(_is_turn, turns)):
        raise row.error(column, 'a list of turns, each a string or like {"role": "user", "content": "Hi"}')
    return [_message(turn, _role_by_position(index, len(turns))) for index, turn in enumerate(turns)]


def without_final_reply(messages: list[Message]) -> list[Message]:
    """Drop the assistant's turns at the end: they are the reply that the server is asked to write."""
    last = max((index for index, each in enumerate(messages) if each["role"] != "assistant"), default=-1)
    return messages[: last + 1]


def chat_messages(request: Request) -> list[Message]:
    """Return any request's prompt as OpenAI's chat messages, with its generated images."""
    messages = request.messages or [{"role": "user", "content": request.text}]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in request.images]
    return with_images(messages, images) if images else messages


def content_text(message: Message) -> str:
    content = message["content"] or ""
    texts = [content] if isinstance(content, str) else [part.get("text") for part in content]
    return "\n".join(filter(None, texts))


def message_text(message: Message) -> str:
    """Return the text of a message, and then its tool calls as JSON."""
    calls = message.get("tool_calls") or ()
    texts = [json.dumps(call.get("function", call), ensure_ascii=False) for call in calls]
    return "\n".join(filter(None, [content_text(message), *texts]))


def image_url(part: dict[str, Any]) -> str | None:
    """Return the URL of a content part that is an image."""
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    return url if isinstance(url, str) else None


def as_plain_text(messages: list[Message], tools: list[Any] | None) -> str:
    """Join a conversation into one prompt, for the routes that take no messages."""
    texts = [json.dumps(tools, ensure_ascii=False)] if tools else []
    return "\n\n".join(texts + [message_text(message) for message in messages])


def with_prefix(messages: list[Message], prefix: str) -> list[Message]:
    """Return the conversation with `prefix` in front of its first message's text."""
    if not prefix:
        return messages
    content = messages[0]["content"] or ""
    prefixed = prefix + content if isinstance(content, str) else [{"type": "text", "text": prefix}, *content]
    return [messages[0] | {"content": prefixed}, *messages[1:]]


def with_images(messages: list[Message], images: list[dict[str, Any]]) -> list[Message]:
    """Return the conversation with these content parts in front of its last user message."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return [*messages, {"role": "user", "content": images}]
    last = messages[users[-1]]
    content = last["content"] or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*messages[: users[-1]], last | {"content": [*images, *parts]}, *messages[users[-1] + 1 :]]


def has_media(messages: list[Message]) -> bool:
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return any("text" not in part for content in contents for part in content)


def _is_turn(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return isinstance(turn, str)
    content, calls = _content(turn), turn.get("tool_calls") or []
    if isinstance(content, list):
        has_text = all(isinstance(part, dict) and isinstance(part.get("text") or "", str) for part in content)
    else:
        has_text = isinstance(content, str | None)
    return (
        has_text
        and bool(turn.keys() & {"content", "value", "tool_calls"})
        and isinstance(turn.get("role") or turn.get("from") or "", str)
        and isinstance(calls, list)
        and all(isinstance(call, dict) for call in calls)
    )


def _content(turn: dict[str, Any]) -> Any:
    return turn.get("value") if turn.get("content") is None else turn["content"]


def _message(turn: str | dict[str, Any], default_role: str) -> Message:
    if isinstance(turn, str):
        return {"role": default_role, "content": turn}
    role = (turn.get("role") or turn.get("from") or default_role).strip().lower()
    message = {"role": SHAREGPT_ROLES.get(role, role), "content": _content(turn)}
    # Data sets add keys of their own, such as `weight`, which a strict server would refuse.
    for key in ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"):
        if turn.get(key):
            message[key] = turn[key]
    return message


def _role_by_position(index: int, count: int) -> str:
    """Turns with no role alternate, so that the last is the user's and none is taken for the reply."""
    if (count - index) % 2:
        return "user"
    return "assistant" if index else "system"
