"""The prompts of an encoder-decoder text model such as BART or T5, and its checkpoint's rules for outputs.

A request's text goes to the encoder, as a `Media`. The engine's own prompt is the decoder's.
"""

from hashlib import sha256
from typing import Annotated, Any

import msgspec
import numpy as np

from paceline.config import convert_settings
from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.params import ContextLengthError, RequestError, SamplingParams
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import LogitsProcessors, Media

MODEL_TYPES = ("bart", "t5")

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _SpecialTokens(msgspec.Struct):
    decoder_start_token_id: Count
    forced_bos_token_id: Count | None = None


class _OutputRules(msgspec.Struct):
    """As in transformers, the lengths count the decoder's prompt too."""

    min_length: Count | None = None
    max_length: Count | None = None
    no_repeat_ngram_size: Count | None = None
    forced_eos_token_id: int | list[int] | None = None


class EncoderDecoderProcessor:
    def __init__(
        self, tokenizer: Tokenizer, model_settings: dict[str, Any], generation_config: dict[str, Any]
    ) -> None:
        """`model_settings` are the checkpoint's own. `generation_config` is the one that the flags choose."""
        self._tokenizer = tokenizer
        self._tokens = convert_settings(model_settings, _SpecialTokens, "generation_config")
        self._rules = convert_settings(generation_config, _OutputRules, "generation_config")

    @property
    def default_max_tokens(self) -> int | None:
        """Return what `max_length` leaves of the tokens that `max_tokens` counts."""
        if not self._rules.max_length:
            return None
        uncounted = 1 if self._rules.forced_eos_token_id is not None else len(self.decoder_prompt(None))
        return max(self._rules.max_length - uncounted, 1)

    def num_counted_prompt_tokens(self, given: str | list[int] | None, rules: LogitsProcessors | None) -> int:
        """Return 1 if a forced first token counts towards `max_tokens`, and otherwise 0.

        transformers generates that token, so counting it puts the forced last token in the same place.
        """
        is_forced = self._tokens.forced_bos_token_id is not None and len(self._started(given)) == 1
        return int(is_forced and bool(rules and rules.forced_last))

    def encoder_prompt(
        self, prompt: str | list[int], params: SamplingParams, add_special_tokens: bool, limit: int
    ) -> list[int]:
        """Return the encoder's tokens, truncated if asked. A text keeps its special tokens."""
        keep, cuts_left = params.truncate_prompt_tokens, params.truncation_side == "left"
        add_special_tokens &= isinstance(prompt, str)
        num_special = len(self._tokenizer.build_input([[]], True)[0]) if add_special_tokens else 0
        if isinstance(prompt, str):
            prompt, _ = self._tokenizer.encode_bounded(
                prompt, add_special_tokens=False, max_tokens=limit + 1, keep="last" if cuts_left else "first"
            )
        if keep:
            room = (limit if keep == -1 else keep) - num_special
            if room < 1:
                cause = (
                    f"truncate_prompt_tokens must leave room for more than the {num_special} special tokens."
                )
                raise RequestError(cause, "truncate_prompt_tokens")
            prompt = prompt[-room:] if cuts_left else prompt[:room]
        token_ids = self._tokenizer.build_input([prompt], True)[0] if add_special_tokens else prompt
        if not token_ids:
            raise RequestError("The prompt is empty: it needs at least one token.", "prompt")
        if len(token_ids) > limit:
            cause = f"This model's maximum context length is {limit} tokens, and the prompt has more."
            raise ContextLengthError(f"{cause} truncate_prompt_tokens of -1 cuts it to fit.", "prompt")
        return token_ids

    def decoder_prompt(self, given: str | list[int] | None) -> list[int]:
        """Return the decoder's prompt, which begins with its start token. A forced first token joins it."""
        token_ids, forced = self._started(given), self._tokens.forced_bos_token_id
        return [*token_ids, forced] if len(token_ids) == 1 and forced is not None else token_ids

    def with_output_rules(
        self, own: LogitsProcessors | None, decoder_prompt: list[int], stop_ids: frozenset[int]
    ) -> LogitsProcessors | None:
        """Add the checkpoint's rules to a request's `own`, unless those say which outputs are allowed."""
        processors = own or LogitsProcessors()
        min_tokens = max((self._rules.min_length or 0) - len(decoder_prompt), 0) if stop_ids else 0
        ngram_size = self._rules.no_repeat_ngram_size or 0
        forced = self._rules.forced_eos_token_id
        # Under ignore_eos there is none, so that the output has all of max_tokens.
        forced_last = sorted(stop_ids.intersection(forced if isinstance(forced, list) else [forced]))
        if (
            processors.grammar
            or processors.allowed_token_ids
            or not (min_tokens or ngram_size or forced_last)
        ):
            return own
        return msgspec.structs.replace(
            processors,
            min_tokens=processors.min_tokens or min_tokens,
            no_repeat_ngram_size=ngram_size,
            forced_last=forced_last,
        )

    def _started(self, given: str | list[int] | None) -> list[int]:
        """Return a decoder prompt's tokens, with the start token before them if it is not there yet."""
        token_ids = (
            self._tokenizer.encode(given, add_special_tokens=False) if isinstance(given, str) else given or []
        )
        start = self._tokens.decoder_start_token_id
        return token_ids if token_ids[:1] == [start] else [start, *token_ids]


def encoder_input(token_ids: list[int]) -> Media:
    key = sha256(np.array(token_ids, np.int32).tobytes()).digest()
    return Media(key=key, start=0, length=len(token_ids), shape=(), values=b"", token_ids=tuple(token_ids))


class NewTextDetokenizer(Detokenizer):
    """For an output that continues no text. SentencePiece's first word then has no space before it."""

    __slots__ = ("_tokenizer",)

    def __init__(self, tokenizer: Tokenizer, skipped_ids: frozenset[int]) -> None:
        super().__init__(tokenizer.pieces, skipped_ids)
        self._tokenizer: Tokenizer | None = tokenizer  # until the text has begun

    def step(self, token_id: int) -> str:
        text = super().step(token_id)
        if not self._tokenizer or token_id in self._skipped_ids:
            return text
        alone, self._tokenizer = self._tokenizer.decode([token_id]), None
        return alone if text == " " + alone else text
