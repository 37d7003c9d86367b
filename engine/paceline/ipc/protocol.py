"""The messages between an engine core and its clients, which travel as MessagePack."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.messages import Adapter, LogitsProcessors, Request, StepOutput

UtilityMethod = Literal["stats", "reset_prefix_cache", "start_profile", "stop_profile", "load_adapter"]
ControlMethod = Literal[
    "abort_all",
    "finish_weight_update",
    "get_weight_version",
    "init_weight_transfer_engine",
    "is_paused",
    "pause",
    "receive_weights",
    "refusal",
    "resume",
    "shutdown_weight_transfer_engine",
    "sleep",
    "start_weight_update",
    "update_from_checkpoint",
    "update_weight_version",
    "wake_up",
]


class Add(Struct, array_like=True, tag=0):
    """Adds the requests of one API call.

    They share their logits processors and media, which can be large, so those travel once, beside them.
    """

    client_index: int
    requests: list[Request]
    logits_processors: LogitsProcessors | None
    # `logits_processors.processors` again, under a type that can be decoded.
    processors: tuple[TimestampRules, ...]
    media_values: dict[bytes, bytes]  # by `Media.key`

    @classmethod
    def of(cls, requests: list[Request], client_index: int = 0) -> "Add":
        """Take the shared parts out of the requests."""
        logits_processors = requests[0].logits_processors
        media_values = {media.key: media.values for request in requests for media in request.media}
        if logits_processors or media_values:
            requests = [_with_shared_parts(request, None, {}) for request in requests]
        processors = logits_processors.processors if logits_processors else ()
        return cls(client_index, requests, logits_processors, processors, media_values)

    def full_requests(self) -> list[Request]:
        """Return the requests with their shared parts put back."""
        if not (self.logits_processors or self.media_values):
            return self.requests
        shared = self.logits_processors and replace(self.logits_processors, processors=self.processors)
        return [_with_shared_parts(request, shared, self.media_values) for request in self.requests]


class Abort(Struct, array_like=True, tag=1):
    client_index: int
    request_id: int


class UtilityCall(Struct, array_like=True, tag=2):
    """Calls a method of the engine core between two steps."""

    client_index: int
    call_id: int
    method: UtilityMethod
    arguments: list[str | Adapter]


class ControlCall(Struct, array_like=True, tag=6):
    """Calls a method of the `EngineControl`. The answer may wait for open requests to end."""

    client_index: int
    call_id: int
    method: ControlMethod
    arguments: list[Any]


class Wake(Struct, array_like=True, tag=3):
    """Ends the main loop's sleep. Another thread of the engine's own process sends it."""


class Step(Struct, array_like=True, tag=4):
    output: StepOutput


class UtilityResult(Struct, array_like=True, tag=5):
    """The reply to a `UtilityCall` or a `ControlCall`."""

    call_id: int
    result: Any = None
    error: str | None = None
    is_bad_input: bool = False  # whether the error is the arguments' fault, and not the engine's state's


ToEngine = Add | Abort | UtilityCall | ControlCall | Wake
ToClient = Step | UtilityResult


def _with_shared_parts(
    request: Request, logits_processors: LogitsProcessors | None, media_values: dict[bytes, bytes]
) -> Request:
    media = tuple(replace(each, values=media_values.get(each.key, b"")) for each in request.media)
    return replace(request, logits_processors=logits_processors, media=media)
