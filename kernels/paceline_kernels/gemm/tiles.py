"""Choose a linear layer's tile: the measured one if the table has this very shape, and otherwise by rule."""

from bisect import bisect_left
from functools import cache
from typing import Any

import torch

from paceline_kernels.cuda.kernel import runs_cuda_kernels
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tile_rule import GemmKind, LinearTile, tile_by_rule
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import current_gpu
from paceline_kernels.quant.activations import runs_w8a8
from paceline_kernels.quant.layout import NIBBLE_LEVELS, Quantized, Weight
from paceline_kernels.slow_paths import log_slow_path
from paceline_kernels.tile_table import measured_tiles

# A GEMM takes the tile of the first of these values of M that holds its tokens, or of the last. One warm-up
# step of each size therefore compiles every kernel.
M_BUCKETS = (1, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 8192)


def m_bucket(m: int) -> int:
    return M_BUCKETS[min(bisect_left(M_BUCKETS, m), len(M_BUCKETS) - 1)]


def gemm_kind(weight: Weight, dtype: torch.dtype) -> GemmKind:
    """Return how `weight` is multiplied by activations of type `dtype`."""
    if runs_w8a8(weight):
        assert isinstance(weight, Quantized)
        per_channel_fp8 = weight.levels == "fp8" and weight.scales.shape[-1] == 1 and dtype == torch.bfloat16
        return "fp8" if per_channel_fp8 else "w8a8"
    if dtype == torch.float32:
        return "32-bit"
    if isinstance(weight, torch.Tensor):
        return "16-bit"
    return "w4a16" if weight.levels in NIBBLE_LEVELS else "w8a16"


def linear_kind(weight: Weight, dtype: torch.dtype) -> GemmKind:
    """Return `gemm_kind`, but with block FP8 apart: only a plain linear layer has a kernel for it."""
    kind = gemm_kind(weight, dtype)
    is_block_fp8 = isinstance(weight, Quantized) and weight.levels == "fp8" and weight.group == 128
    return "block-fp8" if kind == "w8a8" and is_block_fp8 and dtype.itemsize == 2 else kind


def table_section(kind: GemmKind, invariant: bool) -> str:
    return f"{kind} invariant" if invariant else kind


def shape_key(n: int, k: int) -> str:
    return f"{n}x{k}"


@cache
def linear_tile(
    m: int, n: int, k: int, kind: GemmKind, invariant: bool, gated: bool = False, allow_tma: bool = True
) -> LinearTile:
    """Return the tile for `m` tokens. `gated` says that a gated activation follows the GEMM.

    Where `tma_gemm` may not run, the rule replaces a measured tile of it with another kernel's.
    """
    allow_tma = allow_tma and not invariant and runs_cuda_kernels()
    gpu, bucket = current_gpu(), m_bucket(m)
    table = measured_tiles(gpu)
    if kind == "32-bit":
        log_slow_path("float32 GEMMs use no tensor cores; bfloat16 and float16 are several times faster")
    elif not table:
        log_slow_path(
            f"there are no measured tiles for sm_{gpu.architecture}, so all are chosen by rule; "
            "`paceline tune MODEL` measures them"
        )
    measured = table.get(table_section(kind, invariant), {}).get(shape_key(n, k))
    if measured is not None:
        tile = _parse_tile(measured[str(bucket)])
        if allow_tma or not isinstance(tile, TmaTile):
            return tile
    return tile_by_rule(gpu, bucket, n, k, kind, invariant, gated, allow_tma)


def _parse_tile(fields: dict[str, Any] | None) -> LinearTile:
    if fields is None:
        return None
    if "block_k" not in fields:
        return TmaTile(**fields)
    return GemmTile(**fields) if "block_m" in fields else GemvTile(**fields)
