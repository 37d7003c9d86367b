"""Turns a prompt and its parameters into sequences that the core can finish, or refuses them."""

import itertools
import random
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from paceline.frontend.assets import Assets
from paceline.frontend.grammar import Rules, checked_grammar, output_rules, spelled_out
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import (
    INT64,
    MAX_PROMPT_TOKENS,
    MAX_SEQUENCES,
    RequestError,
    SamplingParams,
    check_number,
)
from paceline.frontend.tokenizer import Detokenizer
from paceline.messages import EngineInfo, Grammar, LogitsProcessors, Media, Request, Sampling

GREEDY_BELOW = 1e-5
MAX_BIAS = 100.0
MAX_PRIORITY = 2**31 - 1
MAX_SALT_LENGTH = 1024
_NO_PROCESSORS = LogitsProcessors()

Task = Literal["generate", "embed", "classify", "score", "transcribe"]
_TASKS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "make embeddings",
    "classify": "classify text",
    "score": "score pairs of texts",
    "transcribe": "transcribe audio",
}


class InputProcessor:
    def __init__(
        self, assets: Assets, info: EngineInfo, seed: int | None, rank: int = 0, ranks: int = 1
    ) -> None:
        """`ranks` front ends share one step loop, so each takes every `ranks`th request id."""
        self.assets = assets
        self.tokenizer = assets.tokenizer
        self.info = info
        self._tasks: list[Task] = ["transcribe" if info.media == "audio" else info.task]
        if info.task == "embed" or (info.task == "classify" and info.vector_size == 1):
            self._tasks.append("score")
        self.next_id = itertools.count(rank, ranks).__next__
        # The system's generator has no state, so a restart, a replica or a fork cannot repeat another's seeds.
        self._seeds = random.SystemRandom() if seed is None else random.Random(f"{seed} {rank}")
        self.eos_ids = frozenset(id for id in assets.eos_ids if 0 <= id < info.vocab_size)
        self._token_ids: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]]

    def require(self, task: Task) -> None:
        if task not in self._tasks:
            able = " and ".join(_TASKS[own] for own in self._tasks)
            raise RequestError(f"This model cannot {_TASKS[task]}. It can {able}.", "model")

    def admit(
        self,
        prompts: list[str | list[int]],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
        rules: Rules | None = None,
        shown: Collection[str] = (),
        clip_output: bool = False,
        images: Collection[Any] = (),
        audio: Media | None = None,
        banned_first: Collection[int] = (),
    ) -> list[Sequence]:
        """One sequence for each of each prompt's `n` choices. They share their edits.

        `rules` replace the grammar that `params` ask for, and `shown` are special tokens to keep in the text.
        With `clip_output`, a `max_tokens` that runs past the context is shortened instead of refused.
        `images` or `audio` go with a single prompt. No output starts with a token of `banned_first`.
        """
        self.require("transcribe" if audio else "generate")
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(f"A request may ask for at most {MAX_SEQUENCES} completions.", "prompt")
        salt = check_placing(priority, cache_salt)
        media: tuple[Media, ...] = (audio,) if audio else ()
        if images:
            text, unplaced = self.with_images(prompts[0], images)
            prompts = [text]
        fitted = [self._fit(prompt, params, add_special_tokens, clip_output) for prompt in prompts]
        if sum(map(len, fitted)) * params.n > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"The tokens of all prompts, times n, may come to at most {MAX_PROMPT_TOKENS}.", "n"
            )
        if images and self.assets.images:
            media = self.assets.images.place(fitted[0], unplaced)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) is not None:
                check_number(name, count, True, 0, min(self.assets.config.max_logprobs, self.info.vocab_size))
        stop_ids = frozenset() if params.ignore_eos else self.eos_ids
        if params.stop_token_ids:
            self.check_ids("stop_token_ids", params.stop_token_ids)
            stop_ids = stop_ids.union(params.stop_token_ids)
        wanted = params.max_tokens
        if wanted is None:
            wanted = self.assets.sampling_defaults.get("max_tokens") or self.info.max_model_len
        hidden = self.tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if shown:
            hidden = hidden.difference(map(self.tokenizer.token_id, shown))
        logits_processors, sequences = self._logits_processors(params, rules, stop_ids, banned_first), []
        for token_ids, choice in itertools.product(fitted, range(params.n)):
            max_tokens = max(min(int(wanted), self.info.max_model_len - len(token_ids)), 1)
            sampling = self._sampling(params, choice)
            request = Request(
                self.next_id(),
                token_ids,
                max_tokens,
                sampling,
                stop_ids,
                int(priority),
                salt,
                logits_processors,
                media,
                index=len(sequences),
            )
            sequences.append(Sequence(request, params, Detokenizer(self.tokenizer, hidden)))
        return sequences

    def with_images(self, prompt: str | list[int], images: Collection[Any]) -> tuple[str, list[Media]]:
        if self.info.media != "image" or not self.assets.images:
            raise RequestError("This model does not take images.", "messages")
        if not isinstance(prompt, str):
            raise RequestError("A prompt with images must be text.", "prompt")
        return self.assets.images.expand(prompt, list(images), self.info)

    def check_ids(self, name: str, token_ids: list[int]) -> None:
        try:
            msgspec.convert(token_ids, self._token_ids)  # several times as fast as min and max
        except msgspec.ValidationError:
            size = self.info.vocab_size
            stray = next((id for id in token_ids if type(id) is not int or not 0 <= id < size), token_ids)
            message = f"{name} holds {stray!r:.50}, which is no token id in the vocabulary of {size}."
            raise RequestError(message, name) from None

    def _fit(
        self, prompt: str | list[int], params: SamplingParams, add_special_tokens: bool, clip_output: bool
    ) -> list[int]:
        """The prompt's tokens, once it is certain that they and the output fit in the context."""
        limit, keep = self.info.max_model_len, params.truncate_prompt_tokens
        wanted = 1 if params.max_tokens is None else params.max_tokens
        too_long = f"This model's maximum context length is {limit} tokens, but the request needs"
        if keep == -1:
            keep = limit - (wanted if wanted < limit else 1)
        if isinstance(prompt, str):
            text = prompt
            prompt, whole = self.tokenizer.encode_end(
                text, add_special_tokens, min(keep or INT64, limit + 1), "last"
            )
            if not whole and len(prompt) > limit:
                raise RequestError(f"{too_long} more: its prompt has {len(text)} characters.", "prompt")
        if keep:
            prompt = prompt[-keep:]
        if not prompt:
            raise RequestError("The prompt is empty: it needs at least one token.", "prompt")
        if len(prompt) + (min(wanted, 1) if clip_output else wanted) > limit:
            counts = f"{len(prompt) + wanted}: {len(prompt)} in the prompt and {wanted} for the output."
            raise RequestError(f"{too_long} {counts}", "prompt" if len(prompt) >= limit else "max_tokens")
        self.check_ids("prompt", prompt)
        return prompt

    def _logits_processors(
        self,
        params: SamplingParams,
        rules: Rules | None,
        stop_ids: frozenset[int],
        banned_first: Collection[int],
    ) -> LogitsProcessors | None:
        biases = params.logit_bias or {}
        for name in ("logit_bias", "allowed_token_ids"):
            if token_ids := getattr(params, name):
                self.check_ids(name, list(token_ids))
        if params.structured_outputs and not rules:
            rules = output_rules(params.structured_outputs)
        logits_processors = LogitsProcessors(
            repetition_penalty=float(params.repetition_penalty),
            frequency_penalty=float(params.frequency_penalty),
            presence_penalty=float(params.presence_penalty),
            logit_bias={id: max(-MAX_BIAS, min(float(bias), MAX_BIAS)) for id, bias in biases.items()},
            min_tokens=int(params.min_tokens) if stop_ids else 0,
            bad_words=[run for word in params.bad_words or () for run in self._spellings(word)],
            allowed_token_ids=list(set(params.allowed_token_ids or ())),
            banned_first=list(banned_first),
            grammar=self._grammar(rules) if rules else None,
            processors=tuple(params.logits_processors or ()),
        )
        return None if logits_processors == _NO_PROCESSORS else logits_processors

    def _grammar(self, rules: Rules) -> Grammar:
        size = max(self.info.vocab_size, self.tokenizer.size)  # either may be the larger
        rules = spelled_out(rules, self.tokenizer.added_tokens)
        return checked_grammar(rules, str(self.tokenizer.path), size, tuple(sorted(self.eos_ids)))

    def _spellings(self, word: str) -> list[list[int]]:
        """A word's tokens at the start of a text, and after a space."""
        runs = [self.tokenizer.encode(space + word.lstrip(), add_special_tokens=False) for space in ("", " ")]
        if not runs[0]:
            raise RequestError("A word in bad_words is blank.", "bad_words")
        self.check_ids("bad_words", runs[0] + runs[1])
        return runs

    def _sampling(self, params: SamplingParams, choice: int) -> Sampling:
        # Plain numbers, whatever the caller gave: the step loop decodes nothing else.
        logprobs = None if params.logprobs is None else int(params.logprobs)
        prompt_logprobs = None if params.prompt_logprobs is None else int(params.prompt_logprobs)
        if params.temperature < GREEDY_BELOW:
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


def check_placing(priority: int, cache_salt: str | None) -> str:
    """Checks what places a request in the queue and in the cache, and returns its salt."""
    check_number("priority", priority, True, -MAX_PRIORITY, MAX_PRIORITY)
    salt = "" if cache_salt is None else cache_salt
    if cache_salt == "" or not isinstance(salt, str) or len(salt) > MAX_SALT_LENGTH:
        raise RequestError(f"cache_salt must be text of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")
    return salt
