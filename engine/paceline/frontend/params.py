"""Sampling and structured-output parameters, the limits on a request, and the checks that need no model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from paceline.messages import MAX_LOGIT_BIASES

MAX_SEQUENCES = 1024  # in one request: prompts times n
MAX_INPUTS = 2048  # in one pooling request
MAX_PROMPT_TOKENS = 2**22  # in all of a request's sequences together
MAX_TEXT = 2**22  # characters to tokenise at once, each of which takes over 100 bytes
MAX_MESSAGES = 2**15
MAX_STOPS = 64
MAX_BAD_WORDS = 256
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIAS = 100.0  # a larger one is clipped
MAX_PRIORITY = 2**31 - 1
MAX_CACHE_SALT_LENGTH = 1024
INT64 = 2**63 - 1


class RequestError(ValueError):
    """A request that cannot be served. `param` names the field at fault, and `status` is for HTTP."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class ContextLengthError(RequestError):
    """A prompt and its output do not fit in the context. Agents compact their history on this error."""


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """The form that an output must have. Set one of the first six."""

    json: str | dict[str, Any] | None = None
    """A JSON schema."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    """A regular expression."""
    choice: list[str] | None = None
    """One of these strings."""
    grammar: str | None = None
    """Lark or GBNF."""
    structural_tag: str | None = None
    """As JSON, in either of vLLM's shapes."""
    disable_any_whitespace: bool = False
    """Makes JSON compact."""
    disable_additional_properties: bool = False
    """vLLM's. Setting it is an error."""
    whitespace_pattern: str | None = None
    """vLLM's. Setting it is an error."""

    def __post_init__(self) -> None:
        _check_types(self, _STRUCTURED_OUTPUT_TYPES)
        if not all(isinstance(choice, str) for choice in self.choice or ()):
            raise RequestError("choice must hold only strings.", "structured_outputs")
        for name in ("disable_additional_properties", "whitespace_pattern"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported", "structured_outputs")
        forms = (
            self.json,
            self.json_object or None,
            self.regex,
            self.choice,
            self.grammar,
            self.structural_tag,
        )
        if sum(form is not None for form in forms) != 1 or self.choice == []:
            names = "json, json_object, regex, choice, grammar and structural_tag"
            raise RequestError(f"structured_outputs needs exactly one of {names}", "structured_outputs")


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    """All the tokens so far."""
    DELTA = 1
    """Only the new ones."""
    FINAL_ONLY = 2
    """There is one output, at the end."""


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to generate. The fields and their defaults are vLLM's."""

    n: int = 1
    """Choices for each prompt."""
    max_tokens: int | None = 16
    """None runs to the model's `max_new_tokens`, or to the end of the context."""
    min_tokens: int = 0
    """No end token is drawn before this many."""
    temperature: float = 1.0
    """Below 0.00001 is greedy."""
    top_p: float = 1.0
    """Keeps the likeliest tokens up to this share of the probability."""
    top_k: int = 0
    """Keeps this many tokens; 0 keeps all."""
    min_p: float = 0.0
    """Keeps the tokens that are at least this share as likely as the likeliest."""
    seed: int | None = None
    """Fixes each choice's noise. With None or -1 it is random, unless `LLM` was given a `seed`."""
    presence_penalty: float = 0.0
    """Lowers each token that is in the output."""
    frequency_penalty: float = 0.0
    """Lowers a token for each time that it is in the output."""
    repetition_penalty: float = 1.0
    """Scales down each token that is in the prompt or the output."""
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these token ids."""
    bad_words: list[str] | None = None
    """Each is banned as the tokenizer spells it, with and without a space before it."""
    allowed_token_ids: list[int] | None = None
    """Only these may be drawn."""
    structured_outputs: StructuredOutputsParams | None = None
    """The form that the output must have."""
    logits_processors: list[Callable[..., Any]] | None = None
    """Each takes (output ids, logits) or (prompt ids, output ids, logits), and returns logits."""
    stop: str | list[str] | None = None
    """Strings that end the output."""
    stop_token_ids: list[int] | None = None
    """Tokens that end the output."""
    ignore_eos: bool = False
    """Goes on past the model's end tokens."""
    include_stop_str_in_output: bool = False
    """Keeps the stop string or token in the text."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text."""
    spaces_between_special_tokens: bool = True
    """Has no effect."""
    detokenize: bool = True
    """False returns only token ids."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    """What each output of `AsyncLLM.generate` holds."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each output token."""
    prompt_logprobs: int | None = None
    """The same for each prompt token."""
    truncate_prompt_tokens: int | None = None
    """Cuts the prompt to this many tokens; -1 leaves room for the output, up to half the context."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that is cut. None is the left, but the right for an encoder's prompt."""
    thinking_token_budget: int | None = None
    """The most tokens of reasoning in a chat; -1 also means no limit."""

    def __post_init__(self) -> None:
        _check_types(self, _SAMPLING_TYPES)
        for name, (low, high, whole, optional) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or not optional:
                check_number(name, value, whole, low, high)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")
        _check_strings("stop", as_strings(self.stop), MAX_STOPS)
        _check_strings("bad_words", self.bad_words or [], MAX_BAD_WORDS)
        if self.stop and not self.detokenize:
            raise RequestError("stop needs detokenize to be true.", "stop")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens, {self.max_tokens}.", "min_tokens")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        if self.allowed_token_ids and self.structured_outputs:
            raise RequestError(
                "allowed_token_ids cannot be used with structured output.", "allowed_token_ids"
            )
        check_size("logit_bias", len(self.logit_bias or ()), MAX_LOGIT_BIASES, "tokens")
        check_size("stop_token_ids", len(self.stop_token_ids or ()), MAX_STOP_TOKEN_IDS, "tokens")
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, False, -math.inf, math.inf)


