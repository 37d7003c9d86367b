"""The process group over which a trainer broadcasts weights to the workers.

It stands beside any default group of either side, and is built as `init_process_group` builds one, so a
trainer that has none may use that function. The tensors' names and shapes come apart, as JSON. Nothing that
crosses the group is unpickled.
"""

import math
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any, Literal

import psutil
import torch
import torch.distributed as dist
from msgspec import Meta, Struct
from torch import Tensor

from paceline.config import ConfigError, first_line

Backend = Literal["nccl", "gloo"]
Positive = Annotated[int, Meta(ge=1, le=2**31)]

MAX_TENSOR_BYTES = 64 << 30


class InitInfo(Struct, kw_only=True):
    """How to reach the trainer, which is rank 0."""

    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Positive  # the first worker's rank
    world_size: Positive
    backend: Backend | None = None  # by default NCCL for a GPU, and gloo for a CPU
    timeout_s: Annotated[float, Meta(gt=0, le=86400)] = 300
    packed: Literal[False] = False


class UpdateInfo(Struct, forbid_unknown_fields=True):
    """The tensors that the trainer is about to broadcast, in order."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[Annotated[int, Meta(ge=0)]]] = []

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must have one length")
        for name, dtype_name, shape in zip(self.names, self.dtype_names, self.shapes, strict=True):
            if not isinstance(dtype := vars(torch).get(dtype_name), torch.dtype):
                raise ValueError(f"{name} has the unknown dtype {dtype_name}")
            if math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
                raise ValueError(f"{name} is larger than {MAX_TENSOR_BYTES >> 30} GiB")


class TransferGroup:
    """One member's end of the group. Rank 0 sends, and the others receive."""

    def __init__(self, store: dist.Store, info: InitInfo, rank: int, device: torch.device) -> None:
        """This returns once every member has joined."""
        self._timeout = timedelta(seconds=info.timeout_s)
        backend = info.backend or ("nccl" if device.type == "cuda" else "gloo")
        if backend == "nccl" and device.type != "cuda":
            raise ConfigError("the backend nccl needs a GPU; gloo runs on a CPU")
        self._device = device if backend == "nccl" else torch.device("cpu")
        for prefix in ("default_pg", "0/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        address = own_address(info.master_address, info.master_port)
        build = _nccl_group if backend == "nccl" else _gloo_group
        self._group = build(store, rank, info.world_size, address, self._timeout)

    @classmethod
    def join(cls, info: InitInfo, rank: int, device: torch.device) -> "TransferGroup":
        if rank >= info.world_size:
            raise ConfigError(f"world_size is {info.world_size}, which leaves no room for the rank {rank}")
        host, port, timeout = info.master_address, info.master_port, timedelta(seconds=info.timeout_s)
        try:
            return cls(dist.TCPStore(host, port, info.world_size, timeout=timeout), info, rank, device)
        except (RuntimeError, OSError) as error:
            raise ConfigError(f"cannot join the trainer at {host}:{port}: {first_line(error)}") from None

    def send(self, tensor: Tensor) -> None:
        self._broadcast(tensor.detach().to(self._device).contiguous())

    def receive(self, info: UpdateInfo) -> Iterator[tuple[str, Tensor]]:
        for name, dtype_name, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype_name), device=self._device)
            try:
                self._broadcast(tensor)
            except RuntimeError as error:
                raise ConnectionError(f"{name} did not come from the trainer: {first_line(error)}") from None
            yield name, tensor

    def close(self) -> None:
        self._group.abort()

    def _broadcast(self, tensor: Tensor) -> None:
        # As bytes, since the backends know no FP8. With a timeout, NCCL's wait blocks the host too.
        self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait(self._timeout)


def _gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def _nccl_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    listen_only_on(address)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # a lost peer must not end this process
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def listen_only_on(address: str) -> None:
    """Bind gloo and NCCL to this address. Left alone, both would take the machine's outward one."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def own_address(host: str, port: int) -> str:
    """Return the address from which this machine reaches `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
