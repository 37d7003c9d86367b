"""What the Python API returns. The names are vLLM's."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from paceline.frontend.sequence import Sequence
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import TokenLogprobs

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


Pooled = TypeVar("Pooled", EmbeddingOutput, ClassificationOutput, ScoringOutput)


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    prompt_token_ids: list[int]
    outputs: Pooled
    finished: bool = True


def pooling_output(sequence: Sequence, outputs: Pooled) -> PoolingRequestOutput[Pooled]:
    return PoolingRequestOutput(str(sequence.request.id), sequence.request.prompt, outputs)


def logprob_table(tokenizer: Tokenizer, token_id: int, scores: TokenLogprobs) -> dict[int, Logprob]:
    """The token at one position, and then the likeliest ones there."""
    table = {
        token_id: Logprob(max(scores.logprob, LEAST_LOGPROB), scores.rank, tokenizer.token_text(token_id))
    }
    for rank, (id, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
        table.setdefault(id, Logprob(max(logprob, LEAST_LOGPROB), rank, tokenizer.token_text(id)))
    return table


def prompt_logprob_tables(tokenizer: Tokenizer, sequence: Sequence) -> list[dict[int, Logprob] | None] | None:
    if sequence.params.prompt_logprobs is None:
        return None
    scored = zip(sequence.request.prompt[1:], sequence.started.prompt_logprobs or [], strict=False)
    return [None, *(logprob_table(tokenizer, id, scores) for id, scores in scored)]


def completion_output(
    tokenizer: Tokenizer, index: int, sequence: Sequence, start: int = 0
) -> CompletionOutput:
    """One choice, from its token number `start` on."""
    token_ids, total, tables = sequence.token_ids[start:], None, None
    if sequence.logprobs is not None:
        total = sum(scores.logprob for scores in sequence.logprobs)
        tables = [
            logprob_table(tokenizer, *pair) for pair in zip(token_ids, sequence.logprobs[start:], strict=True)
        ]
    text = "".join(sequence.texts[start:]) if sequence.params.detokenize else ""
    return CompletionOutput(
        index, text, token_ids, total, tables, sequence.finish_reason, sequence.stop_reason
    )


def request_output(
    tokenizer: Tokenizer,
    request_id: str,
    prompt: str | None,
    choices: list[Sequence],
    outputs: list[CompletionOutput],
) -> RequestOutput:
    first = choices[0]
    tables = prompt_logprob_tables(tokenizer, first)
    finished = all(choice.finish_reason for choice in choices)
    cached = first.started.cached_tokens
    return RequestOutput(request_id, prompt, first.request.prompt, tables, outputs, finished, cached)
