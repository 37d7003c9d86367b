"""The messages between the engine process and its clients."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.messages import Adapter, LogitsProcessors, Media, Request, StepOutput

if TYPE_CHECKING:
    pass

Method = Literal["stats", "reset_prefix_cache", "start_profile", "stop_profile", "load_adapter"]


class Add(msgspec.Struct, array_like=True, tag=0):
    """The requests of one call. They share their edits and media, which can be large and so travel once."""

    requests: list[Request]
    logits_processors: LogitsProcessors | None
    processors: tuple[TimestampRules, ...]  # of the edits, under a type that can be decoded
    values: dict[bytes, bytes]  # of the media, by key

    @classmethod
    def of(cls, requests: list[Request]) -> "Add":
        logits_processors = requests[0].logits_processors
        values = {each.key: each.values for request in requests for each in request.media}
        if not (logits_processors or values):
            return cls(requests, None, (), values)
        return cls(
            with_shared_parts(requests, None, {}),
            logits_processors,
            logits_processors.processors if logits_processors else (),
            values,
        )


class Abort(msgspec.Struct, array_like=True, tag=1):
    id: int


class Call(msgspec.Struct, array_like=True, tag=2):
    rank: int
    method: Method
    arguments: list[str | Adapter]


class Wake(msgspec.Struct, array_like=True, tag=5):
    """From another thread of the loop's own process."""


class Step(msgspec.Struct, array_like=True, tag=3):
    output: StepOutput


class Answer(msgspec.Struct, array_like=True, tag=4):
    """A front end's calls are answered in their order."""

    result: Any = None
    error: str | None = None


def with_shared_parts(
    requests: list[Request], logits_processors: LogitsProcessors | None, values: dict[bytes, bytes]
) -> list[Request]:
    def media(request: Request) -> tuple[Media, ...]:
        return tuple(replace(each, values=values.get(each.key, b"")) for each in request.media)

    return [
        replace(request, logits_processors=logits_processors, media=media(request)) for request in requests
    ]
