"""How a worker joins the others in torch.distributed, and agrees on sizes with them."""

import os
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist

from paceline.config import ConfigError
from paceline.weights.shards import Shard
from paceline.worker.defaults import choose_device
from paceline.worker.distributed.wire import Seat

Value = TypeVar("Value")

PATIENCE = timedelta(hours=12)  # a peer may be downloading; the loop notices one that has died


class Peers:
    def __init__(self, seat: Seat) -> None:
        config, self._rank, self._rounds = seat.config, seat.rank, count()
        self._size, ranks = config.world_size, config.tensor_parallel_size
        if config.device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(seat.rank % torch.cuda.device_count())
        self.device = choose_device(config)
        on_gpu, self._store = self.device.type == "cuda", self._open_store(seat.store)
        identity = str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else seat.host
        devices = self.exchange(identity, str)
        self.sharers = devices.count(identity)  # of this device, this worker included
        if not on_gpu:
            torch.set_num_threads(max(torch.get_num_threads() // self.sharers, 1))
        backend = self._choose_backend(seat, len(set(devices)))
        _listen_only_on(seat.host)
        dist.init_process_group(backend, store=self._store, rank=seat.rank, world_size=self._size)
        stage, rank = divmod(seat.rank, ranks)
        groups = [dist.new_group(list(range(first, first + ranks))) for first in range(0, self._size, ranks)]
        # A lone worker keeps its collectives, which lets one GPU exercise them.
        group = groups[stage] if ranks > 1 or self._size == 1 else None
        stages = config.pipeline_parallel_size
        self.shard = Shard(rank, ranks, group, config.enable_expert_parallel, stage, stages)

    def exchange(self, value: Value, kind: Any) -> list[Value]:
        """Every worker's value, by rank. None returns until all have given theirs."""
        turn = next(self._rounds)
        self._store.set(f"paceline/{turn}/{self._rank}", msgspec.json.encode(value).decode())
        stored = (self._store.get(f"paceline/{turn}/{rank}") for rank in range(self._size))
        return [msgspec.json.decode(each, type=kind) for each in stored]

    def _open_store(self, place: str) -> dist.Store:
        store: dist.Store
        if place.startswith("/"):
            store = dist.FileStore(place, self._size)
        else:
            host, _, port = place.rpartition(":")
            store = dist.TCPStore(host, int(port))
        store.set_timeout(PATIENCE)
        return store

    def _choose_backend(self, seat: Seat, devices: int) -> str:
        asked = seat.config.distributed_backend
        if self.device.type == "cpu":
            if asked == "nccl":
                raise ConfigError("distributed_backend nccl needs GPUs")
            return "gloo"
        if asked == "gloo":
            if not seat.config.enforce_eager:
                raise ConfigError("distributed_backend gloo cannot run in CUDA graphs; add --enforce-eager")
            return "gloo"
        if devices < self._size:
            raise ConfigError(f"this layout needs {self._size} GPUs, but PyTorch finds {devices}")
        return "nccl"


def _listen_only_on(host: str) -> None:
    """Left alone, both libraries would take the machine's outward address."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
