"""Parses a response's timestamped bytes into a `Reply`: its chunks and counts, or why it failed."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import nan
from typing import Annotated, Any, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
StorableReply = tuple[list[str], list[Count], list[Count | None]]
"""The types that a reply's texts, token ids and counts must have. A server can send any JSON."""


@dataclass
class Reply:
    times: list[float] = field(default_factory=list)
    """When each chunk that held tokens had fully arrived."""
    texts: list[str] = field(default_factory=list)
    """The text of each such chunk, reasoning and tool calls included."""
    chunk_choices: list[int] = field(default_factory=list)
    """The index of each such chunk's choice."""
    finished_choices: set[int] = field(default_factory=set)
    """The choices that a stream gave a finish reason for."""
    reasoning_len: int = 0
    """How many characters at the start of `text` are reasoning."""
    first_text: str = ""
    first_chunk_tokens: int | None = None
    """How many tokens the first chunk held, if the server said so."""
    token_ids: list[int] = field(default_factory=list)
    finished_at: float | None = None
    reached_limit: bool = False
    """The finish reason was `length`."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    failure: tuple[str, str] | None = None
    """A cause and a message."""

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def content(self) -> str:
        """The text without the reasoning."""
        return self.text[self.reasoning_len :]

    def add(self, text: str, at: float, num_tokens: int | None = None, choice: int = 0) -> None:
        """Add a chunk that arrived at `at`. `num_tokens` is read for the first chunk only."""
        if not self.times:
            self.first_text, self.first_chunk_tokens = text, num_tokens
        self.times.append(at)
        self.texts.append(text)
        self.chunk_choices.append(choice)

    def gaps(self) -> list[float]:
        """Return the seconds between each chunk and the next of the same choice."""
        times_by_choice: dict[int, list[float]] = {}
        for choice, at in zip(self.chunk_choices, self.times, strict=True):
            times_by_choice.setdefault(choice, []).append(at)
        return [later - earlier for times in times_by_choice.values() for earlier, later in pairwise(times)]

    def token_span(self) -> tuple[float, float]:
        """Return when the first and the last token arrived."""
        if not self.times:
            return nan, nan
        # With fewer chunks than tokens, the last tokens may have had no text; the finish reason follows them.
        all_seen = len(self.times) >= (self.output_tokens or 0)
        return self.times[0], self.times[-1] if all_seen else max(self.times[-1], self.finished_at or 0)


@dataclass(frozen=True)
class Reader:
    """How to read the responses of one route."""

    read_event: Callable[[dict[str, Any], float, Reply], None]
    """Adds one JSON object, which arrived at the given time, to the reply."""
    ends_with: Literal["finish_event", "stream", "body"] = "finish_event"
    """What ends a reply: an event that says so, the end of the stream, or an unstreamed body."""


def usage_count(usage: dict[str, Any], key: str) -> int | None:
    return None if usage.get(key) is None else int(usage[key])


def excerpt(text: str | bytes | bytearray, limit: int = 300) -> str:
    """Return the start of a server's message. It ends between words, so that no secret is cut in half.

    The `Redactor` would not recognise the half that remained.
    """
    start = text[:limit] if isinstance(text, str) else text[:limit].decode(errors="replace")
    return start if len(text) <= limit else re.sub(r"[^\s\"']*\Z", "", start) + "..."


def server_sent_events(stream: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each event's data, and the offset in the stream at which that data ends."""
    data: list[bytes] = []
    offset = end = len(BOM_UTF8) * stream.startswith(BOM_UTF8)
    for line in stream[offset:].splitlines(keepends=True):
        if line.startswith(b"data:"):
            text = line.rstrip(b"\r\n")
            data.append(text[5:].removeprefix(b" "))
            end = offset + len(text)
        elif data and line[0] in b"\r\n":
            yield b"\n".join(data), end
            data = []
        offset += len(line)
    if data:
        yield b"\n".join(data), end


def read_reply(
    reader: Reader, body: bytes, stamps: Sequence[float], sizes: Sequence[int], complete: bool = True
) -> Reply:
    """Parse the body of a 200 response, which had grown to `sizes[i]` bytes at the time `stamps[i]`.

    `complete` is false if the connection closed before the HTTP message ended.
    """
    reply = Reply()
    for data, end in [(body, len(body))] if reader.ends_with == "body" else server_sent_events(body):
        at = stamps[bisect_left(sizes, end)]
        if data == b"[DONE]":
            reply.finished_at = reply.finished_at or at
        elif data:
            try:
                event = msgspec.json.decode(data)
                if error := event.get("error") or (event.get("object") == "error" and event):
                    message = error.get("message", error) if isinstance(error, dict) else error
                    return Reply(failure=("error_event", excerpt(str(message))))
                reader.read_event(event, at, reply)
            except (msgspec.DecodeError, ValueError, AttributeError, LookupError, TypeError, RecursionError):
                cause = "malformed" if complete else "disconnected"
                return Reply(failure=(cause, f"unreadable reply: {excerpt(data)}"))
    try:
        counts = [reply.input_tokens, reply.output_tokens, reply.cached_tokens, reply.first_chunk_tokens]
        msgspec.convert((reply.texts, reply.token_ids, counts), StorableReply)
    except msgspec.ValidationError as error:
        return Reply(failure=("malformed", f"a text, token id or count is wrong: {error}"))
    if reader.ends_with != "finish_event" and body and (complete or reader.ends_with == "body"):
        reply.finished_at = stamps[-1]
    if reply.finished_at is None and not reply.failure:
        message = (
            "the stream ended with no finish reason" if reply.times else f"no token in {excerpt(body, 100)!r}"
        )
        reply.failure = ("disconnected", message)
    return reply
