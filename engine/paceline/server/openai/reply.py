"""The reply to a request that runs the model, as one body or as server-sent events."""

from abc import ABC, abstractmethod
from time import time

from msgspec.json import encode

from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import prompt_logprob_tables
from paceline.frontend.params import RequestError, check_size
from paceline.server.openai.schemas import Generate, Json, StreamOptions
from paceline.server.sequence_parser import SequenceParser
from paceline.server.service import Service

DONE = b"data: [DONE]\n\n"
MAX_ECHO = 2**24  # characters, in all of a reply's choices
MAX_PROMPT_LOGPROBS = 2**20  # entries in all of a reply's choices, counting each prompt token's own
_TEXT_PLACEHOLDER = "\0"


def event(data: Json) -> bytes:
    """Encode one server-sent event."""
    return b"data: %b\n\n" % encode(data)


class Reply(ABC):
    """A validated request's sequences, and how their results become a response. It does no I/O."""

    sequences: list[Sequence]
    parsers: tuple[SequenceParser, ...] = ()  # one for each sequence, unless its text is sent as it is

    def require_whole(self) -> None:
        """Fail if a pause aborted a sequence. For replies that cannot say that they were cut short."""
        if any(sequence.finish_reason == "abort" for sequence in self.sequences):
            raise RequestError("The request was aborted before it finished. Send it again.", status=503)

    @abstractmethod
    def response_body(self) -> "Json | str | Reply":
        """Return the response body once every sequence has ended, or a further reply that must run first."""


class StreamableReply(Reply):
    """A reply that can also be sent as server-sent events."""

    streaming: bool
    first_events = b""  # sent before any token

    @abstractmethod
    def events(self, sequence: Sequence) -> bytes:
        """Return the events for what a sequence has gained since the last call."""

    @abstractmethod
    def last_events(self) -> bytes:
        """Return the events that end the stream, once every sequence has ended."""

    def error_events(self, error: Json) -> bytes:
        return event(error) + DONE


class ChoicesReply(StreamableReply):
    """What completions and chat completions share: a list of choices, and usage."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: Generate, request_id: str, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.streaming = bool(body.stream)
        self.tokenizer = service.input_processor.tokenizer
        self.params = sequences[0].params
        if self.params.prompt_logprobs is not None:
            count = (self.params.prompt_logprobs + 1) * sum(len(each.request.prompt) for each in sequences)
            check_size("prompt_logprobs", count, MAX_PROMPT_LOGPROBS, "entries over all tokens and choices")
        self.with_token_ids = bool(body.return_token_ids)
        as_ids = body.return_tokens_as_token_ids
        as_ids = service.config.return_tokens_as_token_ids if as_ids is None else as_ids
        self.token_name = "token_id:{}".format if as_ids else self.tokenizer.token_text
        options = body.stream_options or StreamOptions()
        self._include_usage = options.include_usage or service.config.enable_force_include_usage
        self._continuous_usage = self._include_usage and options.continuous_usage_stats
        self._common_fields = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if self.streaming else self.whole_object,
            "created": int(time()),
            "model": service.name_in_reply(body.model),
        }
        self._indices = {sequence: index for index, sequence in enumerate(sequences)}
        self._num_sent_tokens: dict[Sequence, int] = {}
        # In a stream of plain text, the middle chunks differ only in their text, so the rest is encoded once.
        self.text_only = self.params.logprobs is None and not (self.with_token_ids or self._continuous_usage)
        self._chunk_templates: dict[Sequence, tuple[bytes, bytes]] = {}

    def check_echo(self, *texts: str) -> None:
        check_size("echo", sum(map(len, texts)) * self.params.n, MAX_ECHO, "characters over all choices")

    def open_choices(self, fields: Json) -> None:
        """Start the stream with a chunk of `fields` for each choice, in order."""
        common = self._common_fields | self.prompt_fields()
        if self._continuous_usage:
            common["usage"] = _usage_counts(self.sequences[0].request.num_prompt_tokens, 0)
        choices = ({"index": index, **fields, "finish_reason": None} for index in range(len(self.sequences)))
        self.first_events = b"".join(event(common | {"choices": [choice]}) for choice in choices)

    @abstractmethod
    def choice(self, index: int, start: int) -> Json:
        """Return the route's own fields of a choice, for its tokens from index `start` on."""

    @abstractmethod
    def text_fields(self, text: str) -> Json:
        """Return the fields of a streamed choice that gained only `text`."""

    def prompt_fields(self) -> Json:
        """Return the top-level fields about the prompt, for the body or for a choice's first chunk."""
        return {}

    def prompt_ids_and_logprobs(self, with_ids: bool) -> Json:
        """Return the `prompt_fields` of a route that takes a single prompt."""
        first, fields = self.sequences[0], Json()
        if with_ids:
            fields["prompt_token_ids"] = first.request.prompt
        if self.params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprob_tables(self.tokenizer, first)
        return fields

    def response_body(self) -> Json:
        choices = [self._choice(index, 0) for index in range(len(self.sequences))]
        return self._common_fields | {"choices": choices, "usage": self.usage()} | self.prompt_fields()

    def events(self, sequence: Sequence) -> bytes:
        start = self._num_sent_tokens.get(sequence, 0)
        self._num_sent_tokens[sequence] = len(sequence.texts)
        if start and self.text_only and not sequence.finish_reason:
            before, after = self._chunk_templates.get(sequence) or self._chunk_template(sequence)
            return before + encode(sequence.text_from(start)) + after
        chunk = self._common_fields | {"choices": [self._choice(self._indices[sequence], start)]}
        if self._continuous_usage:
            chunk["usage"] = _usage_counts(sequence.request.num_prompt_tokens, len(sequence.token_ids))
        return event(chunk if start else chunk | self.prompt_fields())

    def last_events(self) -> bytes:
        if not self._include_usage:
            return DONE
        return event(self._common_fields | {"choices": [], "usage": self.usage()}) + DONE

    def _chunk_template(self, sequence: Sequence) -> tuple[bytes, bytes]:
        """Return, and keep, the encoded bytes before and after the text of a sequence's chunks."""
        choice = {
            "index": self._indices[sequence],
            **self.text_fields(_TEXT_PLACEHOLDER),
            "finish_reason": None,
        }
        chunk = event(self._common_fields | {"choices": [choice]})
        before, _, after = chunk.rpartition(encode(_TEXT_PLACEHOLDER))
        self._chunk_templates[sequence] = before, after
        return before, after

    def _choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        ending = {"finish_reason": sequence.finish_reason, "stop_reason": sequence.stop_reason}
        choice = {"index": index, **ending, **self.choice(index, start)}
        if self.with_token_ids:
            choice["token_ids"] = sequence.token_ids[start:]
        return choice

    def usage(self) -> Json:
        firsts = self.sequences[:: self.params.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(first.request.num_prompt_tokens for first in firsts)
        usage = _usage_counts(prompt_tokens, sum(len(sequence.token_ids) for sequence in self.sequences))
        cached_tokens = sum(first.started.cached_tokens for first in firsts)
        return usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}


def _usage_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
