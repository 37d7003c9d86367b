"""The rule that chooses a tile for a GEMM shape that has no entry in tiles.json.

It generalises the tiles that were measured on an H100, in terms of any GPU's multiprocessors and shared
memory:

- Take the tile whose waves over the multiprocessors cost least: mostly the smallest that fits one wave.
- Make a pipeline stage about a quarter of shared memory, and fill shared memory with stages.
- Split K where there are too few tiles to occupy the multiprocessors.
- Leave a large GEMM to cuBLAS, unless fusing its gated activation saves more than cuBLAS gains.
- On Hopper, give `tma_gemm` block FP8, and the large 16-bit GEMMs that it covers in one full wave.
"""

import math
from typing import Literal

from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tma_tiles import BLOCK_FP8_TILES, TmaTile, has_tma_shape, tiles_for_16_bits
from paceline_kernels.gpu import Gpu
from paceline_kernels.launch import ceil_div, power_of_two

LinearTile = GemvTile | GemmTile | TmaTile | None  # None means cuBLAS
# "fp8" is W8A8 with one scale for each output channel, and "w8a8" is any other GEMM that runs in 8 bits.
# "w4a16" and "w8a16" are weight-only: their weights are dequantised to the activations' 16 bits.
# "block-fp8" is the "w8a8" of a linear layer with an FP8 scale for every 128 inputs, which `tma_gemm` takes.
GemmKind = Literal["16-bit", "32-bit", "fp8", "block-fp8", "w8a8", "w4a16", "w8a16"]

# Loading one row of either operand costs as much as computing this many elements of the output tile.
_LOAD_COST = 64
_MAX_STAGES = 6
_MAX_SPLIT_K = 4
_MAX_GEMV_OUTPUTS = 32768  # on Hopper, the GEMM kernel reads a wider matrix faster, even for one token
# In 16 bits, `tma_gemm` wins from so many tokens and bytes of weight, on this share of the multiprocessors.
_MIN_TMA_TOKENS = 64
_MIN_TMA_BYTES = 32 << 20
_MIN_TMA_FILL = 0.85
# A weight-only tile of another size may unpack its columns, and so sum them, in another order.
INVARIANT_BLOCK_M = 64


def tile_by_rule(
    gpu: Gpu, m: int, n: int, k: int, kind: GemmKind, invariant: bool, gated: bool, allow_tma: bool = True
) -> LinearTile:
    """Return the tile for the bucket `m`. Without `allow_tma` it is never one of `tma_gemm`."""
    if allow_tma and not invariant and (tile := _tma_tile(gpu, m, n, k, kind)):
        return tile
    if kind == "block-fp8":
        kind = "w8a8"
    if m == 1 and not invariant:
        if kind == "16-bit" and gpu.architecture == 90 and n > _MAX_GEMV_OUTPUTS and k % 8 == 0:
            return _tensor_core_tile(gpu, 16, n, k, kind, may_split=True)
        return _gemv_tile(k, kind)
    if not invariant and _cublas_is_faster(gpu, m, k, kind, gated):
        return None
    if kind == "32-bit" or (invariant and kind != "16-bit"):
        return portable_tile(INVARIANT_BLOCK_M if kind == "w4a16" else m, kind)
    if kind in ("w4a16", "w8a16"):
        return _weight_only_tile(gpu, m, n, k, kind)
    return _tensor_core_tile(gpu, m, n, k, kind, may_split=not invariant)


def portable_tile(m: float, kind: GemmKind) -> GemmTile:
    """Return a tile that depends on M alone, and fits the shared memory of every GPU from Ampere on."""
    if kind == "32-bit":  # it has no tensor cores, and large tiles spill
        return GemmTile(block_m=16, block_n=32, block_k=32, num_warps=4, num_stages=2)
    block_m = min(max(power_of_two(math.ceil(m)), 16), 128)
    if block_m == 16:
        return GemmTile(block_m, block_n=64, block_k=128, num_warps=4, num_stages=4)
    return GemmTile(
        block_m,
        block_n=64 if block_m == 32 else 128,
        block_k=128 if kind in ("fp8", "w8a8") else 64,
        num_warps=8 if block_m == 128 else 4,
        num_stages=3,
    )


def tma_tiles(gpu: Gpu, m: int, n: int, k: int, kind: GemmKind) -> list[TmaTile]:
    """Return the tiles of `tma_gemm` that can run this GEMM."""
    if gpu.architecture != 90 or not has_tma_shape(n, k):
        return []
    if kind == "16-bit":  # split-K needs a long K to pay
        return [tile for tile in tiles_for_16_bits(m) if tile.split_k == 1 or k >= 512 * tile.split_k]
    return BLOCK_FP8_TILES if kind == "block-fp8" and m > 1 else []


def _tma_tile(gpu: Gpu, m: int, n: int, k: int, kind: GemmKind) -> TmaTile | None:
    tiles = tma_tiles(gpu, m, n, k, kind)
    if kind == "block-fp8":
        return min(tiles, key=lambda tile: _wave_cost(gpu, m, n, tile.block_m, tile.block_n), default=None)
    if m < _MIN_TMA_TOKENS or 2 * n * k < _MIN_TMA_BYTES:
        return None
    return next((tile for tile in tiles if _MIN_TMA_FILL <= tile.num_blocks(m, n) / gpu.num_sms <= 1), None)


