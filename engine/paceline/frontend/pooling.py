"""Embeddings, labels and scores: requests that get one vector for a whole prompt."""

from array import array
from dataclasses import dataclass
from functools import cache, partial
from math import hypot
from operator import mul
from typing import Any, Literal

from paceline.frontend.input_processor import InputProcessor, check_placing
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import (
    INT64,
    MAX_INPUTS,
    MAX_PROMPT_TOKENS,
    RequestError,
    SamplingParams,
    check_number,
)
from paceline.frontend.tokenizer import Detokenizer
from paceline.messages import Pooling, Request

Input = str | list[int] | tuple[str, str]
_Text = tuple[list[int], int]  # its tokens, and its length: in characters if only one end was tokenised
_NO_TOKENS = SamplingParams(max_tokens=0)


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """How to pool. The fields are vLLM's."""

    use_activation: bool | None = None  # normalise an embedding, or make scores probabilities
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    truncation_side: Literal["left", "right"] = "right"  # the end that is cut
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens is not None:
            check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, True, -1, INT64)
        if self.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")


def admit_inputs(
    input_processor: InputProcessor,
    inputs: list[Input],
    params: PoolingParams,
    priority: int = 0,
    cache_salt: str | None = None,
) -> list[Sequence]:
    salt = check_placing(priority, cache_salt)
    dimensions, activation = params.dimensions, params.use_activation
    if dimensions is not None:
        if input_processor.info.task != "embed":
            raise RequestError("dimensions needs an embedding model.", "dimensions")
        check_number("dimensions", dimensions, True, 1, input_processor.info.vector_size)
    pooling = Pooling(None if activation is None else bool(activation), dimensions and int(dimensions))
    detokenizer, sequences, total = Detokenizer(input_processor.tokenizer, frozenset()), [], 0
    tokens_of = cache(
        partial(_text_tokens, input_processor, params)
    )  # a query comes with each of its documents
    for each in inputs:
        if isinstance(each, list):
            token_ids, types = _fit(input_processor, params, [(each, len(each))], add_special_tokens=False)
        else:
            parts = [tokens_of(each)] if isinstance(each, str) else list(map(tokens_of, each))
            token_ids, types = _fit(input_processor, params, parts, params.add_special_tokens)
        if (total := total + len(token_ids)) > MAX_PROMPT_TOKENS:
            raise RequestError(f"The inputs may come to at most {MAX_PROMPT_TOKENS} tokens.", "input")
        request = Request(
            input_processor.next_id(),
            token_ids,
            1,
            priority=priority,
            cache_salt=salt,
            pooling=pooling,
            token_types=types if 0 < max(types) < input_processor.info.token_types else [],
            index=len(sequences),
        )
        sequences.append(Sequence(request, _NO_TOKENS, detokenizer))
    return sequences


def check_count(name: str, count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise RequestError(f"{name} must hold 1 to {MAX_INPUTS} entries, not {count}.", name)


def vector(sequence: Sequence) -> list[float]:
    return array("f", sequence.vector).tolist()


class Pairs:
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
        self._queries = len(queries)
        self._crossed = input_processor.info.task == "classify"
        self.inputs: list[Input] = [*queries, *documents]
        if self._crossed:
            self.inputs = [(queries[at % len(queries)], text) for at, text in enumerate(documents)]

    def scores(self, sequences: list[Sequence]) -> list[float]:
        """Each document's, from the finished sequences of `inputs`."""
        vectors, count = list(map(vector, sequences)), self._queries
        if self._crossed:
            return [score for (score,) in vectors]
        return [_cosine(vectors[at % count], each) for at, each in enumerate(vectors[count:])]


def _cosine(one: list[float], other: list[float]) -> float:
    return sum(map(mul, one, other)) / (hypot(*one) * hypot(*other) or 1.0)


def _text_tokens(input_processor: InputProcessor, params: PoolingParams, text: str) -> _Text:
    limit, text = (
        input_processor.info.max_model_len,
        text.lower() if input_processor.assets.lower_case else text,
    )
    token_ids, whole = input_processor.tokenizer.encode_end(
        text, False, limit, "first" if params.truncation_side == "right" else "last"
    )
    if not whole and params.truncate_prompt_tokens is None:
        raise _too_long(limit, f"{len(text)} characters")
    return token_ids, len(token_ids) if whole else len(text)


def _too_long(limit: int, size: str | int) -> RequestError:
    cause = f"This model's maximum context length is {limit} tokens, but an input has {size}"
    return RequestError(f"{cause}: truncate_prompt_tokens of -1 cuts it to fit.", "input")


def _fit(
    input_processor: InputProcessor, params: PoolingParams, texts: list[_Text], add_special_tokens: bool
) -> tuple[list[int], list[int]]:
    """An input's token ids and their types. Truncation spares the special tokens around text."""
    tokenizer, limit, keep = (
        input_processor.tokenizer,
        input_processor.info.max_model_len,
        params.truncate_prompt_tokens,
    )
    parts = [token_ids for token_ids, _ in texts]
    if keep is not None:
        extra = len(tokenizer.frame([[]] * len(parts), add_special_tokens)[0])
        if 0 <= keep <= extra:
            raise RequestError(
                f"truncate_prompt_tokens must be -1 or over {extra}.", "truncate_prompt_tokens"
            )
        room = max((limit if keep == -1 else min(keep, limit)) - extra, 0)
        parts = _shortened(texts, room, params.truncation_side)
    token_ids, types = tokenizer.frame(parts, add_special_tokens)
    if not token_ids:
        raise RequestError("An input is empty: it needs at least one token.", "input")
    if len(token_ids) > limit:
        raise _too_long(limit, len(token_ids))
    input_processor.check_ids("input", token_ids)
    return token_ids, types


def _shortened(texts: list[_Text], room: int, side: str) -> list[list[int]]:
    """Of a pair, the longer text is cut first."""
    parts, lengths = zip(*texts, strict=True)
    sizes = [room] * len(parts)
    if len(parts) == 2:
        shorter = int(lengths[1] < lengths[0])
        sizes[shorter] = min(len(parts[shorter]), room // 2)
        sizes[1 - shorter] -= sizes[shorter]
    return [
        part[:size] if side == "right" else part[max(len(part) - size, 0) :]
        for part, size in zip(parts, sizes, strict=True)
    ]
