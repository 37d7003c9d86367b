"""Converts OpenAI's chat messages into the form that chat templates expect."""

from collections.abc import Mapping
from typing import Any, Literal

from paceline.frontend.params import RequestError

Message = dict[str, Any]
# How a template takes a message's content: as one string, or as a list of typed parts.
ContentFormat = Literal["string", "openai"]

SYSTEM_ROLES = ("system", "developer")
_MEDIA_PART_TYPES = {
    "image": ("image_url", "input_image", "image_pil", "image"),
    "video": ("video_url", "video"),
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


def template_message(
    message: Message, content_format: ContentFormat, placeholders: Mapping[str, str]
) -> Message:
    """Return a validated copy of `message`, with its content in `content_format`.

    `placeholders` has the token for each of "image" and "video" that the model takes.
    """
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    converted = {key: value for key, value in message.items() if value is not None}
    if "function_call" in converted:  # templates would leave it out
        raise RequestError("A message's function_call is not supported: use tool_calls.", "messages")
    content = converted.get("content", converted.get("refusal", ""))
    if not isinstance(content, str | list):
        raise RequestError("A message's content must be a string or a list of parts.", "messages")
    if isinstance(content, str):
        converted["content"] = [text_part(content)] if content_format == "openai" else content
    else:
        parts = [
            {"type": modality_of(part)} if modality_of(part) in placeholders else text_part(_text_of(part))
            for part in content or [""]
        ]
        converted["content"] = parts if content_format == "openai" else _join_parts(parts, placeholders)
    if calls := converted.pop("tool_calls", None):
        converted["tool_calls"] = _copy_calls(calls)
    return converted


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def media_in(messages: list[Message], modality: str) -> list[Any]:
    """Return the URL or data of each "image" or "video" part, in messages that a template has rendered."""
    sources = []
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if modality_of(part) == modality:
                source = part.get(f"{modality}_url") or part.get(part["type"])
                sources.append(source.get("url") if isinstance(source, dict) else source)
    return sources


def text_in(message: Message, skip_media: bool = False) -> str:
    """Return the text of a message as one string."""
    placeholders = dict.fromkeys(_MEDIA_PART_TYPES, " ") if skip_media else {}
    return template_message(message, "string", placeholders)["content"]


def _join_parts(parts: list[dict[str, str]], placeholders: Mapping[str, str]) -> str:
    """As in vLLM, each part takes a line, and the images and videos come first."""
    media = [placeholders[part["type"]] for part in parts if part["type"] != "text"]
    return "\n".join(media + [part["text"] for part in parts if part["type"] == "text"])


def modality_of(part: Any) -> str:
    """Return "image", "video" or "text" for a part of a message's content."""
    kind = part.get("type") if isinstance(part, dict) else None
    return next((modality for modality, kinds in _MEDIA_PART_TYPES.items() if kind in kinds), "text")


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in _TEXT_PART_TYPES:
        raise RequestError(f"This model does not take content of type {kind!r:.50}.", "messages")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError(f"A content part of type {kind!r} must hold a string.", "messages")
    return text


def _copy_calls(calls: Any) -> list[dict[str, Any]]:
    copies = []
    call: Any
    for call in calls if isinstance(calls, list | tuple) else [{}]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError("Each tool call needs a function with a name.", "messages")
        arguments = function.get("arguments") or "{}"
        copies.append(call | {"type": "function", "function": function | {"arguments": arguments}})
    return copies
