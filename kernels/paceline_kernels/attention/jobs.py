"""Divide a step's attention into jobs of similar cost.

A job is four int32s: its first query token, its number of query tokens, its split-KV index, and its number of
splits. One program runs it for each KV head. A job of no tokens is padding, so a CUDA graph can launch a
fixed number of jobs. Padding comes last.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline_kernels.launch import ceil_div, power_of_two

JOB_WIDTH = 4
# A long step has a prefill tile of its own, and runs outside CUDA graphs. It is one of two kinds:
LONG_STEP = 768  # it has a chunk of more tokens than this, which attend to over DEEP_CHUNK_KEYS in all;
DEEP_CHUNK_KEYS = 12_000_000
LARGE_STEP = 2048  # or it has more tokens than this, and they attend to more keys than this on average
# The CUDA kernel runs one program on each multiprocessor at a time. Split-KV may fill so many waves of them.
SPLIT_WAVES = 4
JOB_OVERHEAD = 512  # starting a job and storing its result cost about as much as this many keys


class AttentionTile(NamedTuple):
    """The tiling and launch options of the attention kernel."""

    block_m: int  # rows of queries, each one head of one token
    block_n: int  # keys in one iteration
    num_warps: int
    num_stages: int
    split_programs: int = 0  # if set, split-KV cuts long contexts until about this many programs run
    min_split_keys: int = 0  # but into no parts shorter than this
    prefetch_programs: int = 0  # this many programs prefetch their first keys into L2 before `pdl_wait`
    tma: bool = False  # load keys and values with Hopper's tensor memory accelerator
    max_registers: int = 0  # if set, a cap that lets more programs share a multiprocessor
    decode_tokens: int = 1  # the most query tokens in one decode job; the planner sets it
    cuda: bool = False  # the tile is for the CUDA kernel of prefill.py, not for Triton


class PrefixJobs(NamedTuple):
    """The launch that attends to shared prefixes. A job's tokens are a run of the list of members."""

    tile: AttentionTile
    table: Tensor  # [jobs, JOB_WIDTH]
    # [tokens, JOB_WIDTH]. The first column is that list. The others give each token's length of prefix, or 0,
    # its number of splits, and the index of its first partial result.
    by_token: Tensor


class AttentionJobs(NamedTuple):
    """One launch of the attention kernel."""

    tile: AttentionTile
    table: Tensor  # [jobs, JOB_WIDTH]
    prefixes: PrefixJobs | None = None  # only for decode, in layers that see their whole context


