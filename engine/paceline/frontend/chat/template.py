"""Renders a conversation with a checkpoint's chat template."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import jinja2

from paceline.config import ConfigError
from paceline.frontend.chat.formats.detection import FormatSources, find_format
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.history import HistoryFitter
from paceline.frontend.chat.jinja import compile_template, render_template
from paceline.frontend.chat.messages import ContentFormat, Message, template_message, text_part
from paceline.frontend.chat.traits import EFFORTS, Prober, Samples, Traits, thinking_variables
from paceline.frontend.params import MAX_MESSAGES, RequestError, check_size
from paceline.frontend.settings import FrontendConfig, read_text
from paceline.frontend.tokenizer import Tokenizer
from paceline.weights.files import read_json

NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_CONTINUE_MARKER = "PACELINE_CONTINUES_HERE"
_PROBE_TEXT = "PACELINE_PROBE"

ContentFormatArg = ContentFormat | Literal["auto"] | None


@dataclass(frozen=True)
class Dialect:
    """One template, and what has been learnt by rendering it."""

    source: str
    content_format: ContentFormat
    traits: Traits
    samples: Samples
    format: ChatFormat

    @property
    def shows_tools(self) -> bool:
        """Whether tools reach the model: in the template's own place, or else in the system turn."""
        return self.traits.lists_tools or bool(self.traits.max_calls and self.format.tools)

    def expects_thought(self, prompt: str) -> bool:
        """Whether the model will reason after `prompt`, although that leaves the opening tag to it.

        A template that turns reasoning off by writing an empty thought, as Qwen3's does, has a model that
        otherwise starts every turn with one.
        """
        if not self.format.reasoning:
            return False
        _, thinking_on, thinking_off = self.samples.generation_prompts
        closes_to_skip = self.format.thought_after(thinking_off, prefilled=0) == "closed"
        starts_thinking_turn = bool(thinking_on) and prompt.endswith(thinking_on)
        return self.format.reasoning.start_optional or (closes_to_skip and starts_thinking_turn)

    def generation_prompt(self, prompt: str) -> str:
        """Return the end of `prompt` that opens the assistant's turn, if it has one."""
        return max(filter(prompt.endswith, self.samples.generation_prompts), key=len, default="")


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, config: FrontendConfig, placeholders: Mapping[str, str] | None = None
    ) -> None:
        """`placeholders` has the token for each of "image" and "video" that the model takes."""
        self._tokenizer = tokenizer
        self._placeholders = placeholders or {}
        self._config = config
        self._variables = {"documents": None} | tokenizer.named_tokens | config.default_chat_template_kwargs
        self._sources = _find_sources(tokenizer, config.chat_template)
        self._dialects = lru_cache(maxsize=16)(self._learn_dialect)
        if config.chat_template:
            if "{" not in self._source(has_tools=False):
                raise ConfigError(f"chat_template {config.chat_template} holds no Jinja template")
            try:
                compile_template(self._source(has_tools=False))
            except jinja2.TemplateError as error:
                raise ConfigError(f"chat_template is not valid Jinja: {error}") from None

    @property
    def exists(self) -> bool:
        return bool(self._sources)

    def dialect(
        self, has_tools: bool, chat_template: str | None = None, content_format: ContentFormatArg = None
    ) -> Dialect:
        """Return the dialect of a request. A `content_format` of None takes the configured one."""
        content_format = content_format or self._config.chat_template_content_format
        if content_format not in ("auto", "string", "openai"):
            field = "chat_template_content_format"
            raise RequestError(f"{field} must be auto, string or openai, not {content_format!r:.50}.", field)
        return self._dialects(str(chat_template or self._source(has_tools)), content_format)

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        content_format: ContentFormatArg = None,
        reasoning_effort: str | None = None,
    ) -> str:
        """Return the prompt for `messages`."""
        if not (chat_template or self._source(bool(tools))):
            raise RequestError("This model has no chat template: give one with --chat-template.", "messages")
        if chat_template and "{" not in str(chat_template):  # a file's name would become the whole prompt
            raise RequestError("chat_template must be the text of a Jinja template.", "chat_template")
        if not messages or not isinstance(messages, list | tuple):
            raise RequestError("messages must be a list of at least one message.", "messages")
        check_size("messages", len(messages), MAX_MESSAGES, "messages")
        if continue_final_message and add_generation_prompt:
            cause = "continue_final_message needs add_generation_prompt to be false."
            raise RequestError(cause, "continue_final_message")
        dialect = self.dialect(bool(tools), chat_template, content_format)
        messages = [template_message(each, dialect.content_format, self._placeholders) for each in messages]
        if continue_final_message:
            marker = _CONTINUE_MARKER + " "
            messages[-1]["content"] += [text_part(marker)] if dialect.content_format == "openai" else marker
        fitter = HistoryFitter(dialect.traits, dialect.format, dialect.content_format)
        variables = self._reasoning_variables(dialect.traits, reasoning_effort, chat_template_kwargs or {})
        variables |= {"tools": fitter.fit_tools(tools) if tools else None}
        variables |= {
            "messages": fitter.fit(messages, tools or []),
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            text = render_template(dialect.source, self._variables | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        return _cut_at_marker(text) if continue_final_message else text

    def _source(self, has_tools: bool) -> str:
        return (has_tools and self._sources.get("tool_use")) or self._sources.get("default", "")

    def _reasoning_variables(
        self, traits: Traits, effort: str | None, given: dict[str, Any]
    ) -> dict[str, Any]:
        """Return `given`, with the effort and the switch for reasoning in the terms of this template."""
        defaults = self._config.default_chat_template_kwargs
        variables: dict[str, Any] = {}
        if isinstance(enabled := given.get("enable_thinking", effort != "none" if effort else None), bool):
            variables = thinking_variables(enabled)
        elif isinstance(enabled := defaults.get("enable_thinking"), bool):
            variables = thinking_variables(enabled) | defaults
        takes_only_some = 0 < len(traits.efforts) < len(EFFORTS)
        if takes_only_some and not effort and enabled is not None and "reasoning_effort" not in defaults:
            # Where "none" is an effort, the effort is the template's switch.
            effort = ("high" if enabled else "none") if "none" in traits.efforts else None
        if takes_only_some and effort in EFFORTS:
            higher = (each for each in EFFORTS[EFFORTS.index(effort) :] if each in traits.efforts)
            effort = next(higher, traits.efforts[-1])
        return variables | ({"reasoning_effort": effort} if effort else {}) | given

    def _learn_dialect(self, source: str, content_format: ContentFormat | Literal["auto"]) -> Dialect:
        render = partial(self._try_render, source)
        if content_format == "auto":
            content_format = "openai" if self._placeholders else self._probe_content_format(source)
        prober = Prober(render, source, content_format)
        samples = prober.samples()
        sources = FormatSources(
            tool_call_parser=self._config.tool_call_parser,
            reasoning_parser=self._config.reasoning_parser,
            response_template=self._tokenizer.config.get("response_template"),
            added_tokens=self._tokenizer.added_tokens,
        )
        return Dialect(source, content_format, prober.traits(), samples, find_format(samples, sources))

    def _try_render(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return render_template(source, self._variables | variables | {"messages": messages})
        except Exception:
            return ""

    def _probe_content_format(self, source: str) -> ContentFormat:
        """Choose a string, unless the template shows some role's text only when it comes as parts."""

        def shown(content: Any) -> int:
            counts = []
            for roles in (["user"], ["user", "assistant", "user"], ["system", "user", "assistant", "user"]):
                messages = [{"role": role, "content": content} for role in roles]
                text = self._try_render(source, messages, {"tools": None, "add_generation_prompt": True})
                counts.append(text.count(_PROBE_TEXT) - text.count(f"'text': '{_PROBE_TEXT}"))
            return sum(counts)

        return "openai" if shown([text_part(_PROBE_TEXT)]) > shown(_PROBE_TEXT) else "string"


def _cut_at_marker(text: str) -> str:
    """Return the prompt up to the end of the final message's text."""
    head, found, tail = text.rpartition(_CONTINUE_MARKER)
    if not found:
        raise RequestError("The chat template drops the final message.", "continue_final_message")
    # A template that trimmed the marker's space would have trimmed the message's too.
    return head if tail.startswith(" ") else head.rstrip()


def _find_sources(tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """Return the templates by name. `override` is the setting: a template, or the path of one."""
    if not override:
        return _stored_sources(tokenizer)
    if "{" in override and not os.path.isfile(override):  # noqa: PTH113 (Path raises on long names)
        return {"default": override}
    path = Path(override)
    if path.suffix.lower() != ".json":
        return {"default": read_text(path)}
    if not (stored := read_json(path).get("chat_template")):  # such as another checkpoint's tokenizer_config
        raise ConfigError(f"chat_template {path} is missing, or has no key chat_template")
    return _by_name(stored)


def _stored_sources(tokenizer: Tokenizer) -> dict[str, str]:
    """As in transformers, a template in a file of its own wins over one in a JSON file."""
    folder = tokenizer.path.parent
    sources = _by_name(tokenizer.config.get("chat_template"))
    sources |= _by_name(read_json(folder / "chat_template.json").get("chat_template"))
    files = {path.stem: path for path in (folder / NAMED_TEMPLATES_FOLDER).glob("*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    return sources | {name: read_text(path) for name, path in files.items()}


def _by_name(stored: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if stored and isinstance(stored, str) else dict(stored or {})
