"""Request bodies: OpenAI's fields with vLLM's additions. Unknown fields are ignored, as in vLLM."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.json import encode
from msgspec.structs import asdict

from paceline.frontend.assets import Assets
from paceline.frontend.params import RequestError, SamplingParams, StructuredOutputsParams

Json = dict[str, Any]
Refused = Any  # marks a field that is not supported and would change the result, so setting it is an error
RequestId = Annotated[str, Meta(max_length=256)]  # every chunk of a stream repeats it
Shape = TypeVar("Shape", bound=Struct)


def read_as(shape: type[Shape], value: Any, field: str) -> Shape:
    """Validate one entry of a request's `field`, whose shape depends on the entry's type."""
    try:
        return convert(value, shape)
    except ValidationError as error:
        raise RequestError(f"An entry of {field} is not valid: {error}.", field) from None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json
    name: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    # A structural tag has either a format, or structures and triggers.
    format: Json | None = None
    structures: list[Json] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> StructuredOutputsParams | None:
        if self.type == "structural_tag":
            tag = {name: value for name, value in asdict(self).items() if value is not None}
            return StructuredOutputsParams(structural_tag=encode(tag).decode())
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format of type json_schema needs a json_schema.", "response_format")
        return StructuredOutputsParams(json=self.json_schema.schema)


class Body(Struct, kw_only=True):
    """The base of every request body."""

    model: str | None = None

    @property
    def is_slow(self) -> bool:
        """Whether validating it may take long, as with a grammar, and so belongs off the event loop."""
        return False

    def refuse_unsupported(self) -> None:
        """Raise a RequestError if a field of type `Refused` is set."""
        for name in _refused_fields(type(self)):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported.", name)


@cache
def _refused_fields(body: type) -> list[str]:
    return [name for name, kind in get_type_hints(body).items() if kind is Refused]


class Generate(Body, kw_only=True):
    """The fields that every generating route takes. Null means the default."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    thinking_token_budget: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: RequestId | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    best_of: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_beam_search: Refused = None
    suffix: Refused = None
    prompt_embeds: Refused = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    repetition_detection: Refused = None
    vllm_xargs: Refused = None
    mm_processor_kwargs: Refused = None
    media_io_kwargs: Refused = None
    return_weight_versions: Refused = None
    functions: Refused = None
    audio: Refused = None
    background: Refused = None
    conversation: Refused = None
    previous_response_id: Refused = None

    @property
    def is_slow(self) -> bool:
        return bool(self.bad_words or self.thinking_token_budget is not None or self._constraints())

    def sampling_params(self, assets: Assets, **overrides: Any) -> SamplingParams:
        """Return the model's defaults, overlaid by this request's fields and then by `overrides`."""
        self.refuse_unsupported()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        if self.stream_options not in (None, StreamOptions()) and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        given = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if constraints := self._constraints():
            if len(constraints) > 1:
                raise RequestError(
                    "A request may constrain its output in only one way.", "structured_outputs"
                )
            given["structured_outputs"] = constraints[0]
        if self.max_tokens and assets.max_tokens_cap:
            given["max_tokens"] = min(self.max_tokens, assets.max_tokens_cap)
        # With no max_tokens, the input processor picks what both the context and the defaults allow.
        return SamplingParams(**assets.sampling_defaults | Json(max_tokens=None) | given | overrides)

    def _constraints(self) -> list[StructuredOutputsParams]:
        asked = [self.structured_outputs, self.response_format.constraint() if self.response_format else None]
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                asked.append(StructuredOutputsParams(**{kind: value}))
        return list(filter(None, asked))


_SAMPLING = [entry.name for entry in fields(SamplingParams) if entry.name in Generate.__struct_fields__]


class CompletionRequest(Generate, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: int | bool | None = None  # vLLM reads true and false as 1 and 0

    def __post_init__(self) -> None:
        if self.max_tokens is None:
            self.max_tokens = 16


class ConversationRequest(Generate, kw_only=True):
    """The fields of every route that uses the chat template."""

    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    documents: list[dict[str, str]] | None = None
    mm_processor_kwargs: Json | None = None  # how its videos are sampled

    @property
    def is_slow(self) -> bool:
        return bool(self.tools) or super().is_slow


class ChatRequest(ConversationRequest, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    echo: bool | None = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesRequest(ConversationRequest, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    prompt: Refused = None

    @property
    def is_slow(self) -> bool:
        # A short list of items may bring tools, or refer to a long stored conversation.
        return bool(self.text or self.previous_response_id or isinstance(self.input, list)) or super().is_slow


class InputTokensRequest(ResponsesRequest, kw_only=True):
    input: str | list[Json] = []  # a previous response may be all that is counted


class TokenizeRequest(ConversationRequest, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int]
