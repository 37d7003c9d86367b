"""`/v1/embeddings`, `/classify`, `/score` and `/v1/rerank`."""

from abc import abstractmethod
from base64 import b64encode
from time import time
from typing import Literal

from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import INT64, RequestError, check_number
from paceline.frontend.pooling import Input, PoolingParams, ScoringPairs, admit_inputs, check_count, vector
from paceline.server.openai.completions import split_prompts
from paceline.server.openai.reply import Reply
from paceline.server.openai.schemas import Body, Json, Refused, RequestId
from paceline.server.service import Service

Texts = str | list[str]


class PoolingRequest(Body, kw_only=True):
    """The fields that every pooling route takes."""

    use_activation: bool | None = None
    normalize: bool | None = None  # the former name of use_activation, refused even when false
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    prompt_name: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: RequestId | None = None
    instruction: Refused = None
    max_tokens_per_query: Refused = None
    max_tokens_per_doc: Refused = None


class ClassifyRequest(PoolingRequest, kw_only=True):
    input: str | list[int | str | list[int]]


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class ScoreRequest(PoolingRequest, kw_only=True):
    # vLLM has had several names for each side.
    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def one_of(self, *names: str) -> Texts:
        """Return the value of the only one of these fields that was given."""
        given = [texts for name in names if (texts := getattr(self, name)) is not None]
        if len(given) != 1:
            raise RequestError(f"Give exactly one of {', '.join(names)}.", names[0])
        return given[0]


class RerankRequest(PoolingRequest, kw_only=True):
    query: str
    documents: Texts
    top_n: int | None = None  # 0 also means all


class PoolingReply(Reply):
    id_prefix: str

    def __init__(self, service: Service, body: PoolingRequest, request_id: str, inputs: list[Input]) -> None:
        body.refuse_unsupported()
        if body.normalize is not None:
            raise RequestError("normalize is not supported: give use_activation.", "normalize")
        params = PoolingParams(
            use_activation=body.use_activation,
            dimensions=body.dimensions,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            truncation_side=body.truncation_side or "right",
            add_special_tokens=body.add_special_tokens,
            prompt_name=body.prompt_name,
        )
        self.sequences = admit_inputs(
            service.input_processor, inputs, params, body.priority or 0, body.cache_salt
        )
        tokens = sum(len(sequence.request.prompt) for sequence in self.sequences)
        self.head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": "list",
            "created": int(time()),
            "model": service.names[0],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    @abstractmethod
    def entries(self) -> list[Json]:
        """Return the items of the response's `data`, without their indices."""

    def response_body(self) -> Json:
        self.require_whole()
        return self.head | {"data": [{"index": index, **entry} for index, entry in enumerate(self.entries())]}


def _inputs(body: ClassifyRequest) -> list[Input]:
    inputs: list[Input] = [*split_prompts(body.input, "input")]
    check_count("input", len(inputs))
    return inputs


class EmbeddingReply(PoolingReply):
    id_prefix = "embd"

    def __init__(self, service: Service, body: EmbeddingRequest, request_id: str) -> None:
        super().__init__(service, body, request_id, _inputs(body))
        self._encode_vector = _as_base64 if body.encoding_format == "base64" else vector

    def entries(self) -> list[Json]:
        return [{"object": "embedding", "embedding": self._encode_vector(each)} for each in self.sequences]


def _as_base64(sequence: Sequence) -> str:
    return b64encode(sequence.vector).decode()


class ClassifyReply(PoolingReply):
    id_prefix = "classify"

    def __init__(self, service: Service, body: ClassifyRequest, request_id: str) -> None:
        super().__init__(service, body, request_id, _inputs(body))
        self._labels = dict(enumerate(service.input_processor.info.labels))

    def entries(self) -> list[Json]:
        return [
            {"label": self._labels.get(probs.index(max(probs))), "probs": probs, "num_classes": len(probs)}
            for probs in map(vector, self.sequences)
        ]


class ScoreReply(PoolingReply):
    id_prefix = "score"

    def __init__(self, service: Service, body: ScoreRequest | RerankRequest, request_id: str) -> None:
        if isinstance(body, RerankRequest):
            self.pairs = ScoringPairs(service.input_processor, body.query, body.documents)
        else:
            queries = body.one_of("queries", "text_1", "data_1")
            self.pairs = ScoringPairs(
                service.input_processor, queries, body.one_of("documents", "text_2", "data_2", "items")
            )
        check_count("documents", len(self.pairs.documents))
        super().__init__(service, body, request_id, self.pairs.inputs)

    def entries(self) -> list[Json]:
        return [{"object": "score", "score": score} for score in self.pairs.scores(self.sequences)]


class RerankReply(ScoreReply):
    id_prefix = "rerank"

    def __init__(self, service: Service, body: RerankRequest, request_id: str) -> None:
        check_number("top_n", body.top_n or 0, True, 0, INT64)
        super().__init__(service, body, request_id)
        self._top_n = body.top_n or None

    def response_body(self) -> Json:
        self.require_whole()
        ranked = sorted(enumerate(self.pairs.scores(self.sequences)), key=lambda pair: -pair[1])
        results = [
            {"index": index, "document": {"text": self.pairs.documents[index]}, "relevance_score": score}
            for index, score in ranked[: self._top_n]
        ]
        return self.head | {"results": results}
