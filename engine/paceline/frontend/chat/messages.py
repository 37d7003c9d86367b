"""Converts OpenAI's chat messages into the form that chat templates expect."""

from typing import Any, Literal

from paceline.frontend.params import RequestError

Message = dict[str, Any]
# How a template takes a message's content: as one string, or as a list of typed parts.
ContentFormat = Literal["string", "openai"]

_IMAGE_PART_TYPES = ("image_url", "input_image", "image_pil", "image")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


def template_message(message: Message, content_format: ContentFormat, image_token: str | None) -> Message:
    """Return a validated copy of `message`, with its content in `content_format`.

    `image_token` is None for a model that takes no images.
    """
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    converted = {key: value for key, value in message.items() if value is not None}
    content = converted.get("content", "")
    if not isinstance(content, str | list):
        raise RequestError("A message's content must be a string or a list of parts.", "messages")
    if isinstance(content, str):
        converted["content"] = [text_part(content)] if content_format == "openai" else content
    else:
        parts = [
            {"type": "image"} if image_token and _is_image(part) else text_part(_text_of(part))
            for part in content or [""]
        ]
        converted["content"] = parts if content_format == "openai" else _join_parts(parts, image_token or "")
    if calls := converted.pop("tool_calls", None):
        converted["tool_calls"] = _copy_calls(calls)
    return converted


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def images_in(messages: list[Message]) -> list[Any]:
    """Return the URL or the Pillow image of each image part, in messages that a template has rendered."""
    images = []
    for message in messages:
        content = message.get("content")
        for part in filter(_is_image, content if isinstance(content, list) else []):
            image = part.get("image_url") or part.get(part["type"])
            images.append(image.get("url") if isinstance(image, dict) else image)
    return images


def text_in(message: Message, skip_images: bool = False) -> str:
    """Return the text of a message as one string."""
    return template_message(message, "string", image_token=" " if skip_images else None)["content"]


def _join_parts(parts: list[dict[str, str]], image_token: str) -> str:
    """As in vLLM, each part takes a line, and the images come first."""
    images = [image_token for part in parts if part["type"] == "image"]
    return "\n".join(images + [part["text"] for part in parts if part["type"] == "text"])


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PART_TYPES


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
