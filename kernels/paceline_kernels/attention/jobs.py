"""Divide a step's attention into jobs of similar cost.

A job is four int32s: first token, token count, split, splits. It runs once for each KV head. A count of 0
is padding, so a CUDA graph can launch a fixed number of jobs.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline_kernels.launch import ceil_div, power_of_two

JOB_WIDTH = 4
LONG_STEP = 2048  # a long step has more tokens than this, and they see more keys than this on average


class AttentionTile(NamedTuple):
    pairs: int  # (token, head) pairs
    keys: int
    warps: int
    stages: int
    split_programs: int = 0  # if set, long contexts are split until about this many programs run
    split_keys: int = 0  # but into no shorter parts than this
    prefetching: int = 0  # so many programs send their first block to L2 while the queries are awaited
    tma: bool = False  # load with Hopper's copy engine
    registers: int = 0  # if set, a cap that lets more programs share a multiprocessor


class AttentionJobs(NamedTuple):
    tile: AttentionTile
    table: Tensor


@dataclass(frozen=True)
class JobPlanner:
    """Rows that advance by one token take the narrow tile, and the others the wide one."""

    kv_heads: int
    group: int
    narrow: AttentionTile
    wide: AttentionTile
    long: AttentionTile | None = None  # if set, it is the wide tile of long steps

    def __post_init__(self) -> None:
        for name in ("narrow", "wide"):
            tile = getattr(self, name)
            object.__setattr__(self, name, tile._replace(pairs=max(tile.pairs, power_of_two(self.group))))

    @property
    def _extra_splits(self) -> int:
        return self.narrow.split_programs // self.kv_heads

    @property
    def tokens_a_wide_job(self) -> int:
        return self.wide.pairs // self.group

    def for_step(self, counts: np.ndarray, contexts: np.ndarray) -> "JobPlanner":
        tokens = counts.sum()
        is_long = tokens > LONG_STEP and counts @ (contexts - counts / 2) > LONG_STEP * tokens
        return self.for_long_steps() if is_long else self

    def for_long_steps(self) -> "JobPlanner":
        return replace(self, wide=self.long) if self.long else self

    def most_narrow_jobs(self, rows: int) -> int:
        return rows + self._extra_splits

    def narrow_jobs(self, firsts: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Jobs for single tokens, the longest first. `contexts` only balances, so it may overestimate."""
        order = np.argsort(-contexts)
        splits = np.ones(len(order), np.int32)
        if self._extra_splits:
            part = max(ceil_div(int(contexts.sum()), self._extra_splits), self.narrow.split_keys)
            splits = (contexts[order] + (part - 1)) // part
        owner, split = _expand(splits)
        jobs = np.ones((len(owner), JOB_WIDTH), np.int32)
        jobs[:, 0], jobs[:, 2], jobs[:, 3] = firsts[order[owner]], split, splits[owner]
        return jobs

    def wide_jobs(self, firsts: np.ndarray, counts: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Jobs for runs of tokens, the longest context first."""
        size = self.tokens_a_wide_job
        owner, index = _expand((counts + (size - 1)) // size)
        left = counts[owner] - index * size
        jobs = np.zeros((len(owner), JOB_WIDTH), np.int32)
        jobs[:, 0], jobs[:, 1], jobs[:, 3] = firsts[owner] + index * size, np.minimum(left, size), 1
        return jobs[np.argsort(left - contexts[owner])]


def latent_group(heads: int) -> int:
    """How many of the heads that share a latent cache one program takes."""
    return math.gcd(heads, 16)


def latent_planner(heads: int, element_size: int, shared_memory: int = 0) -> JobPlanner:
    """Its tiles hold latents of 512 + 64 without spilling, and give each warp keys of its own."""
    small = AttentionTile(16, 32, warps=4, stages=2) if element_size == 2 else AttentionTile(16, 16, 8, 1)
    wide = (
        AttentionTile(32, 64, warps=8, stages=2) if element_size == 2 and shared_memory > 128 << 10 else small
    )
    group = latent_group(heads)
    return JobPlanner(heads // group, group, small._replace(split_programs=512, split_keys=128), wide)


def _expand(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sizes [2, 3], return the owners [0, 0, 1, 1, 1] and the places within them [0, 1, 0, 1, 2]."""
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) - (sizes.cumsum() - sizes)[owner]
