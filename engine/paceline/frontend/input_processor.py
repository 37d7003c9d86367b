"""Validates prompts and their parameters, and turns them into requests that the engine can finish."""

import itertools
import random
from collections.abc import Collection
from functools import cached_property, lru_cache, partial
from typing import Literal

from paceline.frontend.assets import Assets
from paceline.frontend.chat.prompt_encoder import CACHED_BYTES_PER_KV_TOKEN, MAX_CACHED_BYTES, PromptEncoder
from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.encoder_decoder import NewTextDetokenizer
from paceline.frontend.input_preprocessor import InputPreprocessor
from paceline.frontend.multimodal.prompts import MultiModalData
from paceline.frontend.no_tokenizer import refuse_text_params
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import (
    MAX_LOGIT_BIAS,
    MAX_PROMPT_TOKENS,
    MAX_SEQUENCES,
    RequestError,
    SamplingParams,
    check_cache_salt,
    check_number,
    check_priority,
)
from paceline.frontend.satisfiability import refuse_unsatisfiable
from paceline.frontend.structured_output.compiler import Vocabulary, compile_grammar
from paceline.frontend.structured_output.constraints import Constraint, constraint_from_params
from paceline.messages import EngineInfo, LogitsProcessors, Media, Request, Sampling

GREEDY_TEMPERATURE = 1e-5  # any lower temperature means greedy decoding
_NO_PROCESSORS = LogitsProcessors()

Task = Literal["generate", "embed", "classify", "score", "transcribe"]
_TASK_DESCRIPTIONS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "make embeddings",
    "classify": "classify text",
    "score": "score pairs of texts",
    "transcribe": "transcribe audio",
}


