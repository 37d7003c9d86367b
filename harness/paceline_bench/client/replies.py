"""Turns stamped bytes into a reply: its tokens' times, its counts, or the cause of its failure."""

from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Annotated, Any, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Contents = tuple[list[str], list[Count], Count | None, Count | None, Count]


@dataclass
class Reply:
    times: list[float] = field(default_factory=list)
    """When each chunk that held tokens was whole."""
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finished_at: float | None = None
    reached_limit: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    failure: tuple[str, str] | None = None
    """A cause and a message."""

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def add(self, text: str, at: float) -> None:
        self.times.append(at)
        self.texts.append(text)

    def token_span(self) -> tuple[float, float]:
        """When the first and the last token came."""
        if not self.times:
            return nan, nan
        # With fewer chunks than tokens, the last tokens may have had no text; the finish reason follows them.
        all_seen = len(self.times) >= (self.output_tokens or 0)
        return self.times[0], self.times[-1] if all_seen else max(self.times[-1], self.finished_at or 0)


@dataclass(frozen=True)
class Reader:
    read_event: Callable[[dict[str, Any], float, Reply], None]
    """Adds one JSON object, whole at the given time, to the reply."""
    ends_with: Literal["finish_event", "stream", "body"] = "finish_event"
    """What marks a whole reply: an event that says so, the end of the stream, or one unstreamed object."""


def server_sent_events(stream: bytes) -> Iterator[tuple[bytes, int]]:
    """Each event's data, and the offset at which that data ends."""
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
    """Reads a 200 whose body was `sizes[i]` bytes long at `stamps[i]`."""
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
                    return Reply(failure=("error_event", str(message)[:300]))
                reader.read_event(event, at, reply)
            except (msgspec.DecodeError, ValueError, AttributeError, LookupError, TypeError, RecursionError):
                cause = "malformed" if complete else "disconnected"
                return Reply(failure=(cause, f"unreadable reply: {data[:200].decode(errors='replace')}"))
    try:
        counts = (reply.input_tokens, reply.output_tokens, reply.cached_tokens)
        msgspec.convert((reply.texts, reply.token_ids, *counts), Contents)
    except msgspec.ValidationError as error:
        return Reply(failure=("malformed", f"a text, token id or count is wrong: {error}"))
    if reader.ends_with != "finish_event" and body and (complete or reader.ends_with == "body"):
        reply.finished_at = stamps[-1]
    if reply.finished_at is None and not reply.failure:
        said = "the stream ended with no finish reason" if reply.times else f"no token in {body[:100]!r}"
        reply.failure = ("disconnected", said)
    return reply
