"""Choose the tiles of the mixed-input GEMM: the measured ones, or by a rule that was fitted on Hopper."""

import math
from functools import cache

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import m_bucket, shape_key
from paceline_kernels.gpu import H100, current_gpu
from paceline_kernels.launch import ceil_div, power_of_two
from paceline_kernels.quant.repack import TILE
from paceline_kernels.tile_table import measured_tiles

REGISTERS_PER_SM = 1 << 16
BLOCK_N = 128
MAX_SPLIT_K = 8
MAX_TOKENS = 1024  # beyond so many, cuBLAS gains more than dequantising the matrix costs
# Each BLOCK_M for experts, and the mean rows of an expert up to which it serves. A low tile costs little more
# than reading its weights, so it leaves room for a busy expert. A high one keeps the tensor cores busy even
# when it is half empty.
MAX_MEAN_ROWS = {8: 2, 16: 6, 32: 16, 64: 64, 128: math.inf}


def shared_bytes(tile: GemmTile, record_bytes: int) -> int:
    stage = tile.block_k // TILE * (tile.block_n // TILE * record_bytes + tile.block_m * TILE * 2)
    return tile.num_stages * stage + 4 * tile.block_m + 16


def blocks_per_sm(tile: GemmTile, record_bytes: int) -> int:
    """Return how many blocks the compiler must leave registers for: those that fit without spilling."""
    threads = 32 * tile.num_warps
    registers = (tile.block_m + 32) * tile.block_n // threads + 40
    by_memory = (H100.shared_memory + 1024) // (shared_bytes(tile, record_bytes) + 1024)
    return max(min(by_memory, REGISTERS_PER_SM // (threads * registers)), 1)


def mixed_section(record_bytes: int) -> str:
    """Return the section of the table. Formats whose records have one size need the same shared memory."""
    return f"mixed-{record_bytes}"


@cache
def mixed_tile(m: int, n: int, k: int, record_bytes: int, invariant: bool) -> GemmTile | None:
    """Return a linear layer's tile, or None if dequantising once for cuBLAS is faster."""
    m = m_bucket(m)
    measured = measured_tiles(current_gpu()).get(mixed_section(record_bytes), {}).get(shape_key(n, k))
    if measured and not invariant:
        return GemmTile(**measured[str(m)]) if measured[str(m)] else None
    if m > MAX_TOKENS and not invariant:
        return None
    block_m = _block_m(m)
    return _choose(block_m, ceil_div(m, block_m), n, k, record_bytes, invariant)


@cache
def mixed_moe_tile(
    num_tokens: int, top_k: int, num_experts: int, n: int, k: int, record_bytes: int, invariant: bool
) -> GemmTile:
    num_pairs = m_bucket(num_tokens) * top_k
    block_m = next(rows for rows, mean in MAX_MEAN_ROWS.items() if num_pairs / num_experts <= mean)
    row_tiles = max(min(num_pairs, num_experts), num_pairs // block_m)
    return _choose(block_m, row_tiles, n, k, record_bytes, invariant)


def _block_m(rows: float) -> int:
    return min(max(power_of_two(math.ceil(rows)), 8), 128)


def _choose(block_m: int, row_tiles: int, n: int, k: int, record_bytes: int, invariant: bool) -> GemmTile:
    """Few tiles get long stages, and split K to fill the GPU. Many get short ones, to run together."""
    few = GemmTile(block_m, BLOCK_N, block_k=256 if block_m <= 32 else 128, num_warps=8, num_stages=4)
    room = blocks_per_sm(few, record_bytes) * current_gpu().num_sms // (row_tiles * ceil_div(n, BLOCK_N))
    if room and shared_bytes(few, record_bytes) <= H100.shared_memory:
        min_columns = 512 if block_m <= 32 else 1024  # more rows make the parts dearer to add
        split_k = 1 if invariant else max(min(room, k // min_columns, MAX_SPLIT_K), 1)
        return few._replace(split_k=1 << split_k.bit_length() - 1)
    if block_m <= 32:
        return GemmTile(block_m, BLOCK_N, block_k=128, num_warps=4, num_stages=4)
    many = GemmTile(block_m, BLOCK_N, block_k=64, num_warps=block_m // 16, num_stages=5)
    return many if blocks_per_sm(many, record_bytes) > 1 else many._replace(num_warps=4, num_stages=4)
