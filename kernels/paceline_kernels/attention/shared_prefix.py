"""Cascade attention's first half: decoding sequences that share a prefix attend to it together.

Each key of the prefix is then read once for a tile of sequences, not once for each. The decode jobs of
paged.py start from these partial results, at the prefix's end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.attention.fp8 import queries_for_fp8
from paceline_kernels.attention.jobs import JOB_WIDTH, JobPlanner, PrefixJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.softmax import LOG2_E, LSE_WIDTH, NO_SCORE, cap_scores, softmax_step
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two

# The columns of `PrefixJobs.by_token`.
MEMBER, PREFIX_LEN, NUM_SPLITS, FIRST_PARTIAL = map(tl.constexpr, range(JOB_WIDTH))
TARGET_PROGRAMS = 256  # prefixes are split until about so many programs run,
MIN_SPLIT_KEYS = 512  # but into no shorter parts,
MAX_SPLITS = 16  # and no more, since each of their sequences merges them


class SharedPrefix(NamedTuple):
    length: int  # in tokens, a whole number of blocks
    tokens: np.ndarray  # the step's decode tokens that attend to it


def max_prefix_jobs(planner: JobPlanner, num_decode_tokens: int) -> int:
    return TARGET_PROGRAMS // planner.num_kv_heads + MAX_SPLITS + num_decode_tokens // 4


def prefix_tables(
    planner: JobPlanner, prefixes: Sequence[SharedPrefix], num_tokens: int, max_jobs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two tables of `PrefixJobs`. A prefix that `max_jobs` has no room for is left out."""
    assert planner.prefix_tile
    per_job = planner.prefix_tile.block_m // planner.group_size
    keys_to_read = sum(length * ceil_div(len(tokens), per_job) for length, tokens in prefixes)
    split_keys = max(ceil_div(keys_to_read * planner.num_kv_heads, TARGET_PROGRAMS), MIN_SPLIT_KEYS)
    jobs: list[tuple[int, int, int, int]] = []
    by_token, num_members = np.zeros((num_tokens, JOB_WIDTH), np.int32), 0
    for length, tokens in prefixes:
        num_splits = min(max(length // split_keys, 1), MAX_SPLITS)
        if len(jobs) + ceil_div(len(tokens), per_job) * num_splits > max_jobs:
            continue
        tile, place = np.divmod(np.arange(len(tokens)), per_job)
        by_token[num_members : num_members + len(tokens), MEMBER.value] = tokens
        by_token[tokens, PREFIX_LEN.value], by_token[tokens, NUM_SPLITS.value] = length, num_splits
        by_token[tokens, FIRST_PARTIAL.value] = (len(jobs) + tile * num_splits) * per_job + place
        for first in range(0, len(tokens), per_job):
            count = min(per_job, len(tokens) - first)
            jobs += [(num_members + first, count, split, num_splits) for split in range(num_splits)]
        num_members += len(tokens)
    return np.array(jobs, np.int32).reshape(-1, JOB_WIDTH), by_token


@jit
def _prefix_attention(
    queries: tl.tensor,
    cache_descriptor: tl.tensor,
    cache_scales: tl.tensor,
    request_slots: tl.tensor,
    block_table: tl.tensor,
    jobs: tl.tensor,
    by_token: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    SOFT_CAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program runs one job for one KV head: its members' query heads, against one split of the prefix.

    Every query sees every key, so nothing is masked. It stores each row's output and log-sum-exp.
    """
    BLOCK_N: tl.constexpr = cache_descriptor.block_shape[0]
    BLOCK_D: tl.constexpr = cache_descriptor.block_shape[1]
    job, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    first_member, num_members = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    split, num_splits = tl.load(jobs + 4 * job + 2), tl.load(jobs + 4 * job + 3)
    if num_members == 0:
        if job == 0:  # as in paged.py
            pdl_wait(HOPPER)
        return
    first_token = tl.load(by_token + 4 * first_member + MEMBER)
    blocks = block_table + tl.load(request_slots + first_token) * table_stride
    num_steps = tl.load(by_token + 4 * first_token + PREFIX_LEN) // BLOCK_N
    kv_start, kv_end = (
        num_steps * split // num_splits * BLOCK_N,
        num_steps * (split + 1) // num_splits * BLOCK_N,
    )
    block = tl.load(blocks + kv_start // BLOCK_SIZE)
    row, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    member, head = row // GROUP_SIZE, kv_head * GROUP_SIZE + row % GROUP_SIZE
    token = tl.load(by_token + 4 * (first_member + member) + MEMBER, member < num_members, 0).to(tl.int64)
    pdl_wait(HOPPER)

    q = tl.load(queries + (token * query_stride + head * HEAD_SIZE)[:, None] + d, d < HEAD_SIZE, 0.0)
    key_scale = 1.0
    if cache_scales is not None:  # the values' scale is applied after merging
        q, key_scale = queries_for_fp8(q, tl.load(cache_scales))
    row_max = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
    row_sum, acc = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(kv_start, kv_end, BLOCK_N):
        cache_row = (block * 2 * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        block = tl.load(blocks + (start + BLOCK_N) // BLOCK_SIZE, start + BLOCK_N < kv_end, 0)
        k = cache_descriptor.load([cache_row, 0]).to(q.dtype)
        v = cache_descriptor.load([cache_row + NUM_KV_HEADS * BLOCK_SIZE, 0]).to(q.dtype)
        scores = cap_scores(tl.dot(q, k.T, input_precision="ieee") * key_scale, SOFT_CAP)
        row_max, row_sum, acc = softmax_step(row_max, row_sum, acc, scores, v, scale)

    partial_row = (job * (BLOCK_M // GROUP_SIZE) + member) * (NUM_KV_HEADS * GROUP_SIZE) + head
    partial = partials + partial_row * (BLOCK_D + LSE_WIDTH)
    tl.store(partial[:, None] + d, acc / row_sum[:, None], (member < num_members)[:, None])
    tl.store(partial + BLOCK_D, row_max + tl.log2(row_sum), member < num_members)


def attend_to_prefixes(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    prefixes: PrefixJobs,
    scale: float,
    soft_cap: float | None,
    cache_scales: Tensor | None,
) -> Tensor:
    """Return the partial results, [jobs, members of a job, heads, padded head size and log-sum-exp]."""
    (_, num_heads, head_size), (_, _, num_kv_heads, block_size, _) = queries.shape, cache.shape
    tile, group_size, block_d = prefixes.tile, num_heads // num_kv_heads, max(power_of_two(head_size), 16)
    shape = len(prefixes.table), tile.block_m // group_size, num_heads, block_d + LSE_WIDTH.value
    partials = queries.new_empty(shape, dtype=torch.float32)
    launch(
        _prefix_attention,
        (len(prefixes.table) * num_kv_heads,),
        # Inputs and output.
        queries=queries,
        query_stride=queries.stride(0),
        cache_descriptor=TensorDescriptor.from_tensor(
            cache.view(-1, head_size), [min(tile.block_n, block_size), block_d]
        ),
        cache_scales=cache_scales,
        partials=partials,
        # Where the tokens are, and how the work is divided.
        request_slots=tokens.request_slots,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        jobs=prefixes.table,
        by_token=prefixes.by_token,
        # Scores, shapes and tiling.
        scale=scale * LOG2_E.value,
        SOFT_CAP=soft_cap and soft_cap / scale,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        BLOCK_SIZE=block_size,
        HEAD_SIZE=head_size,
        BLOCK_M=tile.block_m,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return partials


@jit
def add_prefix(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    partials: tl.tensor,
    entries: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    num_splits: tl.tensor,
    NUM_HEADS: tl.constexpr,
    MEMBERS_PER_JOB: tl.constexpr,
) -> tl.tuple:
    """Add a prefix's partial results to an online softmax. `entries` points at each row's in `by_token`."""
    BLOCK_D: tl.constexpr = acc.shape[1]
    partial = partials + (tl.load(entries + FIRST_PARTIAL, mask, 0) * NUM_HEADS + head) * (
        BLOCK_D + LSE_WIDTH
    )
    for _ in range(num_splits):
        lse = tl.load(partial + BLOCK_D, mask, 0.0)
        outputs = tl.load(partial[:, None] + tl.arange(0, BLOCK_D)[None, :], mask[:, None], 0.0)
        new_max = tl.maximum(row_max, lse)
        weight, rescale = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + weight
        acc = acc * rescale[:, None] + outputs * weight[:, None]
        partial += MEMBERS_PER_JOB * NUM_HEADS * (BLOCK_D + LSE_WIDTH)
    return row_max, row_sum, acc
