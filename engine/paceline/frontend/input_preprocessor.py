"""Turns prompts into the tokens and media that the engine takes, and checks that they fit in the context."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from paceline.frontend.assets import Assets
from paceline.frontend.encoder_decoder import encoder_input
from paceline.frontend.multimodal.prompts import MultiModalData, MultiModalPrompt
from paceline.frontend.params import INT64, ContextLengthError, RequestError, SamplingParams
from paceline.messages import EngineInfo, Media


class EnginePrompt(NamedTuple):
    token_ids: list[int]
    media: tuple[Media, ...] = ()

    @property
    def num_tokens(self) -> int:
        """Its own tokens, and those of a text encoder."""
        return len(self.token_ids) + sum(len(each.token_ids) for each in self.media)


class InputPreprocessor:
    """`clip_output` and `decoder_prompt` are as in `InputProcessor.admit`."""

    def __init__(self, assets: Assets, info: EngineInfo) -> None:
        self.assets, self.tokenizer, self.info = assets, assets.tokenizer, info
        self._token_id_list: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]]

    def for_decoder(
        self,
        prompts: list[str | list[int]],
        mm_data: MultiModalData | None,
        audio: Media | None,
        params: SamplingParams,
        add_special_tokens: bool,
        clip_output: bool,
        encode: Callable[[str], list[int]] | None,
    ) -> list[EnginePrompt]:
        """Tokenise prompts that the decoder reads, with any `encode` given. Media go with a single one."""

        def tokenize(prompt: str | list[int]) -> list[int]:
            return self._tokenize(prompt, params, add_special_tokens, clip_output, encode)

        if mm_data:
            mm_prompt = MultiModalPrompt(prompts[0], mm_data, self.assets, self.info)
            token_ids = tokenize(mm_prompt.text)
            return [EnginePrompt(token_ids, mm_prompt.locate(token_ids))]
        return [EnginePrompt(tokenize(each), (audio,) if audio else ()) for each in prompts]

    def for_encoder_decoder(
        self,
        prompts: list[str | list[int]],
        decoder_prompt: str | list[int] | None,
        params: SamplingParams,
        add_special_tokens: bool,
        clip_output: bool,
    ) -> list[EnginePrompt]:
        """Tokenise prompts that a text encoder reads. They share the decoder's prompt."""
        processor = self.assets.encoder_decoder
        assert processor
        if decoder_prompt is None and params.prompt_logprobs is not None:
            cause = "An encoder's prompt has no log-probabilities; only a decoder_prompt does."
            raise RequestError(cause, "prompt_logprobs")
        untruncated = replace(params, truncate_prompt_tokens=None)
        decoder_ids = self._tokenize(
            processor.decoder_prompt(decoder_prompt), untruncated, False, clip_output, None
        )
        inputs = []
        for prompt in prompts:
            token_ids = processor.encoder_prompt(
                prompt, params, add_special_tokens, self.info.max_media_length
            )
            self.check_ids("prompt", token_ids)
            inputs.append(EnginePrompt(decoder_ids, (encoder_input(token_ids),)))
        return inputs

    def check_ids(self, field: str, token_ids: list[int]) -> None:
        """Raise a RequestError unless every entry is a token id of the model."""
        try:
            msgspec.convert(token_ids, self._token_id_list)  # several times as fast as min and max
        except msgspec.ValidationError:
            size = self.info.vocab_size
            stray = next((id for id in token_ids if type(id) is not int or not 0 <= id < size), token_ids)
            message = f"{field} holds {stray!r:.50}, which is no token id in the vocabulary of {size}."
            raise RequestError(message, field) from None

    def _tokenize(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        add_special_tokens: bool,
        clip_output: bool,
        encode: Callable[[str], list[int]] | None,
    ) -> list[int]:
        """Return the prompt's tokens, truncated if asked, once they and the output fit in the context."""
        limit, keep = self.info.max_model_len, params.truncate_prompt_tokens
        output_tokens = 1 if params.max_tokens is None else params.max_tokens
        too_long = f"This model's maximum context length is {limit} tokens, but the request needs"
        cuts_right = params.truncation_side == "right"
        if keep == -1:  # Clients ask for far more output than they expect, so not all of it is reserved.
            reserved = min(output_tokens, limit // 2) if output_tokens < limit else 1
            keep, clip_output = limit - reserved, True
        is_text = isinstance(prompt, str)
        if isinstance(prompt, str):
            text = prompt
            prompt, is_complete = self.tokenizer.encode_bounded(
                text,
                add_special_tokens=add_special_tokens,
                max_tokens=min(keep or INT64, limit + 1),
                keep="first" if cuts_right else "last",
                encode_whole=encode,
            )
            if not is_complete and len(prompt) > limit:
                raise ContextLengthError(f"{too_long} more: its prompt has {len(text)} characters.", "prompt")
        if keep:
            prompt = prompt[:keep] if cuts_right else prompt[-keep:]
        if not prompt:
            raise RequestError("The prompt is empty: it needs at least one token.", "prompt")
        if len(prompt) + (min(output_tokens, 1) if clip_output else output_tokens) > limit:
            raise ContextLengthError(
                f"{too_long} {len(prompt) + output_tokens}: "
                f"{len(prompt)} in the prompt and {output_tokens} for the output.",
                "prompt" if len(prompt) >= limit else "max_tokens",
            )
        if not is_text or self.tokenizer.size > self.info.vocab_size:
            self.check_ids("prompt", prompt)
        return prompt
