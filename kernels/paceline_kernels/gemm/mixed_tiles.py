"""Choose the tiles of the mixed-input GEMM, by a rule that follows measurements on an H100."""

import math
from functools import cache

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import m_bucket
from paceline_kernels.gpu import H100, current_gpu
from paceline_kernels.launch import ceil_div, power_of_two
from paceline_kernels.quant.repack import TILE

REGISTERS_PER_SM = 1 << 16


def shared_bytes(tile: GemmTile, record_bytes: int) -> int:
    stage = tile.block_k // TILE * (tile.block_n // TILE * record_bytes + tile.block_m * TILE * 2)
    return tile.num_stages * stage + 4 * tile.block_m + 16


def blocks_per_sm(tile: GemmTile, record_bytes: int) -> int:
    """Return how many blocks the compiler must leave registers for: those that fit without spilling."""
    threads = 32 * tile.num_warps
    registers = (tile.block_m + 32) * tile.block_n // threads + 40
    by_memory = (H100.shared_memory + 1024) // (shared_bytes(tile, record_bytes) + 1024)
    return max(min(by_memory, REGISTERS_PER_SM // (threads * registers)), 1)


@cache
def mixed_tile(m: int, n: int, k: int, record_bytes: int, invariant: bool) -> GemmTile | None:
    """Return a linear layer's tile, or None if dequantising once for cuBLAS is faster."""
    m = m_bucket(m)
    if m > 1024 and not invariant:
        return None
    tile = _tile_for_rows(m, record_bytes)
    return tile if invariant else _split_to_fill(tile, ceil_div(m, tile.block_m), n, k)


@cache
def mixed_moe_tile(
    num_tokens: int, top_k: int, num_experts: int, n: int, k: int, record_bytes: int, invariant: bool
) -> GemmTile:
    num_pairs = m_bucket(num_tokens) * top_k
    mean = num_pairs / num_experts
    tile = _tile_for_rows(mean + 2 * math.sqrt(mean), record_bytes)
    return tile if invariant else _split_to_fill(tile, min(num_pairs, num_experts), n, k)


def _tile_for_rows(rows: float, record_bytes: int) -> GemmTile:
    block_m = min(max(power_of_two(math.ceil(rows)), 8), 128)
    return GemmTile(block_m, 128, 128 if block_m <= 32 else 64, num_warps=4, num_stages=4)


def _split_to_fill(tile: GemmTile, row_tiles: int, n: int, k: int) -> GemmTile:
    num_tiles = row_tiles * ceil_div(n, tile.block_n)
    return tile._replace(split_k=max(min(2 * current_gpu().num_sms // num_tiles, k // 512, 8), 1))
