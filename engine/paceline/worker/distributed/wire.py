"""What passes between the step loop and its workers: msgspec over ZeroMQ. Tensors go by torch.distributed."""

from typing import Any

import msgspec
import numpy as np
import zmq
from msgspec import Struct
from msgspec.structs import replace

from paceline.config import EngineConfig
from paceline.messages import EngineInfo
from paceline.step import Admission, CacheLayout, Limits, ModelRunnerOutput, SchedulerOutput


class Seat(Struct, frozen=True):
    """What a worker is started with."""

    config: EngineConfig
    rank: int
    loop: str  # the address of the loop's socket
    store: str  # where the ranks meet: a file, or host:port
    secret: str  # the loop talks only to those who know it
    host: str  # the worker's own address

    @property
    def reports(self) -> bool:
        """The first rank of the last stage answers for all."""
        return self.rank == self.config.tensor_parallel_size * (self.config.pipeline_parallel_size - 1)


class Run(Struct, tag=True):
    number: int
    plan: SchedulerOutput
    tokenizers: dict[
        str, str
    ]  # by path, those that its grammars are the first to use: a node may lack the file


class Profile(Struct, tag=True):
    path: str | None  # None starts one


class Ready(Struct, tag=True):
    info: EngineInfo
    limits: Limits
    layout: CacheLayout
    depth: int


class Result(Struct, tag=True):
    number: int
    step: ModelRunnerOutput


class Answer(Struct, tag=True):
    """To a `Profile`, or in place of `Ready`."""

    error: str | None


def _from_array(array: np.ndarray) -> Any:
    return array.item() if isinstance(array, np.generic) else (array.dtype.str, array.tobytes())


def _to_array(_: type, parts: Any) -> np.ndarray:
    return np.frombuffer(bytearray(parts[1]), parts[0])


encode = msgspec.msgpack.Encoder(enc_hook=_from_array).encode
decode_command = msgspec.msgpack.Decoder(Run | Profile, dec_hook=_to_array).decode
decode_reply = msgspec.msgpack.Decoder(Ready | Result | Answer, dec_hook=_to_array).decode


def without_matcher(admission: Admission) -> Admission:
    """A compiled grammar cannot travel, so each worker that samples compiles its own."""
    request = admission.request
    logits_processors = request.logits_processors and replace(request.logits_processors, matcher=None)
    return admission._replace(request=replace(request, logits_processors=logits_processors))


def open_socket(kind: int) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    return socket
