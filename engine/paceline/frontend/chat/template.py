"""Renders a conversation with a chat template, in the environment that transformers gives templates."""

import json
import os
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.config import ConfigError
from paceline.frontend.params import MAX_MESSAGES, RequestError, check_size
from paceline.frontend.settings import FrontendConfig, read_text
from paceline.frontend.tokenizer import Tokenizer
from paceline.weights.files import read_json

Message = dict[str, Any]
_IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image")
_CUT = "PACELINE_CONTINUES_HERE"
_NAMES_DEVELOPER = re.compile("['\"]developer['\"]")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, config: FrontendConfig, takes_images: bool = False) -> None:
        self._takes_images = takes_images
        self._variables = tokenizer.named_tokens | config.default_chat_template_kwargs
        self._sources = _find_sources(tokenizer, config.chat_template)
        if config.chat_template:
            if "{" not in self._source(has_tools=False):
                raise ConfigError(f"chat_template {config.chat_template} holds no Jinja template")
            try:
                _compile(self._source(has_tools=False))
            except jinja2.TemplateError as error:
                raise ConfigError(f"chat_template is not valid Jinja: {error}") from None

    def _source(self, has_tools: bool) -> str:
        return (has_tools and self._sources.get("tool_use")) or self._sources.get("default", "")

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> str:
        source = chat_template or self._source(bool(tools))
        if not source:
            raise RequestError("This model has no chat template: give one with --chat-template.", "messages")
        if chat_template and "{" not in str(chat_template):  # a file's name would become the whole prompt
            raise RequestError("chat_template must be the text of a Jinja template.", "chat_template")
        if not messages or not isinstance(messages, list | tuple):
            raise RequestError("messages must be a list of at least one message.", "messages")
        check_size("messages", len(messages), MAX_MESSAGES, "messages")
        if continue_final_message and add_generation_prompt:
            cause = "continue_final_message needs add_generation_prompt to be false."
            raise RequestError(cause, "continue_final_message")
        messages = [_plain_message(message, self._takes_images) for message in messages]
        for message in messages:
            # OpenAI's newer name for the system. Templates drop or garble a role that they do not know.
            if message["role"] == "developer" and not _NAMES_DEVELOPER.search(source):
                message["role"] = "system"
        if continue_final_message:
            messages[-1]["content"] += [_part(_CUT + " ")] if self._takes_images else _CUT + " "
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            text = _compile(source).render(
                {"documents": None} | self._variables | (chat_template_kwargs or {}) | given
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        if not continue_final_message:
            return text
        head, found, tail = text.rpartition(_CUT)
        if not found:
            raise RequestError("The chat template drops the final message.", "continue_final_message")
        # A template that trimmed the marker's space would have trimmed the message's too.
        return head if tail.startswith(" ") else head.rstrip()


def _find_sources(tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    if override and "{" in override and not os.path.isfile(override):  # noqa: PTH113 (Path raises on long names)
        return {"default": override}
    path = Path(override) if override else tokenizer.path.with_name("chat_template.jinja")
    if path.suffix.lower() == ".json":  # such as another checkpoint's tokenizer_config.json
        if not (stored := read_json(path).get("chat_template")):
            raise ConfigError(f"chat_template {path} is missing, or has no key chat_template")
    elif override or path.exists():
        stored = read_text(path)
    else:
        stored = (tokenizer.config | read_json(path.with_suffix(".json"))).get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored}


def images_in(messages: list[Message]) -> list[Any]:
    """The URL or the Pillow image of each image part, in messages that `render` has accepted."""
    lists = [content for message in messages if isinstance(content := message.get("content"), list)]
    given = [
        part.get("image_url") or part.get(part["type"])
        for parts in lists
        for part in parts
        if _is_image(part)
    ]
    return [each.get("url") if isinstance(each, dict) else each for each in given]


def text_in(message: Message) -> str:
    return _plain_message(message, takes_images=False)["content"]


def _plain_message(message: Message, takes_images: bool) -> Message:
    """An OpenAI message as templates expect it.

    A call's arguments are an object. Content is one string, or for a model that takes images a list of parts.
    """
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "")
    if not isinstance(content, str | list):
        raise RequestError("A message's content must be a string or a list of parts.", "messages")
    parts = [content] if isinstance(content, str) else content or [""]
    plain["content"] = list(map(_part, parts)) if takes_images else "\n".join(map(_part_text, parts))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = _plain_calls(calls)
    return plain


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PARTS


def _part(part: Any) -> dict[str, str]:
    return {"type": "image"} if _is_image(part) else {"type": "text", "text": _part_text(part)}


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(f"This model does not take content of type {kind!r:.50}.", "messages")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError(f"A content part of type {kind!r} must hold a string.", "messages")
    return text


def _plain_calls(calls: Any) -> list[dict[str, Any]]:
    plain = []
    try:
        for call in calls:
            arguments = call["function"].get("arguments") or {}
            parsed = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
            plain.append(call | {"function": call["function"] | {"arguments": parsed}})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise RequestError("Each tool call needs a function whose arguments are JSON.", "messages") from None
    return plain


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only groups."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False} | style
    )
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(source)
