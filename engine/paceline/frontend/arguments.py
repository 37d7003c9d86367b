"""Reads the arguments of the Python API."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.multimodal.prompts import MultiModalData
from paceline.frontend.options import split_options
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.settings import FrontendConfig


class TextPrompt(TypedDict):
    """A prompt as text. A plain string is one too."""

    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]
    """Under "image", a Pillow image or a URL; under "video", a URL or frames. Either may be a list of
    them."""
    mm_processor_kwargs: NotRequired[dict[str, Any]]
    """How its videos are sampled."""
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""


class TokensPrompt(TypedDict):
    """A prompt as token ids. A plain list is one too."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: str | list[int] | TextPrompt | TokensPrompt
    decoder_prompt: NotRequired[str | list[int] | TextPrompt | TokensPrompt | None]


Prompt = str | list[int] | TextPrompt | TokensPrompt | ExplicitEncoderDecoderPrompt


def read_options(model: str, options: dict[str, Any]) -> tuple[EngineConfig, Assets]:
    """Return the engine's settings and the front end's files, from the keyword arguments of `LLM`."""
    options.pop("disable_log_stats", None)
    engine, frontend = split_options({"model": model, **options}, EngineConfig, FrontendConfig)
    if engine.lora_modules:
        raise ConfigError("lora_modules is for the server; give each call a lora_request")
    return engine, Assets(engine, frontend)


def refuse_unsupported(options: dict[str, Any]) -> None:
    """Refuse vLLM's other arguments, such as `tokenization_kwargs`, unless they are None."""
    for name, value in options.items():
        if value is not None and name != "concurrency_limit":  # which bounds only vLLM's memory
            hint = " here: give it to SamplingParams" if name in SamplingParams.__annotations__ else ""
            raise RequestError(f"{name} is not supported{hint}.", name)


def as_prompt_list(prompts: Any) -> list[Any]:
    """Return a list of prompts, given one prompt or several."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def copy_sampling_params(params: Any) -> SamplingParams:
    """Return a copy, which is validated again and is safe from the caller's later changes."""
    if not isinstance(params, SamplingParams):
        raise RequestError(
            f"sampling_params must be a SamplingParams, not {params!r:.50}.", "sampling_params"
        )
    copy = replace(params)
    copy.stop_token_ids = copy.stop_token_ids and list(map(_python_int, copy.stop_token_ids))
    copy.allowed_token_ids = copy.allowed_token_ids and list(map(_python_int, copy.allowed_token_ids))
    copy.logit_bias = copy.logit_bias and {_python_int(id): bias for id, bias in copy.logit_bias.items()}
    return copy


def _python_int(token_id: Any) -> Any:
    """Convert a NumPy integer, since the input processor accepts only Python's."""
    return int(token_id) if isinstance(token_id, Integral) else token_id


def read_prompt(prompt: Any) -> tuple[str | list[int], str | None, MultiModalData]:
    """Return a prompt's text or token ids, its cache salt and its media."""
    salt, mm_data = None, MultiModalData()
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - {*TextPrompt.__annotations__, *TokensPrompt.__annotations__}:
            hint = " Give messages to chat()." if "role" in unknown else ""
            raise RequestError(
                f"A prompt with {', '.join(sorted(unknown))} is not supported.{hint}", "prompt"
            )
        mm_data = MultiModalData.read(prompt.get("multi_modal_data"), prompt.get("mm_processor_kwargs"))
        prompt, salt = prompt.get("prompt_token_ids", prompt.get("prompt")), prompt.get("cache_salt")
    if not isinstance(prompt, str):
        try:
            ids: Any = None if isinstance(prompt, bytes) else prompt  # bytes would pass as a list of integers
            prompt = list(map(operator.index, ids))
        except TypeError:
            raise RequestError("A prompt must be text or a list of token ids.", "prompt") from None
    return prompt, salt, mm_data


def _split_encoder_decoder(
    input_processor: InputProcessor, prompt: Any
) -> tuple[Any, str | list[int] | None]:
    """Return a prompt without its decoder's part, and that part's text or token ids if it has one."""
    if not (isinstance(prompt, Mapping) and "encoder_prompt" in prompt):
        return prompt, None
    if not input_processor.encoder_decoder:
        raise RequestError("encoder_prompt needs an encoder-decoder text model.", "prompt")
    if unknown := prompt.keys() - ExplicitEncoderDecoderPrompt.__annotations__.keys():
        raise RequestError(
            f"A prompt with encoder_prompt cannot have {', '.join(sorted(unknown))}.", "prompt"
        )
    if prompt.get("decoder_prompt") is None:
        return prompt["encoder_prompt"], None
    decoder_prompt, salt, mm_data = read_prompt(prompt["decoder_prompt"])
    if salt or mm_data:
        raise RequestError("decoder_prompt takes only text or token ids.", "prompt")
    return prompt["encoder_prompt"], decoder_prompt


def process_prompt(
    input_processor: InputProcessor,
    prompt: Any,
    params: SamplingParams,
    priority: int = 0,
) -> tuple[str | None, list[Sequence]]:
    """Validate and tokenise a prompt. Return its text (None for token ids), and its choices' sequences."""
    prompt, decoder_prompt = _split_encoder_decoder(input_processor, prompt)
    prompt, salt, mm_data = read_prompt(prompt)
    choices = input_processor.admit(
        [prompt],
        params,
        priority=priority,
        cache_salt=salt,
        clip_output=True,
        mm_data=mm_data,
        decoder_prompt=decoder_prompt,
    )
    return prompt if isinstance(prompt, str) else None, choices


def per_prompt(name: str, given: Any, count: int) -> list[Any]:
    """Return a value for each prompt, from an argument that is one value for all or a list of them."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return list(given)