class _Range(NamedTuple):
    low: float
    high: float
    whole: bool = False
    optional: bool = False


_RANGES = {
    "n": _Range(1, MAX_SEQUENCES, whole=True),
    "max_tokens": _Range(0, INT64, whole=True, optional=True),
    "min_tokens": _Range(0, INT64, whole=True),
    "presence_penalty": _Range(-2, 2),
    "frequency_penalty": _Range(-2, 2),
    "repetition_penalty": _Range(1e-6, 1e6),
    "temperature": _Range(0, 1e6),
    "top_p": _Range(1e-30, 1),
    "top_k": _Range(-1, INT64, whole=True),
    "min_p": _Range(0, 1),
    "seed": _Range(-INT64 - 1, INT64, whole=True, optional=True),
    "logprobs": _Range(0, INT64, whole=True, optional=True),
    "prompt_logprobs": _Range(0, INT64, whole=True, optional=True),
    "truncate_prompt_tokens": _Range(-1, INT64, whole=True, optional=True),
    "thinking_token_budget": _Range(-1, INT64, whole=True, optional=True),
}
# The types that a field may have besides None. A string where a list belongs would be read letter by letter.
_LIST = (list, tuple, set)
_SAMPLING_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("bad_words", "allowed_token_ids", "stop_token_ids", "logits_processors"), _LIST),
    "stop": (str, *_LIST),
    "logit_bias": (dict,),
    "structured_outputs": (StructuredOutputsParams,),
}
_STRUCTURED_OUTPUT_TYPES: dict[str, tuple[type, ...]] = {
    "json": (dict, str),
    "regex": (str,),
    "choice": _LIST,
    "grammar": (str,),
    "structural_tag": (str,),
}


def as_strings(given: str | list[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else given or []


def check_number(name: str, value: float, whole: bool, low: float, high: float) -> None:
    """Raise a RequestError unless `value` is a number from `low` to `high`, and an integer if `whole`."""
    # The built-in types come first because a check against an abstract class is slow.
    if not (isinstance(value, (int, Integral) if whole else (float, int, Real)) and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        span = f"of at least {low}" if high == INT64 and abs(low) < 2 else f"from {low} to {high}"
        raise RequestError(f"{name} must be {kind} {span}, not {value!r}.", name)


def check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RequestError(f"{name} may hold at most {limit} {unit}, not {size}.", name)


def check_priority(priority: int) -> None:
    check_number("priority", priority, True, -MAX_PRIORITY, MAX_PRIORITY)


def check_cache_salt(salt: str | None) -> None:
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_CACHE_SALT_LENGTH):
        raise RequestError(
            f"cache_salt must be text of 1 to {MAX_CACHE_SALT_LENGTH} characters.", "cache_salt"
        )


def _check_types(params: object, types: dict[str, tuple[type, ...]]) -> None:
    for name, allowed in types.items():
        if (value := getattr(params, name)) is not None and not isinstance(value, allowed):
            names = " or ".join(kind.__name__ for kind in allowed)
            raise RequestError(f"{name} must be a {names}, not {value!r:.50}.", name)


def _check_strings(name: str, strings: list[str], limit: int) -> None:
    check_size(name, len(strings), limit, "strings")
    if not all(isinstance(string, str) and 0 < len(string) <= MAX_STOP_LENGTH for string in strings):
        raise RequestError(f"Each string in {name} must have 1 to {MAX_STOP_LENGTH} characters.", name)
