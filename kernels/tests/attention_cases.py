"""Paged caches and jobs for attention's tests."""

import numpy as np
import torch
from kernel_cases import DEVICE, int32, normal

from paceline_kernels.attention.jobs import AttentionJobs, JobPlanner
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.tiles import CUDA_PREFILL_TILES, attention_tiles, cuda_prefill_tile


def paged(query_lens, seq_lens, shape, dtype):
    """Sequences in shuffled blocks. What they have not written holds large stale values."""
    _, kv_heads, size, block_size = shape
    width = -(-max(seq_lens) // block_size)
    table = int32(np.random.default_rng(0).permutation(len(query_lens) * width).reshape(-1, width) + 1)
    cache = normal(table.numel() + 1, 2, kv_heads, block_size, size, dtype=dtype)
    for row, context in enumerate(seq_lens):
        unwritten = torch.arange(context, width * block_size, device=DEVICE)
        cache[table[row, unwritten // block_size], :, :, unwritten % block_size] = 1e4
    positions = np.concatenate(
        [np.arange(end - count, end) for count, end in zip(query_lens, seq_lens, strict=True)]
    )
    return cache, PagedTokens(int32(np.arange(len(query_lens)).repeat(query_lens)), int32(positions), table)


def jobs_for(query_lens, seq_lens, shape, dtype, invariant=False, planner=None, **changes):
    """Padded decode and prefill jobs. `changes` apply to the prefill tile."""
    heads, kv_heads, size, _ = shape
    tiles = attention_tiles(size, dtype.itemsize, invariant)
    planner = planner or JobPlanner.create(kv_heads, heads // kv_heads, *tiles)
    query_lens, seq_lens = np.array(query_lens), np.array(seq_lens)
    starts, is_decode = query_lens.cumsum() - query_lens, query_lens <= planner.max_decode_len
    upper_bounds = seq_lens[is_decode] + 100  # as under speculation
    decode = planner.decode_jobs(starts[is_decode], query_lens[is_decode], upper_bounds)
    prefill = planner.prefill_jobs(starts[~is_decode], query_lens[~is_decode], seq_lens[~is_decode])
    assert len(decode) <= planner.max_decode_jobs(query_lens[is_decode].sum())
    padded = [int32(np.pad(jobs, ((0, 2), (0, 0)))) for jobs in (decode, prefill)]
    return [
        AttentionJobs(planner.decode_tile, padded[0]),
        AttentionJobs(planner.prefill_tile._replace(**changes), padded[1]),
    ]


def hopper_prefill_jobs(query_lens, seq_lens, shape, dtype, cache, **tile_changes):
    heads, kv_heads, size, _ = shape
    tile = cuda_prefill_tile(size, *CUDA_PREFILL_TILES[cache.itemsize, size])._replace(**tile_changes)
    planner = JobPlanner(kv_heads, heads // kv_heads, tile, tile)
    return jobs_for(query_lens, seq_lens, shape, dtype, planner=planner)[1]
