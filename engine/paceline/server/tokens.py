"""`/inference/v1/generate`: vLLM's route that takes token ids and returns token ids."""

from typing import Literal

from msgspec import field
from msgspec.structs import replace

from paceline.frontend.outputs import LEAST_LOGPROB
from paceline.messages import TokenLogprobs
from paceline.server.openai.reply import ChoicesReply
from paceline.server.openai.schemas import Body, Generate, Json, Refused, RequestId, StreamOptions
from paceline.server.service import Service


class TokenSampling(Generate, kw_only=True):
    logprobs: int | None = None


class TokensRequest(Body, kw_only=True):
    token_ids: list[int]
    sampling_params: TokenSampling = field(default_factory=TokenSampling)
    output_mode: Literal["tokens"] = "tokens"
    request_id: RequestId | None = None
    return_token_ids: bool | None = None  # those of the prompt
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int = 0
    cache_salt: str | None = None
    features: Refused = None
    content_parts: Refused = None

    @property
    def is_slow(self) -> bool:
        return self.sampling_params.is_slow


class TokensReply(ChoicesReply):
    id_prefix = "generate-tokens"
    whole_object = chunk_object = "generate"

    def __init__(self, service: Service, body: TokensRequest, request_id: str) -> None:
        body.refuse_unsupported()
        self._body = body
        settings = replace(
            body.sampling_params,
            model=body.model,
            stream=body.stream,
            stream_options=body.stream_options,
            return_token_ids=True,
        )
        params = settings.sampling_params(service.input_processor.assets, logprobs=settings.logprobs)
        sequences = service.input_processor.admit(
            [body.token_ids], params, priority=body.priority, cache_salt=body.cache_salt
        )
        super().__init__(service, settings, request_id, sequences)
        self._common_fields |= {"request_id": self._common_fields["id"], "output_mode": "tokens"}

    def text_fields(self, text: str) -> Json:
        return {"logprobs": None}

    def choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        if sequence.logprobs is None:
            return {"logprobs": None}
        return {
            "logprobs": {"content": list(map(_entry, sequence.token_ids[start:], sequence.logprobs[start:]))}
        }

    def prompt_fields(self) -> Json:
        return self.prompt_ids_and_logprobs(bool(self._body.return_token_ids))


def _entry(token_id: int, scores: TokenLogprobs) -> Json:
    """`top_logprobs` has the sampled token, and then the other likeliest in order."""

    def candidate(id: int, logprob: float, rank: int) -> Json:
        return {"token_id": id, "logprob": max(logprob, LEAST_LOGPROB), "rank": rank}

    sampled = candidate(token_id, scores.logprob, scores.rank)
    ranked = enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1)
    others = [candidate(id, logprob, rank) for rank, (id, logprob) in ranked if id != token_id]
    return sampled | {"top_logprobs": [sampled, *others]}
