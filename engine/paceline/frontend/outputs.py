"""What the Python API returns. The names are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from paceline.frontend.output_processor import Sequence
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


class Outputs:
    """Makes one request's outputs. Each token is worked on once, however many outputs hold it."""

    def __init__(
        self, tokenizer: Tokenizer, request_id: str, prompt: str | None, choices: list[Sequence]
    ) -> None:
        self._tokenizer, self._id, self._prompt, self._first = tokenizer, request_id, prompt, choices[0]
        self._indices = {each: index for index, each in enumerate(choices)}
        self._sent = [0] * len(choices)
        self._totals = [0.0] * len(choices)
        self._tables: list[list[dict[int, Logprob]]] = [[] for _ in choices]
        self._prompt_tables: list[dict[int, Logprob] | None] | None = None

    def make(self, news: Iterable[Sequence] | None = None) -> RequestOutput:
        """Every choice from its start, or what those in `news` have gained since the last call."""
        first, whole = self._first, news is None
        if self._prompt_tables is None and first.started.prompt_logprobs is not None:
            self._prompt_tables = prompt_logprob_tables(self._tokenizer, first)
        return RequestOutput(
            self._id,
            self._prompt,
            first.request.prompt,
            self._prompt_tables,
            [self._completion(each, whole) for each in (self._indices if news is None else news)],
            all(each.finish_reason for each in self._indices),
            first.started.cached_tokens,
        )

    def _completion(self, sequence: Sequence, whole: bool) -> CompletionOutput:
        index = self._indices[sequence]
        sent, self._sent[index] = self._sent[index], len(sequence.token_ids)
        start, total, tables = 0 if whole else sent, None, None
        if sequence.logprobs is not None:
            for id, scores in zip(sequence.token_ids[sent:], sequence.logprobs[sent:], strict=True):
                self._totals[index] += scores.logprob
                self._tables[index].append(logprob_table(self._tokenizer, id, scores))
            total, tables = self._totals[index], self._tables[index][start:]
        text = "".join(sequence.texts[start:]) if sequence.params.detokenize else ""
        ending = sequence.finish_reason, sequence.stop_reason
        return CompletionOutput(index, text, sequence.token_ids[start:], total, tables, *ending)