class InputProcessor:
    def __init__(
        self,
        assets: Assets,
        info: EngineInfo,
        seed: int | None,
        front_end_index: int = 0,
        num_front_ends: int = 1,
    ) -> None:
        """Front ends that share an engine also share its request ids, so each takes every nth.

        `seed` fixes the seeds of requests that bring none.
        """
        self.assets = assets
        self.tokenizer = assets.tokenizer
        self.info = info
        self.encoder_decoder = assets.encoder_decoder if info.max_media_length else None
        self.next_id = itertools.count(front_end_index, num_front_ends).__next__
        self.eos_ids = frozenset(id for id in assets.eos_ids if 0 <= id < info.vocab_size)
        self._tasks: list[Task] = ["transcribe" if info.media == "audio" else info.task]
        if info.task == "embed" or (info.task == "classify" and info.vector_size == 1):
            self._tasks.append("score")
        # The system's generator has no state, so no restart, replica or fork repeats another's seeds.
        self._seeds = random.SystemRandom() if seed is None else random.Random(f"{seed} {front_end_index}")
        self._preprocessor = InputPreprocessor(assets, info)
        self.check_ids = self._preprocessor.check_ids
        self._vocabulary = Vocabulary(
            tokenizer_file=str(self.tokenizer.path.absolute()),
            size=max(info.vocab_size, self.tokenizer.size),  # either may be the larger
            eos_ids=tuple(sorted(self.eos_ids)),
            added_tokens=self.tokenizer.added_tokens,
            control_tokens=self.tokenizer.control_tokens,
        )
        self._skipped_token_ids = lru_cache(maxsize=64)(self._special_ids_outside)

    def require(self, task: Task) -> None:
        """Raise a RequestError unless the model can do `task`."""
        if task not in self._tasks:
            supported = " and ".join(_TASK_DESCRIPTIONS[each] for each in self._tasks)
            raise RequestError(f"This model cannot {_TASK_DESCRIPTIONS[task]}. It can {supported}.", "model")

    def admit(
        self,
        prompts: list[str | list[int]],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
        constraint: Constraint | None = None,
        markup: Collection[str] = (),
        generation_prompt: str | None = None,
        clip_output: bool = False,
        mm_data: MultiModalData | None = None,
        audio: Media | None = None,
        banned_first: Collection[int] = (),
        decoder_prompt: str | list[int] | None = None,
    ) -> list[Sequence]:
        """Return `params.n` sequences for each prompt, in order. They share their logits processors.

        Args:
            constraint: takes the place of `params.structured_outputs`.
            markup: text whose special tokens stay despite `skip_special_tokens`, for a parser to read.
            generation_prompt: given for a chat, as the end of its prompt that opens the assistant's turn.
            clip_output: shorten a `max_tokens` that runs past the context, instead of refusing it.
            mm_data, audio: go with a single prompt.
            banned_first: token ids that the output may not start with.
            decoder_prompt: for an encoder-decoder model, whose encoder takes the `prompts`.
        """
        self.require("transcribe" if audio else "generate")
        if self.assets.config.skip_tokenizer_init:
            refuse_text_params(params)
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(f"A request may ask for at most {MAX_SEQUENCES} completions.", "prompt")
        check_priority(priority)
        check_cache_salt(cache_salt)
        if self.encoder_decoder and not mm_data:  # media are refused below, as by any model that takes none
            inputs = self._preprocessor.for_encoder_decoder(
                prompts, decoder_prompt, params, add_special_tokens, clip_output
            )
        else:
            is_chat = generation_prompt is not None and not add_special_tokens
            encode = partial(self.encode_chat, cache_salt=cache_salt) if is_chat else None
            inputs = self._preprocessor.for_decoder(
                prompts, mm_data, audio, params, add_special_tokens, clip_output, encode
            )
        generation_prompt_len = len(self.encode_chat(generation_prompt)) if generation_prompt else 0
        if sum(each.num_tokens for each in inputs) * params.n > MAX_PROMPT_TOKENS:
            cause = f"The tokens of all prompts, times n, may come to at most {MAX_PROMPT_TOKENS}."
            raise RequestError(cause, "n")
        self._check_logprobs(params)
        if params.structured_outputs and not constraint:
            constraint = constraint_from_params(params.structured_outputs)
        stop_ids = self._stop_token_ids(params)
        logits_processors = self._logits_processors(params, constraint, stop_ids, banned_first)
        num_counted = 0  # the prompt's tokens that count towards max_tokens
        if self.encoder_decoder:
            decoder_ids = self.encoder_decoder.decoder_prompt(decoder_prompt)
            logits_processors = self.encoder_decoder.with_output_rules(
                logits_processors, decoder_ids, stop_ids
            )
            num_counted = self.encoder_decoder.num_counted_prompt_tokens(decoder_prompt, logits_processors)
        markup = (*markup, *(constraint.markup if constraint else ()))
        skipped_ids = self._skipped_token_ids(markup) if params.skip_special_tokens else frozenset[int]()

        sequences: list[Sequence] = []
        for (token_ids, media), choice in itertools.product(inputs, range(params.n)):
            request = Request(
                id=self.next_id(),
                prompt=token_ids,
                max_tokens=self._max_tokens(params, len(token_ids), num_counted),
                sampling=self._sampling(params, choice),
                stop_token_ids=stop_ids,
                priority=int(priority),
                cache_salt=cache_salt or "",
                logits_processors=logits_processors,
                media=media,
                index=len(sequences),
                generation_prompt_len=min(generation_prompt_len, len(token_ids)),
            )
            detokenizer = Detokenizer(self.tokenizer.pieces, skipped_ids)
            if self.encoder_decoder and not (decoder_prompt or constraint):
                detokenizer = NewTextDetokenizer(self.tokenizer, skipped_ids)
            sequences.append(Sequence(request, params, detokenizer, constraint))
        return sequences

    def encode_chat(self, prompt: str, cache_salt: str | None = None) -> list[int]:
        """Return the ids of a chat's prompt. Only messages that no earlier prompt had cost time."""
        return self._prompt_encoder.encode(prompt, cache_salt)

    @cached_property
    def _prompt_encoder(self) -> PromptEncoder:
        sample = self.assets.template.dialect(has_tools=True).samples.conversation
        max_bytes = min(CACHED_BYTES_PER_KV_TOKEN * self.info.kv_cache_tokens, MAX_CACHED_BYTES)
        return PromptEncoder(self.tokenizer, sample, max_bytes)

    def _max_tokens(self, params: SamplingParams, prompt_length: int, num_counted: int) -> int:
        max_tokens = params.max_tokens
        if max_tokens is None:
            max_tokens = self.assets.sampling_defaults.get("max_tokens") or self.info.max_model_len
        return max(min(int(max_tokens) - num_counted, self.info.max_model_len - prompt_length), 1)

    def _check_logprobs(self, params: SamplingParams) -> None:
        most = min(self.assets.config.max_logprobs, self.info.vocab_size)
        for field in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, field)) is not None:
                check_number(field, count, True, 0, most)

    def _stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        stop_ids = frozenset() if params.ignore_eos else self.eos_ids
        if not params.stop_token_ids:
            return stop_ids
        self.check_ids("stop_token_ids", params.stop_token_ids)
        return stop_ids.union(params.stop_token_ids)

    def _special_ids_outside(self, markup: tuple[str, ...]) -> frozenset[int]:
        """Return the tokens that add nothing to the output's text."""
        text = "\0".join(markup)
        kept = [token for token in self.tokenizer.added_tokens if token in text]
        return self.tokenizer.special_ids.difference(map(self.tokenizer.token_id, kept))

    def _logits_processors(
        self,
        params: SamplingParams,
        constraint: Constraint | None,
        stop_ids: frozenset[int],
        banned_first: Collection[int],
    ) -> LogitsProcessors | None:
        for field in ("logit_bias", "allowed_token_ids"):
            if token_ids := getattr(params, field):
                self.check_ids(field, list(token_ids))
        biases = (params.logit_bias or {}).items()
        processors = LogitsProcessors(
            repetition_penalty=float(params.repetition_penalty),
            frequency_penalty=float(params.frequency_penalty),
            presence_penalty=float(params.presence_penalty),
            logit_bias={id: max(-MAX_LOGIT_BIAS, min(float(bias), MAX_LOGIT_BIAS)) for id, bias in biases},
            min_tokens=int(params.min_tokens) if stop_ids else 0,
            bad_words=[ids for word in params.bad_words or () for ids in self._bad_word_ids(word)],
            allowed_token_ids=list(set(params.allowed_token_ids or ())),
            banned_first=list(banned_first),
            grammar=compile_grammar(constraint, self._vocabulary) if constraint else None,
            processors=tuple(params.logits_processors or ()),
        )
        if processors == _NO_PROCESSORS:
            return None
        refuse_unsatisfiable(params, processors, constraint, stop_ids)
        return processors

    def _bad_word_ids(self, word: str) -> list[list[int]]:
        """Return a word's tokens at the start of a text, and its tokens after a space."""
        word = word.lstrip()
        at_start = self.tokenizer.encode(word, add_special_tokens=False)
        after_space = self.tokenizer.encode(" " + word, add_special_tokens=False)
        if not at_start:
            raise RequestError("A word in bad_words is blank.", "bad_words")
        self.check_ids("bad_words", at_start + after_space)
        return [at_start, after_space]

    def _sampling(self, params: SamplingParams, choice: int) -> Sampling:
        # The caller may have given NumPy's numbers, and only Python's can be sent to the engine.
        logprobs = None if params.logprobs is None else int(params.logprobs)
        prompt_logprobs = None if params.prompt_logprobs is None else int(params.prompt_logprobs)
        if params.temperature < GREEDY_TEMPERATURE:
            return Sampling(logprobs=logprobs, prompt_logprobs=prompt_logprobs)
        seeds = self._seeds if params.seed in (None, -1) else random.Random(f"{params.seed} {choice}")
        return Sampling(
            temperature=float(params.temperature),
            top_k=int(params.top_k) if 0 < params.top_k < self.info.vocab_size else 0,
            top_p=float(params.top_p),
            min_p=float(params.min_p),
            seed=seeds.getrandbits(63),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