def _wave_cost(gpu: Gpu, m: int, n: int, block_m: int, block_n: int) -> int:
    num_waves = ceil_div(ceil_div(m, block_m) * ceil_div(n, block_n), gpu.num_sms)
    return num_waves * (block_m * block_n + _LOAD_COST * (block_m + block_n))


def _cublas_is_faster(gpu: Gpu, m: int, k: int, kind: GemmKind, gated: bool) -> bool:
    if kind == "16-bit":
        # Our kernel gains by dependent launch and by TMA, which needs rows of whole 16 bytes.
        if gpu.architecture < 90 or k % 8:
            return True
        return m > 128 and not (gated and m >= 1024)
    if kind in ("w4a16", "w8a16"):  # dequantising once beats doing it again for every row of tiles
        return m > (512 if gated else 256)
    return kind == "32-bit"


def _gemv_tile(k: int, kind: GemmKind) -> GemvTile:
    """Give a program few outputs, and as much of their rows at once as it can hold."""
    if kind in ("16-bit", "32-bit"):
        block_n, columns_per_warp, max_warps, max_block_k = 2, 256, 8, 4096
    elif kind == "w4a16":
        block_n, columns_per_warp, max_warps, max_block_k = 8, 1024, 4, 4096
    else:
        block_n, columns_per_warp, max_warps, max_block_k = 4, 512, 4, 2048
    block_k = min(max(power_of_two(k), columns_per_warp), max_block_k)
    return GemvTile(block_n, block_k, num_warps=min(block_k // columns_per_warp, max_warps))


def _tensor_core_tile(gpu: Gpu, m: int, n: int, k: int, kind: GemmKind, may_split: bool) -> GemmTile:
    """Choose for operands that go to the tensor cores as they are stored, in 16 bits or in 8."""

    def num_tiles(shape: tuple[int, int]) -> int:
        return ceil_div(m, shape[0]) * ceil_div(n, shape[1])

    block_m, block_n = shape = min(_tile_shapes(m, kind), key=lambda shape: _wave_cost(gpu, m, n, *shape))
    column_bytes = (block_m + block_n) * (2 if kind == "16-bit" else 1)
    block_k = _power_of_two_below(gpu.shared_memory // 4 // column_bytes)
    # W8A8 may have a scale for every 128 columns, and one step takes one scale.
    block_k = min(block_k, 128 if kind == "w8a8" else 256, max(power_of_two(k), 64))
    is_large = min(shape) >= 128
    # A persistent program stores one tile while it loads the next, which takes a Hopper's shared memory.
    persistent = is_large and num_tiles(shape) > gpu.num_sms and gpu.shared_memory > 200 << 10
    # Half of the multiprocessors are enough to draw all of the memory's bandwidth.
    split_k = _split_k(num_tiles(shape), gpu.num_sms // 2, k, min_columns=2048) if may_split else 1
    return GemmTile(
        block_m,
        block_n,
        block_k,
        num_warps=8 if block_m == 128 else 4,
        num_stages=min(_stages_that_fit(gpu, block_k * column_bytes), _MAX_STAGES - persistent),
        split_k=split_k,
        prefetch=256 if m <= 64 else 0,
        persistent=persistent,
    )


def _tile_shapes(m: int, kind: GemmKind) -> list[tuple[int, int]]:
    """Return the (BLOCK_M, BLOCK_N) that are worth considering for `m` tokens."""
    if m < 64:
        return [(max(m, 16), 64)]
    if m == 64:
        return [(64, 32), (64, 64), (64, 128)]
    shapes = [(64, 64), (128, 64), (128, 128)]
    # W8A8 may need a second accumulator, and two of the widest do not fit in registers.
    return shapes if m == 128 or kind == "w8a8" else [*shapes, (128, 256)]


def _weight_only_tile(gpu: Gpu, m: int, n: int, k: int, kind: GemmKind) -> GemmTile:
    """Choose for a GEMM that is bound by dequantisation, and so wants eight warps on every multiprocessor."""
    if m <= 64:
        block_m, block_n, block_k, num_warps, max_stages = m, 64, 128, 4, 4
    else:
        block_m, block_n, block_k, num_warps, max_stages = 128, 128, 64, 8, _MAX_STAGES
    num_tiles = ceil_div(m, block_m) * ceil_div(n, block_n)
    if num_tiles > gpu.num_sms and m > 64:  # with fewer stages, two programs share a multiprocessor
        max_stages = 3
    stage_bytes = block_k * (2 * block_m + (block_n // 2 if kind == "w4a16" else block_n))
    return GemmTile(
        block_m,
        block_n,
        block_k,
        num_warps,
        num_stages=min(_stages_that_fit(gpu, stage_bytes), max_stages),
        split_k=_split_k(num_tiles, gpu.num_sms * 8 // num_warps, k, min_columns=512),
        prefetch=1024 if m <= 64 else 0,
    )


def _split_k(num_tiles: int, max_programs: int, k: int, min_columns: int) -> int:
    return _power_of_two_below(min(max_programs // num_tiles, k // min_columns, _MAX_SPLIT_K))


def _stages_that_fit(gpu: Gpu, stage_bytes: int) -> int:
    return gpu.shared_memory * 7 // 8 // stage_bytes  # the rest is for barriers, scales and the epilogue


def _power_of_two_below(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
