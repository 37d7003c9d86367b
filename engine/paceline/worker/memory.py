"""How much memory the KV cache may take, once the weights are loaded."""

from collections.abc import Callable

import psutil
import torch

from paceline.config import EngineConfig
from paceline.host import available_memory
from paceline.step import KVCacheGroup, Limits
from paceline.worker.cuda_graphs import MAX_GRAPH_TOKENS
from paceline.worker.distributed.communicator import Communicator
from paceline.worker.multimodal.encoder_cache import ENCODER_CACHE_BYTES
from paceline.worker.multimodal.encoder_runner import EncoderRunner

MIN_CPU_CACHE_BYTES, MAX_CPU_CACHE_BYTES = 128 << 20, 4 << 30
DRIVER_GRAPH_BYTES = 256 << 20  # what the driver needs for the graphs themselves
HEADROOM_BYTES = 2 << 30  # always left free on a GPU, for steps that run outside a graph
NO_ROOM = "no memory is left for the KV cache; raise gpu_memory_utilization or kv_cache_memory_bytes"


def cpu_cache_bytes(config: EngineConfig, num_workers: int) -> int:
    """Return the configured size, or else half of what is left of this worker's share of memory."""
    if config.cpu_kvcache_space:
        return int(config.cpu_kvcache_space * 2**30)
    share = available_memory() // (num_workers * config.data_parallel_size)
    left = share - psutil.Process().memory_info().rss
    return min(max(left // 2, MIN_CPU_CACHE_BYTES), MAX_CPU_CACHE_BYTES)


def most_useful_blocks(group: KVCacheGroup, limits: Limits) -> int:
    """Return how many of a group's blocks one request could fill."""
    if group.kind == "recurrent":
        return 5 * group.span  # its state, two snapshots of its prompt and two of its reply
    return -(-(group.span if group.kind == "cross" else limits.max_model_len) // limits.block_size)


class GpuMemory:
    """Create it before anything is loaded, so that it can tell this worker's memory from other programs'."""

    def __init__(self, config: EngineConfig, limits: Limits, communicator: Communicator) -> None:
        self._config, self._limits, self._communicator = config, limits, communicator
        self._free_at_start = self._free_bytes()

    def cache_bytes(
        self, dummy_run: Callable[[int], None], encoder_runner: EncoderRunner | None, graph_logits_bytes: int
    ) -> int:
        """Return this worker's share of the GPU, less the weights and what the largest step needs.

        `graph_logits_bytes` is the most that the sampler's graphs hold, or 0 if no graph will be captured.
        """
        torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved()
        dummy_run(self._limits.max_num_batched_tokens)
        activations = torch.cuda.memory_reserved() - idle
        reserved = 0.0
        if graph_logits_bytes:  # graphs work in a memory pool of their own
            graph_share = min(MAX_GRAPH_TOKENS / self._limits.max_num_batched_tokens, 1)
            reserved += activations * graph_share + graph_logits_bytes + DRIVER_GRAPH_BYTES
        if encoder_runner:
            encoder_runner.dummy_run()
            reserved += ENCODER_CACHE_BYTES
        free, total = self._free_bytes(), torch.cuda.mem_get_info()[1]
        allowed = total * self._config.gpu_memory_utilization - (self._free_at_start - free)
        return int(min(allowed, free - HEADROOM_BYTES) - reserved) // self._communicator.workers_on_device

    def _free_bytes(self) -> int:
        # Workers may share a device, so none measures it while another allocates.
        self._communicator.barrier()
        free = torch.cuda.mem_get_info()[0]
        self._communicator.barrier()
        return free
