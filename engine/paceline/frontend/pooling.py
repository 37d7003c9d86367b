"""Input processing for pooling requests (embeddings, labels, scores), which get one vector an input."""

from array import array
from dataclasses import dataclass
from functools import cache
from math import hypot
from operator import mul
from typing import Any, Literal

from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import (
    INT64,
    MAX_INPUTS,
    MAX_PROMPT_TOKENS,
    MAX_TEXT,
    RequestError,
    SamplingParams,
    check_cache_salt,
    check_number,
    check_priority,
)
from paceline.messages import Pooling, Request

Input = str | list[int] | tuple[str, str]  # a text, token ids, or a cross-encoder's query and document
_NO_OUTPUT_TOKENS = SamplingParams(max_tokens=0)


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """How to pool. The fields are vLLM's, but for `prompt_name`, which is sentence-transformers'."""

    use_activation: bool | None = None
    """False gives embeddings that are not normalised, and logits for scores."""
    dimensions: int | None = None
    """Keeps an embedding's first values."""
    truncate_prompt_tokens: int | None = None
    """Cuts an input to this many tokens; -1 keeps as many as fit."""
    truncation_side: Literal["left", "right"] = "right"
    """The end that is cut."""
    add_special_tokens: bool = True
    """Adds the tokenizer's special tokens around a text."""
    prompt_name: str | None = None
    """The checkpoint's prompt to put before a text. None is its default, and "" is none."""

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens is not None:
            check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, True, -1, INT64)
        if self.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")
        if not isinstance(self.prompt_name, str | None):
            raise RequestError("prompt_name must be a string.", "prompt_name")


def admit_inputs(
    input_processor: InputProcessor,
    inputs: list[Input],
    params: PoolingParams,
    priority: int = 0,
    cache_salt: str | None = None,
) -> list[Sequence]:
    """Validate and tokenise a pooling request, and return one sequence for each input."""
    check_priority(priority)
    check_cache_salt(cache_salt)
    info = input_processor.info
    if params.dimensions is not None:
        if info.task != "embed":
            raise RequestError("dimensions needs an embedding model.", "dimensions")
        check_number("dimensions", params.dimensions, True, 1, info.vector_size)
    encoder = _InputEncoder(input_processor, params)
    detokenizer = Detokenizer(input_processor.tokenizer.pieces)
    sequences: list[Sequence] = []
    total_tokens = 0
    for each in inputs:
        token_ids, token_types = encoder.encode(each)
        total_tokens += len(token_ids)
        if total_tokens > MAX_PROMPT_TOKENS:
            raise RequestError(f"The inputs may come to at most {MAX_PROMPT_TOKENS} tokens.", "input")
        pooling = Pooling(
            activation=None if params.use_activation is None else bool(params.use_activation),
            dimensions=params.dimensions and int(params.dimensions),
            skipped_tokens=encoder.unpooled_tokens if isinstance(each, str) else 0,
        )
        request = Request(
            id=input_processor.next_id(),
            prompt=token_ids,
            max_tokens=1,
            priority=priority,
            cache_salt=cache_salt or "",
            pooling=pooling,
            token_types=token_types if 0 < max(token_types) < info.token_types else [],
            index=len(sequences),
        )
        sequences.append(Sequence(request, _NO_OUTPUT_TOKENS, detokenizer))
    return sequences


