"""Renders a conversation with a chat template, in the Jinja environment that transformers gives templates."""

import json
import os
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.config import ConfigError
from paceline.frontend.chat.messages import ContentFormat, Message, template_message, text_part
from paceline.frontend.params import MAX_MESSAGES, RequestError, check_size
from paceline.frontend.settings import FrontendConfig, read_text
from paceline.frontend.tokenizer import Tokenizer
from paceline.weights.files import read_json

_CONTINUE_MARKER = "PACELINE_CONTINUES_HERE"
_PROBE_TEXT = "PACELINE_PROBE"
_MENTIONS_DEVELOPER_ROLE = re.compile("['\"]developer['\"]")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, config: FrontendConfig, image_token: str | None = None) -> None:
        """`image_token` stands for an image in a prompt. It is None for a model that takes no images."""
        self._image_token = image_token
        self._content_format = config.chat_template_content_format
        self._variables = {"documents": None} | tokenizer.named_tokens | config.default_chat_template_kwargs
        self._sources = _find_sources(tokenizer, config.chat_template)
        self._detect_content_format = lru_cache(maxsize=16)(self._probe_content_format)
        if config.chat_template:
            if "{" not in self._source(has_tools=False):
                raise ConfigError(f"chat_template {config.chat_template} holds no Jinja template")
            try:
                _compile(self._source(has_tools=False))
            except jinja2.TemplateError as error:
                raise ConfigError(f"chat_template is not valid Jinja: {error}") from None

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        content_format: ContentFormat | Literal["auto"] | None = None,
    ) -> str:
        """Return the prompt for `messages`. A `content_format` of None takes the configured one."""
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
        content_format = self._resolve_content_format(content_format or self._content_format, str(source))
        messages = [template_message(message, content_format, self._image_token) for message in messages]
        for message in messages:
            # OpenAI's newer name for the system role. Templates drop or garble a role that they do not know.
            if message["role"] == "developer" and not _MENTIONS_DEVELOPER_ROLE.search(source):
                message["role"] = "system"
        if continue_final_message:
            marker = _CONTINUE_MARKER + " "
            messages[-1]["content"] += [text_part(marker)] if content_format == "openai" else marker
        try:
            text = self._run(
                source, messages, tools or None, add_generation_prompt, chat_template_kwargs or {}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        return _cut_at_marker(text) if continue_final_message else text

    def _source(self, has_tools: bool) -> str:
        return (has_tools and self._sources.get("tool_use")) or self._sources.get("default", "")

    def _run(
        self,
        source: str,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        variables: dict[str, Any],
    ) -> str:
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return _compile(source).render(self._variables | variables | conversation)

    def _resolve_content_format(self, given: ContentFormat | Literal["auto"], source: str) -> ContentFormat:
        if given not in ("auto", "string", "openai"):
            field = "chat_template_content_format"
            raise RequestError(f"{field} must be auto, string or openai, not {given!r:.50}.", field)
        if given != "auto":
            return given
        return "openai" if self._image_token else self._detect_content_format(source)

    def _probe_content_format(self, source: str) -> ContentFormat:
        """Choose a string, unless the template shows a user's text only when it comes as parts."""

        def shows(content: Any) -> bool:
            with suppress(Exception):
                return _PROBE_TEXT in self._run(
                    source, [{"role": "user", "content": content}], None, True, {}
                )
            return False

        return "openai" if not shows(_PROBE_TEXT) and shows([text_part(_PROBE_TEXT)]) else "string"


def _cut_at_marker(text: str) -> str:
    """Return the prompt up to the end of the final message's text."""
    head, found, tail = text.rpartition(_CONTINUE_MARKER)
    if not found:
        raise RequestError("The chat template drops the final message.", "continue_final_message")
    # A template that trimmed the marker's space would have trimmed the message's too.
    return head if tail.startswith(" ") else head.rstrip()


def _find_sources(tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """Return the templates by name. `override` is the setting: a template, or the path of one."""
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


class _GenerationBlock(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)
