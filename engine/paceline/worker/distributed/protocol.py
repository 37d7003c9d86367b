"""The messages between the executor and its workers: msgspec over ZeroMQ. Tensors go by torch.distributed."""

from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import zmq
from msgspec import Struct
from torch import Tensor

from paceline.config import EngineConfig
from paceline.messages import EngineInfo
from paceline.step import KVCacheConfig, Limits, ModelRunnerOutput, SchedulerOutput, TokenMasks


class WorkerSpec(Struct, frozen=True):
    """What a worker is started with."""

    config: EngineConfig
    rank: int
    executor: str  # the address of the executor's socket
    store: str  # where the ranks meet: a file, or host:port
    secret: str  # the executor talks only to those who know it
    host: str  # the worker's own address

    @property
    def reports(self) -> bool:
        """Whether this worker answers for all. That is the first rank of the last pipeline stage."""
        return self.rank == self.config.tensor_parallel_size * (self.config.pipeline_parallel_size - 1)


class Execute(Struct, tag=True):
    """Run a step. If it has masked sequences, a `Sample` follows."""

    number: int
    step: SchedulerOutput


class Sample(Struct, tag=True):
    masks: TokenMasks


class Profile(Struct, tag=True):
    path: str | None  # None starts one


class Call(Struct, tag=True):
    """Call a method of the worker's `WorkerControl`. Every worker answers with a `Returned`."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Returned(Struct, tag=True):
    number: int
    result: Any = None
    error: str | None = None


class Ready(Struct, tag=True):
    info: EngineInfo
    limits: Limits
    kv_cache_config: KVCacheConfig


class Drafts(Struct, tag=True):
    number: int
    tokens: list[list[int]]


class Output(Struct, tag=True):
    number: int
    output: ModelRunnerOutput


class Status(Struct, tag=True):
    """The reply to a `Profile`, or what a worker that cannot start sends in place of `Ready`."""

    error: str | None


Reply = Ready | Drafts | Output | Returned | Status


def _from_array(array: np.ndarray | Tensor) -> Any:
    if isinstance(array, Tensor):  # of a weight update
        return safetensors.torch.save({"tensor": array.detach().cpu().contiguous()})
    return array.item() if isinstance(array, np.generic) else (array.dtype.str, array.tobytes())


def _to_array(_: type, parts: Any) -> np.ndarray:
    return np.frombuffer(bytearray(parts[1]), parts[0])


encode = msgspec.msgpack.Encoder(enc_hook=_from_array).encode
decode_command = msgspec.msgpack.Decoder(Execute | Sample | Profile | Call, dec_hook=_to_array).decode
decode_reply = msgspec.msgpack.Decoder(Reply, dec_hook=_to_array).decode


def open_socket(kind: int) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    return socket