def check_count(field: str, count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise RequestError(f"{field} must hold 1 to {MAX_INPUTS} entries, not {count}.", field)


def vector(sequence: Sequence) -> list[float]:
    """Return a finished pooling sequence's result."""
    return array("f", sequence.vector).tolist()


class ScoringPairs:
    """Queries and documents to score: by a cross-encoder, or by the cosine of their embeddings."""

    def __init__(self, input_processor: InputProcessor, queries: Any, documents: Any) -> None:
        queries, documents = ([side] if isinstance(side, str) else side for side in (queries, documents))
        for side in (queries, documents):
            if not isinstance(side, list | tuple) or not all(isinstance(text, str) for text in side):
                raise RequestError("Queries and documents must be text, or lists of texts.", "documents")
        if len(queries) not in (1, len(documents)):
            counts = f"{len(queries)} queries and {len(documents)} documents"
            raise RequestError(f"Give one query, or one for each document, not {counts}.", "queries")
        self.documents: list[str] = list(documents)
        self._num_queries = len(queries)
        self._is_cross_encoder = input_processor.info.task == "classify"
        self.inputs: list[Input] = [*queries, *documents]
        if self._is_cross_encoder:
            self.inputs = [(queries[index % len(queries)], text) for index, text in enumerate(documents)]

    def scores(self, sequences: list[Sequence]) -> list[float]:
        """Return each document's score, given the finished sequences of `inputs`."""
        vectors = list(map(vector, sequences))
        if self._is_cross_encoder:
            return [score for (score,) in vectors]
        queries, documents = vectors[: self._num_queries], vectors[self._num_queries :]
        return [_cosine(queries[index % len(queries)], each) for index, each in enumerate(documents)]


def _cosine(one: list[float], other: list[float]) -> float:
    return sum(map(mul, one, other)) / (hypot(*one) * hypot(*other) or 1.0)


class _InputEncoder:
    """Prepares inputs as sentence-transformers does: prompt, case, truncation, special tokens."""

    def __init__(self, input_processor: InputProcessor, params: PoolingParams) -> None:
        self._check_ids = input_processor.check_ids
        self._tokenizer = input_processor.tokenizer
        self._settings = input_processor.assets.text_settings
        self._max_model_len = input_processor.info.max_model_len
        self._params = params
        self._prompt = self._find_prompt(params.prompt_name)
        self.unpooled_tokens = 0 if self._settings.include_prompt else self._count_prompt_tokens()
        # One query comes with each of its documents.
        self._text_tokens = cache(self._tokenize)
        self._full_length = cache(lambda text: len(self._tokenizer.encode(text[:MAX_TEXT], False)))

    def encode(self, given: Input) -> tuple[list[int], list[int]]:
        """Return an input's token ids and token type ids. Truncation spares the special tokens."""
        texts: list[str] = []
        if isinstance(given, list):
            parts, add_special_tokens = [given], False
        else:
            first, *rest = [given] if isinstance(given, str) else given
            texts = [self._fold_case(text) for text in (self._prompt + first, *rest)]
            parts, add_special_tokens = list(map(self._text_tokens, texts)), self._params.add_special_tokens
        if self._params.truncate_prompt_tokens is not None:
            room = self._room_for_text(len(parts), add_special_tokens)
            lengths = self._share_room(room, texts, parts) if len(parts) == 2 else [room]
            parts = list(map(self._truncate, parts, lengths))
        token_ids, token_types = self._tokenizer.build_input(parts, add_special_tokens)
        if not token_ids:
            raise RequestError("An input is empty: it needs at least one token.", "input")
        if len(token_ids) > self._max_model_len:
            raise self._too_long(len(token_ids))
        self._check_ids("input", token_ids)
        return token_ids, token_types

    def _find_prompt(self, name: str | None) -> str:
        if name is None:
            return self._settings.default_prompt
        if name and name not in self._settings.prompts:
            names = ", ".join(self._settings.prompts)
            cause = f"prompt_name must be one of {names}, or empty for no prompt, not {name!r:.50}."
            raise RequestError(cause, "prompt_name")
        return name and self._settings.prompts[name]

    def _count_prompt_tokens(self) -> int:
        """Return how many tokens the prompt and the special tokens before it take."""
        if not self._prompt:
            return 0
        token_ids = self._tokenizer.encode(self._fold_case(self._prompt), self._params.add_special_tokens)
        return len(token_ids) - bool(token_ids and token_ids[-1] in self._tokenizer.special_ids)

    def _fold_case(self, text: str) -> str:
        return text.lower() if self._settings.lower_case else text

    def _tokenize(self, text: str) -> list[int]:
        """Return a text's tokens, or of a huge one as many at the kept end as the context holds."""
        token_ids, is_complete = self._tokenizer.encode_bounded(
            text,
            add_special_tokens=False,
            max_tokens=self._max_model_len,
            keep="first" if self._params.truncation_side == "right" else "last",
        )
        if not is_complete and self._params.truncate_prompt_tokens is None:
            raise self._too_long(f"{len(text)} characters")
        return token_ids

    def _room_for_text(self, num_texts: int, add_special_tokens: bool) -> int:
        keep = self._params.truncate_prompt_tokens or 0
        num_special = len(self._tokenizer.build_input([[]] * num_texts, add_special_tokens)[0])
        if 0 <= keep <= num_special:
            cause = f"truncate_prompt_tokens must be -1 or over {num_special}."
            raise RequestError(cause, "truncate_prompt_tokens")
        limit = self._max_model_len if keep == -1 else min(keep, self._max_model_len)
        return max(limit - num_special, 0)

    def _share_room(self, room: int, texts: list[str], parts: list[list[int]]) -> list[int]:
        """Return how many tokens each text of a pair keeps, by transformers' "longest_first" rule."""
        lengths = list(map(len, parts))
        if room % 2 and min(lengths) >= self._max_model_len:
            # The longer text gets the odd token, and either may have been tokenised only in part.
            lengths = list(map(self._full_length, texts))
        kept_of_shorter = min(*lengths, room // 2)
        shares = [kept_of_shorter, room - kept_of_shorter]
        return shares if lengths[0] <= lengths[1] else shares[::-1]

    def _truncate(self, token_ids: list[int], length: int) -> list[int]:
        if self._params.truncation_side == "right":
            return token_ids[:length]
        return token_ids[max(len(token_ids) - length, 0) :]

    def _too_long(self, size: str | int) -> RequestError:
        cause = (
            f"This model's maximum context length is {self._max_model_len} tokens, but an input has {size}"
        )
        return RequestError(f"{cause}: truncate_prompt_tokens of -1 cuts it to fit.", "input")
