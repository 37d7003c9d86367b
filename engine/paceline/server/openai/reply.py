"""The reply to a request that runs the model, as one body or as server-sent events."""

from abc import ABC, abstractmethod
from time import time

from msgspec.json import encode

from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import check_size
from paceline.server.openai.schemas import Generate, Json, StreamOptions
from paceline.server.service import Service

DONE = b"data: [DONE]\n\n"
MAX_ECHO = 2**24  # characters, in all of a reply's choices
MAX_PROMPT_LOGPROBS = 2**20  # likewise, and with each token's own
_HOLE = "\0"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


class Reply(ABC):
    """Made from a request that has passed every check. It does no I/O."""

    sequences: list[Sequence]

    @abstractmethod
    def whole(self) -> "Json | str | Reply":
        """The body once every sequence has ended, or the reply that goes on from their results."""


class StreamableReply(Reply):
    streaming: bool
    first_events = b""

    @abstractmethod
    def events(self, sequence: Sequence) -> bytes:
        """The events for what a sequence has gained since the last call."""

    @abstractmethod
    def last_events(self) -> bytes: ...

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
        self._final_usage = options.include_usage or service.config.enable_force_include_usage
        self._running_usage = self._final_usage and options.continuous_usage_stats
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if self.streaming else self.whole_object,
            "created": int(time()),
            "model": service.name_in_reply(body.model),
        }
        self._indices = {sequence: index for index, sequence in enumerate(sequences)}
        self._sent: dict[Sequence, int] = {}
        # Between its first and last chunks, a stream of text alone differs only in that text.
        self.text_only = self.params.logprobs is None and not (self.with_token_ids or self._running_usage)
        self._frames: dict[Sequence, tuple[bytes, bytes]] = {}

    def check_echo(self, *texts: str) -> None:
        check_size("echo", sum(map(len, texts)) * self.params.n, MAX_ECHO, "characters over all choices")

    def open_choices(self, fields: Json) -> None:
        """Start the stream with a chunk of `fields` for each choice, in order."""
        head = self._head | self.prompt_fields()
        if self._running_usage:
            head["usage"] = _counts(len(self.sequences[0].request.prompt), 0)
        choices = ({"index": index, **fields, "finish_reason": None} for index in range(len(self.sequences)))
        self.first_events = b"".join(event(head | {"choices": [choice]}) for choice in choices)

    @abstractmethod
    def choice(self, index: int, start: int) -> Json:
        """A choice's own fields, from its token number `start` on."""

    @abstractmethod
    def text_fields(self, text: str) -> Json:
        """The fields of a streamed choice that gained only `text`."""

    def prompt_fields(self) -> Json:
        """What the body, or a choice's first chunk, says of the prompt beside the choices."""
        return {}

    def whole(self) -> Json:
        choices = [self._choice(index, 0) for index in range(len(self.sequences))]
        return self._head | {"choices": choices, "usage": self._usage()} | self.prompt_fields()

    def events(self, sequence: Sequence) -> bytes:
        start = self._sent.get(sequence, 0)
        self._sent[sequence] = len(sequence.texts)
        if start and self.text_only and not sequence.finish_reason:
            before, after = self._frames.get(sequence) or self._frame(sequence)
            return before + encode("".join(sequence.texts[start:])) + after
        chunk = self._head | {"choices": [self._choice(self._indices[sequence], start)]}
        if self._running_usage:
            chunk["usage"] = _counts(len(sequence.request.prompt), len(sequence.token_ids))
        return event(chunk if start else chunk | self.prompt_fields())

    def last_events(self) -> bytes:
        return (
            event(self._head | {"choices": [], "usage": self._usage()}) + DONE if self._final_usage else DONE
        )

    def _frame(self, sequence: Sequence) -> tuple[bytes, bytes]:
        choice = {"index": self._indices[sequence], **self.text_fields(_HOLE), "finish_reason": None}
        before, _, after = event(self._head | {"choices": [choice]}).rpartition(encode(_HOLE))
        self._frames[sequence] = before, after
        return before, after

    def _choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        ending = {"finish_reason": sequence.finish_reason, "stop_reason": sequence.stop_reason}
        choice = {"index": index, **ending, **self.choice(index, start)}
        if self.with_token_ids:
            choice["token_ids"] = sequence.token_ids[start:]
        return choice

    def _usage(self) -> Json:
        firsts = self.sequences[:: self.params.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(len(first.request.prompt) for first in firsts)
        usage = _counts(prompt_tokens, sum(len(sequence.token_ids) for sequence in self.sequences))
        return usage | {
            "prompt_tokens_details": {"cached_tokens": sum(f.started.cached_tokens for f in firsts)}
        }


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