@dataclass(frozen=True)
class JobPlanner:
    """Makes the tables of decode jobs and prefill jobs for layers of one shape.

    Its methods describe sequences by three arrays: `query_starts`, the index in the step of each one's first
    token; `query_lens`, its number of tokens in the step; and `seq_lens`, its length after the step. The
    kernel reads true lengths from the device, so `seq_lens` only balance the work and may be upper bounds.
    """

    num_kv_heads: int
    group_size: int  # query heads for each KV head
    decode_tile: AttentionTile
    prefill_tile: AttentionTile
    long_prefill_tile: AttentionTile | None = None  # if set, it replaces `prefill_tile` in long steps
    max_decode_len: int = 1
    prefix_tile: AttentionTile | None = None  # if set, decoding sequences may attend to a prefix together

    @classmethod
    def create(
        cls,
        num_kv_heads: int,
        group_size: int,
        decode_tile: AttentionTile,
        prefill_tile: AttentionTile,
        long_prefill_tile: AttentionTile | None = None,
        max_decode_len: int = 1,
        large_decode_tile: AttentionTile | None = None,
        prefix_tile: AttentionTile | None = None,
    ) -> "JobPlanner":
        """Return a planner whose tiles hold all the heads of a token.

        If a decode run overflows `decode_tile`, decode takes `large_decode_tile`, or else the prefill tile.
        """

        def holding_a_token(tile: AttentionTile) -> AttentionTile:
            return tile._replace(block_m=max(tile.block_m, power_of_two(group_size)))

        decode_tile, prefill_tile = holding_a_token(decode_tile), holding_a_token(prefill_tile)
        if max_decode_len * group_size > decode_tile.block_m:
            decode_tile = holding_a_token(large_decode_tile or prefill_tile)._replace(
                split_programs=decode_tile.split_programs, min_split_keys=decode_tile.min_split_keys
            )
        decode_tokens = min(max_decode_len, decode_tile.block_m // group_size)
        if decode_tokens > 1 and decode_tile.split_programs:  # more rows make each split dearer to merge
            min_split_keys = max(decode_tile.min_split_keys, 2 * decode_tile.block_n)
            decode_tile = decode_tile._replace(min_split_keys=min_split_keys)
        return cls(
            num_kv_heads=num_kv_heads,
            group_size=group_size,
            decode_tile=decode_tile._replace(decode_tokens=decode_tokens),
            prefill_tile=prefill_tile,
            long_prefill_tile=long_prefill_tile and holding_a_token(long_prefill_tile),
            max_decode_len=max_decode_len,
            prefix_tile=prefix_tile and holding_a_token(prefix_tile),
        )

    @property
    def tokens_per_prefill_job(self) -> int:
        return self.prefill_tile.block_m // self.group_size

    def for_step(self, query_lens: np.ndarray, seq_lens: np.ndarray) -> "JobPlanner":
        """Return the planner for this step: `for_long_steps()` if it is long, and otherwise this one."""
        if (num_tokens := query_lens.sum()) <= LONG_STEP:
            return self
        keys = query_lens * (seq_lens - query_lens / 2)
        has_deep_chunk = ((query_lens > LONG_STEP) & (keys > DEEP_CHUNK_KEYS)).any()
        is_large = num_tokens > LARGE_STEP and keys.sum() > LARGE_STEP * num_tokens
        return self.for_long_steps() if has_deep_chunk or is_large else self

    def for_long_steps(self) -> "JobPlanner":
        return replace(self, prefill_tile=self.long_prefill_tile) if self.long_prefill_tile else self

    def max_decode_jobs(self, num_tokens: int) -> int:
        """Return a bound on the decode jobs of any step with this many decode tokens."""
        return num_tokens + self._extra_splits

    @property
    def max_prefill_splits(self) -> int:
        """The most prefill jobs of a step that are splits, and so a bound on the jobs that splitting adds."""
        return self.prefill_tile.split_programs // self.num_kv_heads if self.prefill_tile.cuda else 0

    def decode_jobs(
        self, query_starts: np.ndarray, query_lens: np.ndarray, seq_lens: np.ndarray
    ) -> np.ndarray:
        """Return the jobs for runs of up to `max_decode_len` tokens, the longest context first.

        All the tokens of a job share one pass over their context. The jobs that are split come first, and
        there are at most twice `_extra_splits` of them, which bounds the kernel's scratch memory.
        """
        if self.max_decode_len > self.decode_tile.decode_tokens:
            sequence, offsets, job_lens = cut_runs(query_lens, self.decode_tile.decode_tokens)
            query_starts, query_lens, seq_lens = (
                query_starts[sequence] + offsets,
                job_lens,
                seq_lens[sequence],
            )
        order = np.argsort(-seq_lens)
        num_splits = np.ones(len(order), np.int32)
        if self._extra_splits:
            split_keys = max(
                ceil_div(int(seq_lens.sum()), self._extra_splits), self.decode_tile.min_split_keys
            )
            num_splits = (seq_lens[order] + (split_keys - 1)) // split_keys
        owner, split = _expand(num_splits)
        run = order[owner]
        jobs = np.empty((len(run), JOB_WIDTH), np.int32)
        jobs[:, 0] = query_starts[run]
        jobs[:, 1] = query_lens[run] if self.max_decode_len > 1 else 1
        jobs[:, 2] = split
        jobs[:, 3] = num_splits[owner]
        return jobs

    def prefill_jobs(
        self, query_starts: np.ndarray, query_lens: np.ndarray, seq_lens: np.ndarray
    ) -> np.ndarray:
        """Return the jobs for runs of any length, the longest context first. Split jobs come first."""
        sequence, offsets, job_lens = cut_runs(query_lens, self.tokens_per_prefill_job)
        first_positions = (seq_lens - query_lens)[sequence] + offsets
        order = np.argsort(-first_positions)
        num_splits = self._prefill_splits(first_positions[order])
        owner, split = _expand(num_splits)
        piece = order[owner]
        jobs = np.empty((len(piece), JOB_WIDTH), np.int32)
        jobs[:, 0] = (query_starts[sequence] + offsets)[piece]
        jobs[:, 1] = job_lens[piece]
        jobs[:, 2] = split
        jobs[:, 3] = num_splits[owner]
        return jobs

    def _prefill_splits(self, contexts: np.ndarray) -> np.ndarray:
        """Return how many parts to cut each job's context into, given their lengths in descending order.

        A short chunk after a long prefix has too few jobs to fill the GPU. Of the cuts that fill one, two or
        more waves, this takes the one that ends soonest if each wave lasts as long as its longest part.
        """
        tile, whole = self.prefill_tile, np.ones(len(contexts), np.int64)
        if not (self.max_prefill_splits and len(contexts) and contexts[0] >= 2 * tile.min_split_keys):
            return whole
        num_sms, contexts = tile.split_programs // SPLIT_WAVES, contexts.astype(np.int64)

        def filling(waves: int) -> np.ndarray:
            # A chunk's jobs differ slightly in length, and the quarter keeps them from being rounded apart.
            shares = contexts * (waves * num_sms // self.num_kv_heads) / contexts.sum() + 0.25
            return np.maximum(np.minimum(shares.astype(np.int64), contexts // tile.min_split_keys), 1)

        def duration(num_splits: np.ndarray) -> int:
            parts = np.sort(np.repeat(contexts // num_splits, num_splits * self.num_kv_heads))
            return int((parts[::-num_sms] + JOB_OVERHEAD).sum())

        if filling(SPLIT_WAVES)[0] == 1:
            return whole
        cuts = [whole, *map(filling, range(1, SPLIT_WAVES + 1))]
        return min((cut for cut in cuts if cut[cut > 1].sum() <= self.max_prefill_splits), key=duration)

    @property
    def _extra_splits(self) -> int:
        """The most jobs that split-KV adds to a step."""
        return self.decode_tile.split_programs // self.num_kv_heads


def cut_runs(query_lens: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut runs into pieces of up to `size` tokens. Return each piece's run, offset within it, and length."""
    sequence, index = _expand((query_lens + (size - 1)) // size)
    offsets = index * size
    return sequence, offsets, np.minimum(query_lens[sequence] - offsets, size)


def _expand(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sizes [2, 3], return the owners [0, 0, 1, 1, 1] and the indices within them [0, 1, 0, 1, 2]."""
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) - (sizes.cumsum() - sizes)[owner]
