"""What the Python API returns. The names are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from paceline.frontend.output_processor import Sequence
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import TokenLogprobs

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Logprob:
    """One token's log-probability. Each position maps token ids to these."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    """One choice."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    message: dict[str, Any] | None = field(default=None, compare=False)
    """From `LLM.chat`: the reply as OpenAI's chat API gives it, with reasoning and tool calls apart."""

    def finished(self) -> bool:
        """Return whether it has a `finish_reason`."""
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The result for one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    encoder_prompt: str | None = None
    """For an encoder-decoder model. `prompt_token_ids` are then the decoder's, and `prompt` is None."""
    encoder_prompt_token_ids: list[int] | None = None


class GenerationError(RuntimeError):
    """A request failed after the engine had accepted it. The engine and its other requests go on."""

    def __init__(self, message: str, outputs: Iterable[RequestOutput] = ()) -> None:
        super().__init__(message)
        # From `LLM.generate` and `LLM.chat`: every prompt's output. A failed choice ends with "error".
        self.outputs = list(outputs)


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
    """The result for one prompt or document."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: Pooled
    """Has `embedding`, `probs` (in the order of `LLM.labels`) or `score`."""
    finished: bool = True


def pooling_output(sequence: Sequence, outputs: Pooled) -> PoolingRequestOutput[Pooled]:
    return PoolingRequestOutput(str(sequence.request.id), sequence.request.prompt, outputs)


def logprob_table(tokenizer: Tokenizer, token_id: int, scores: TokenLogprobs) -> dict[int, Logprob]:
    """Return one position's log-probabilities by token id: the chosen token's, then the likeliest ones'."""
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


class RequestOutputBuilder:
    """Builds one request's outputs. A token's log-probabilities are converted once, for all outputs."""

    def __init__(
        self, tokenizer: Tokenizer, request_id: str, prompt: str | None, choices: list[Sequence]
    ) -> None:
        self._tokenizer = tokenizer
        self._request_id = request_id
        self._prompt = prompt
        self._choices = choices
        self._indices = {choice: index for index, choice in enumerate(choices)}
        self._num_sent_tokens = [0] * len(choices)
        self._cumulative_logprobs = [0.0] * len(choices)
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in choices]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def cumulative(self) -> RequestOutput:
        """Return every choice from its start."""
        return self._build([self._completion(choice, from_start=True) for choice in self._choices])

    def delta(self, updated: Iterable[Sequence]) -> RequestOutput:
        """Return what the `updated` choices have gained since the last output."""
        return self._build([self._completion(choice, from_start=False) for choice in updated])

    def _build(self, completions: list[CompletionOutput]) -> RequestOutput:
        first = self._choices[0]
        if self._prompt_logprobs is None and first.started.prompt_logprobs is not None:
            self._prompt_logprobs = prompt_logprob_tables(self._tokenizer, first)
        encoder_ids = list(first.request.encoder_prompt) or None
        return RequestOutput(
            request_id=self._request_id,
            prompt=None if encoder_ids else self._prompt,
            prompt_token_ids=first.request.prompt,
            prompt_logprobs=self._prompt_logprobs,
            outputs=completions,
            finished=all(choice.finish_reason for choice in self._choices),
            num_cached_tokens=first.started.cached_tokens,
            encoder_prompt=self._prompt if encoder_ids else None,
            encoder_prompt_token_ids=encoder_ids,
        )

    def _completion(self, sequence: Sequence, from_start: bool) -> CompletionOutput:
        index = self._indices[sequence]
        sent = self._num_sent_tokens[index]
        self._num_sent_tokens[index] = len(sequence.token_ids)
        start = 0 if from_start else sent
        cumulative_logprob, logprobs = None, None
        if sequence.logprobs is not None:
            for id, scores in zip(sequence.token_ids[sent:], sequence.logprobs[sent:], strict=True):
                self._cumulative_logprobs[index] += scores.logprob
                self._logprobs[index].append(logprob_table(self._tokenizer, id, scores))
            cumulative_logprob, logprobs = self._cumulative_logprobs[index], self._logprobs[index][start:]
        return CompletionOutput(
            index=index,
            text=sequence.text_from(start) if sequence.params.detokenize else "",
            token_ids=sequence.token_ids[start:],
            cumulative_logprob=cumulative_logprob,
            logprobs=logprobs,
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
        )
