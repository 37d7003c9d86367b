"""Sizes the request slots of servers that allocate a fixed KV cache for each: llama.cpp and Ollama."""

from dataclasses import dataclass
from typing import Any

from paceline_bench.engines.gpus import visible_gpus
from paceline_bench.suite.workload import LengthDistribution, Workload

MIN_SLOTS, MAX_SLOTS = 16, 256
MIN_CONTEXT_LEN = 1024
CHAT_TEMPLATE_TOKENS = 256
SHAREGPT_MAX_TOKENS = 2048
UNKNOWN_CONTEXT_LEN = 8192
"""For files, traces, images and accuracy tasks, whose lengths the suite does not state."""
CACHE_TOKENS, LARGE_CACHE_TOKENS = 1 << 16, 1 << 18
"""What all slots together may hold: 8 GiB and 32 GiB for an 8B model."""
LARGE_GPU_MIB = 47 << 10


@dataclass(frozen=True)
class Slots:
    count: int
    context_len: int
    """The tokens that each slot holds."""


def slots_for(workload: Workload | None, concurrency: int, max_model_len: int | None) -> Slots:
    """Return one slot for each concurrent request, as far as the cache's budget goes.

    Sizes are powers of two, so that similar tests share a server.
    """
    context_len = max_model_len or _power_of_two(max(MIN_CONTEXT_LEN, _longest_request(workload)))
    has_large_gpu = sum(gpu.total_mib() for gpu in visible_gpus()) >= LARGE_GPU_MIB
    budget = LARGE_CACHE_TOKENS if has_large_gpu else CACHE_TOKENS
    count = min(_power_of_two(max(MIN_SLOTS, concurrency)), MAX_SLOTS, budget // context_len)
    return Slots(max(1, count), context_len)


def _longest_request(workload: Workload | None) -> int:
    """Return an upper bound on a request's prompt and output, in tokens."""

    def longest(length: Any) -> int:
        return length.max if isinstance(length, LengthDistribution) else length or 0

    if workload and workload.dataset == "sharegpt":
        return SHAREGPT_MAX_TOKENS + CHAT_TEMPLATE_TOKENS
    if workload and workload.max_context_len:
        return workload.max_context_len + CHAT_TEMPLATE_TOKENS * (workload.dataset == "conversations")
    if not workload or workload.input_len is None or workload.images:
        return UNKNOWN_CONTEXT_LEN
    turn = (longest(workload.input_len) + longest(workload.output_len)) * (1 + (workload.range_ratio or 0))
    return int(turn * (workload.turns or 1)) + longest(workload.prefix_len) + CHAT_TEMPLATE_TOKENS


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
