"""Launch Hopper's prefill attention, which prefill_attention.cu describes. Its reference is in paged.py."""

import math
from pathlib import Path

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import SPLIT_WAVES, AttentionTile
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cuda.kernel import launch_cuda
from paceline_kernels.cuda.tensor_map import TensorMap
from paceline_kernels.gpu import H100
from paceline_kernels.launch import ceil_div
from paceline_kernels.workspace import current_workspace

KERNEL = Path(__file__).with_name("prefill_attention.cu")


def value_parts(head_size: int) -> int:
    """Return how many blocks share a head's values. The registers of one hold sums for 256 columns."""
    return ceil_div(head_size, 256)


def prefill_attention(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    tile: AttentionTile,
    jobs: Tensor,
    out: Tensor,
    *,
    scale: float,
    window: int | None,
    chunk_size: int | None,
    lookahead: Tensor | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    cache_scales: Tensor | None,
) -> None:
    """Write the rows of `out` that `jobs` cover."""
    _, _, num_kv_heads, block_size, head_size = cache.shape
    group_size, parts = queries.shape[1] // num_kv_heads, value_parts(head_size)
    value_size, num_programs = head_size // parts, len(jobs) * num_kv_heads
    rows = cache.view(-1, head_size)
    box = math.gcd(tile.block_n, block_size), 128 // cache.itemsize
    # Each row of a split has its sums, and a maximum and a total in each of four lanes.
    partials = queries.new_empty(
        min(num_programs, tile.split_programs), parts, tile.block_m, value_size + 8, dtype=torch.float32
    )
    launch_cuda(
        KERNEL,
        (min(num_programs, tile.split_programs // SPLIT_WAVES) * parts, 1),
        # Inputs and output. The kernel does not read what stands in for an absent tensor.
        queries=TensorMap(queries, (tile.block_m // group_size, group_size, 64)),
        keys=TensorMap(rows, box),
        values=TensorMap(rows[num_kv_heads * block_size :], box),
        cache_scales=partials if cache_scales is None else cache_scales,
        CACHE_SCALES=cache_scales is not None,
        out=out,
        # Where the tokens are, and how the work is divided.
        request_slots=tokens.request_slots,
        positions=tokens.positions,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        jobs=jobs,
        num_jobs=len(jobs),
        partials=partials,
        counters=current_workspace(queries.device).arrivals,
        MIN_SPLIT_TILES=ceil_div(tile.min_split_keys, tile.block_n),
        # Scores and masks.
        scale=scale * math.log2(math.e),
        soft_cap=float(soft_cap or 0),
        SOFT_CAP=bool(soft_cap),
        sinks=partials if sinks is None else sinks,
        SINKS=sinks is not None,
        lookahead=jobs if lookahead is None else lookahead,
        LOOKAHEAD=lookahead is not None,
        WINDOW=window or 0,
        CHUNK_SIZE=chunk_size or 0,
        # Shapes.
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        VALUE_PARTS=parts,
        BLOCK_SIZE=block_size,
        BLOCK_ROWS=2 * num_kv_heads * block_size,
        # Tiling.
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BOX_KEYS=box[0],
        NUM_STAGES=tile.num_stages,
        FP8=cache.itemsize == 1,
        THREADS=32 * tile.num_warps,
        SHARED_BYTES=H100.shared_memory,
    )
