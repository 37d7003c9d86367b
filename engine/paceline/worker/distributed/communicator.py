"""How a worker joins the others in torch.distributed, and agrees with them on sizes at start.

The collectives that run inside a step, such as the all-reduce, are in layers/.
"""

from collections import Counter
from datetime import timedelta
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from paceline.config import ConfigError, EngineConfig
from paceline.step import KVCacheGroup
from paceline.weights.shards import Shard
from paceline.weights.transfer import listen_only_on
from paceline.worker.defaults import choose_device, choose_num_threads
from paceline.worker.distributed.protocol import WorkerSpec

Value = TypeVar("Value")
Shapes = dict[str, tuple[int, int]]
Groups = tuple[KVCacheGroup, ...]

STORE_TIMEOUT = timedelta(hours=12)  # another worker may be downloading; the executor notices one that died


class Communicator:
    """The communicator of a worker that has the whole model to itself."""

    rank = 0
    shard = Shard()
    workers_on_device = 1

    def all_gather(self, value: Value, kind: Any) -> list[Value]:
        """Return every worker's value, of the type `kind`, by rank. It waits until all have given theirs."""
        return [value]

    def barrier(self) -> None:
        self.all_gather(None, None)

    def minimum(self, value: int) -> int:
        return min(self.all_gather(value, int))

    def merge(self, shapes: Shapes) -> Shapes:
        return reduce(or_, self.all_gather(shapes, Shapes))

    def agree_on_groups(self, own: Groups) -> tuple[Groups, list[int]]:
        """Return the scheduler's KV cache groups, and which of them each of this worker's groups is.

        Pipeline stages hold different layers, so there are as many groups of a kind as any one stage has,
        and a recurrent state has as many blocks as any one stage needs.
        """
        stages = self.all_gather(own, Groups)
        span = max((each.span for stage in stages for each in stage if each.kind == "recurrent"), default=0)

        def widened(stage: Groups) -> Groups:
            return tuple(each._replace(span=span) if each.kind == "recurrent" else each for each in stage)

        own, groups = widened(own), tuple(reduce(or_, map(Counter, map(widened, stages))).elements())
        return groups, [groups.index(group) + own[:index].count(group) for index, group in enumerate(own)]


class DistributedCommunicator(Communicator):
    def __init__(self, spec: WorkerSpec) -> None:
        config, self.rank, self._rounds = spec.config, spec.rank, count()
        self._world_size, tp_size = config.world_size, config.tensor_parallel_size
        if config.device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(spec.rank % torch.cuda.device_count())
        device = choose_device(config)
        self._store = self._open_store(spec.store)
        device_id = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else spec.host
        device_ids = self.all_gather(device_id, str)
        self.workers_on_device = device_ids.count(device_id)
        if device.type == "cpu":
            torch.set_num_threads(max(choose_num_threads() // self.workers_on_device, 1))
        backend = _choose_backend(config, device, num_devices=len(set(device_ids)))
        listen_only_on(spec.host)
        dist.init_process_group(backend, store=self._store, rank=spec.rank, world_size=self._world_size)
        pp_rank, tp_rank = divmod(spec.rank, tp_size)
        firsts = range(0, self._world_size, tp_size)
        tp_groups = [dist.new_group(list(range(first, first + tp_size))) for first in firsts]
        # A lone worker keeps its collectives, which lets one GPU exercise them.
        tp_group = tp_groups[pp_rank] if tp_size > 1 or self._world_size == 1 else None
        self.shard = Shard(
            tp_rank=tp_rank,
            tp_size=tp_size,
            tp_group=tp_group,
            expert_parallel=config.enable_expert_parallel,
            pp_rank=pp_rank,
            pp_size=config.pipeline_parallel_size,
        )

    def all_gather(self, value: Value, kind: Any) -> list[Value]:
        prefix = f"paceline/{next(self._rounds)}"
        self._store.set(f"{prefix}/{self.rank}", msgspec.json.encode(value).decode())
        stored = (self._store.get(f"{prefix}/{rank}") for rank in range(self._world_size))
        return [msgspec.json.decode(each, type=kind) for each in stored]

    def _open_store(self, location: str) -> dist.Store:
        store: dist.Store
        if location.startswith("/"):
            store = dist.FileStore(location, self._world_size)
        else:
            host, _, port = location.rpartition(":")
            store = dist.TCPStore(host, int(port))
        store.set_timeout(STORE_TIMEOUT)
        return store


def _choose_backend(config: EngineConfig, device: torch.device, num_devices: int) -> str:
    if device.type == "cpu":
        if config.distributed_backend == "nccl":
            raise ConfigError("distributed_backend nccl needs GPUs")
        return "gloo"
    if config.distributed_backend == "gloo":
        if not config.enforce_eager:
            raise ConfigError("distributed_backend gloo cannot run in CUDA graphs; add --enforce-eager")
        return "gloo"
    if num_devices < config.world_size:
        raise ConfigError(f"this layout needs {config.world_size} GPUs, but PyTorch finds {num_devices}")
    return "nccl"
