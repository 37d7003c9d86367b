"""The tiles that are worth timing for a GEMM, on Triton's kernels and on the mixed-input kernel."""

from itertools import product

from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed_tiles import shared_bytes
from paceline_kernels.gemm.tile_rule import GemmKind, LinearTile
from paceline_kernels.gpu import Gpu
from paceline_kernels.launch import ceil_div, power_of_two

# A warp reads 256 columns with one load.
GEMV_TILES = [
    GemvTile(block_n, 256 * num_warps * loads, num_warps)
    for block_n in (2, 4, 8, 16)
    for num_warps in (1, 2, 4, 8)
    for loads in (1, 2)
    if block_n * loads <= 16
]
QUANTIZED_GEMV_TILES = [
    GemvTile(block_n, 256 * num_warps * loads, num_warps)
    for block_n in (2, 4, 8, 16)
    for num_warps in (2, 4, 8)
    for loads in (1, 2, 4, 8)
    if 8 <= block_n * loads <= 32 and loads * num_warps <= 16
]
# Up to 64 tokens, one tile holds them all, so these have their `block_m` replaced.
SMALL_M_TILES = [
    GemmTile(16, block_n=16, block_k=256, num_warps=2, num_stages=4),
    GemmTile(16, block_n=16, block_k=256, num_warps=4, num_stages=6),
    GemmTile(16, block_n=32, block_k=128, num_warps=2, num_stages=6),
    GemmTile(16, block_n=32, block_k=128, num_warps=4, num_stages=6),
    *(GemmTile(16, block_n=32, block_k=256, num_warps=4, num_stages=stages) for stages in (3, 4, 6)),
    GemmTile(16, block_n=64, block_k=64, num_warps=4, num_stages=6),
    *(GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=stages) for stages in (4, 8)),
    *(GemmTile(16, block_n=64, block_k=256, num_warps=4, num_stages=stages) for stages in (3, 4, 5)),
    GemmTile(16, block_n=128, block_k=64, num_warps=4, num_stages=5),
    GemmTile(16, block_n=128, block_k=128, num_warps=4, num_stages=4),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=4, split_k=2),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=6, split_k=2),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=4, split_k=4),
    GemmTile(16, block_n=128, block_k=64, num_warps=4, num_stages=5, split_k=4),
]
LARGE_M_TILES = [
    GemmTile(block_m=64, block_n=32, block_k=128, num_warps=4, num_stages=4),
    GemmTile(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=3),
    GemmTile(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=6),
    GemmTile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4),
    GemmTile(block_m=64, block_n=128, block_k=128, num_warps=4, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=64, num_warps=4, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=128, num_warps=8, num_stages=4),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=3),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=4),
    GemmTile(block_m=256, block_n=128, block_k=64, num_warps=8, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=128, num_warps=8, num_stages=4, split_k=2),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6, split_k=2),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6, split_k=4),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=5, persistent=True),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=3, persistent=True),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=4, persistent=True),
]
# The mixed-input kernel's (BLOCK_N, warps) and (BLOCK_K, stages). A warpgroup takes one or two tiles of 64.
MIXED_WIDTHS = [(64, 4), (128, 4), (128, 8), (256, 8)]
MIXED_PIPELINES = [(64, 5), (128, 3), (128, 4), (256, 4)]


def triton_candidates(gpu: Gpu, m: int, n: int, k: int, kind: GemmKind, invariant: bool) -> list[LinearTile]:
    if kind == "block-fp8":
        kind = "w8a8"
    if m == 1 and not invariant:
        gemv_tiles = GEMV_TILES if kind == "16-bit" else QUANTIZED_GEMV_TILES
        gemm_tiles = triton_candidates(gpu, 16, n, k, kind, False) if kind == "16-bit" and k % 8 == 0 else []
        return [*(tile for tile in gemv_tiles if k / 16 <= tile.block_k <= k), *gemm_tiles]
    tiles = [tile._replace(block_m=max(m, 16)) for tile in SMALL_M_TILES] if m <= 64 else LARGE_M_TILES
    if m > 1024:
        tiles = [tile for tile in tiles if min(tile.block_m, tile.block_n) >= 128]
    if kind in ("w4a16", "w8a16") and m > 512:  # dequantisation would be repeated for each row of tiles
        tiles = []
    may_split = not invariant and m <= 512 and n <= 8192
    tiles = [tile for tile in tiles if tile.split_k == 1 or (may_split and k >= 512 * tile.split_k)]
    cublas = [] if invariant or m <= 64 or kind == "w8a8" else [None]
    return [*cublas, *adapt_to_kind(gpu, tiles, kind)]


def adapt_to_kind(gpu: Gpu, tiles: list[GemmTile], kind: GemmKind) -> list[GemmTile]:
    """Turn tiles for 16-bit weights into those for another kind of GEMM."""
    if kind in ("fp8", "w8a8"):
        # Twice the columns are the same bytes. W8A8 may have a scale for every 128, and a step takes one.
        max_block_k = 256 if kind == "fp8" else 128
        wide = (tile for tile in tiles if tile.block_n >= 32)
        tiles = [tile._replace(block_k=min(2 * tile.block_k, max_block_k)) for tile in wide]
    elif kind in ("w4a16", "w8a16"):
        # Dequantisation is slow in few warps. Formats share a section, so leave room for any one's scales.
        tiles = [
            tile
            for tile in tiles
            if tile.block_n >= 64
            and not tile.persistent
            and tile.num_stages * tile.block_k * (2 * tile.block_m + tile.block_n)
            <= gpu.shared_memory * 7 // 8
        ]
    return list(dict.fromkeys(tiles))


def mixed_candidates(
    gpu: Gpu, rows: float, n: int, k: int, record_bytes: int, num_matrices: int = 1
) -> list[GemmTile]:
    """Return tiles for `num_matrices` matrices that get so many `rows` each, on average."""
    enough = power_of_two(max(round(rows), 1))
    heights = (min(enough, 128) // 2, enough) if num_matrices == 1 else (enough, 2 * enough)
    tiles = []
    for block_m, (block_n, num_warps), (block_k, num_stages), split_k in product(
        sorted({min(max(height, 8), 128) for height in heights}), MIXED_WIDTHS, MIXED_PIPELINES, (1, 2, 4, 8)
    ):
        tile = GemmTile(block_m, block_n, block_k, num_warps, num_stages, split_k)
        num_blocks = num_matrices * ceil_div(enough, block_m) * ceil_div(n, block_n) * split_k
        splits_usefully = num_blocks <= 4 * gpu.num_sms and k >= 512 * split_k
        if shared_bytes(tile, record_bytes) <= gpu.shared_memory and (split_k == 1 or splits_usefully):
            tiles.append(tile)
    return tiles
