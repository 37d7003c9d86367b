"""Which tile each shape runs with. `tiles.json` holds the measured ones, and `tune` writes it."""

import math
from bisect import bisect_left
from functools import cache
from typing import Any, Literal

import torch

from paceline_kernels.attention.tiles import attention_planner, attention_tiles  # noqa: F401 OLD NAME
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.mainloop import MatmulTile
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import ceil_div, power_of_two
from paceline_kernels.quant.activations import rounds_inputs
from paceline_kernels.quant.layout import NIBBLES, Quantized, Weight
from paceline_kernels.tile_table import measured_tiles

# A product takes the tile of the first of these that holds its rows, or of the last.
ROW_BUCKETS = (1, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 8192)
# Tiles of other sizes may unpack, and so sum, quantised columns in other orders. Invariance takes one.
INVARIANT_ROWS = 64

LinearTile = GemvTile | MatmulTile | None  # None is cuBLAS
# How a product runs. "fp8" and "rounded" multiply in 8 bits; "4-bit" and "widened" widen their weights to 16.
Kind = Literal["16-bit", "32-bit", "fp8", "rounded", "4-bit", "widened"]


def weight_kind(weight: Weight, dtype: torch.dtype) -> Kind:
    if rounds_inputs(weight):
        assert isinstance(weight, Quantized)
        by_row = weight.levels == "fp8" and weight.scales.shape[-1] == 1 and dtype == torch.bfloat16
        return "fp8" if by_row else "rounded"
    if dtype == torch.float32:
        return "32-bit"
    if isinstance(weight, torch.Tensor):
        return "16-bit"
    return "4-bit" if weight.levels in NIBBLES else "widened"


def measured() -> dict[str, Any]:
    return measured_tiles(current_gpu())


def row_bucket(rows: int) -> int:
    return ROW_BUCKETS[min(bisect_left(ROW_BUCKETS, rows), len(ROW_BUCKETS) - 1)]


def cautious_tile(rows: float, kind: Kind) -> MatmulTile:
    """Tiles that fit the shared memory of every GPU from Ampere on."""
    if kind == "32-bit":  # it has no tensor cores, and large tiles spill
        return MatmulTile(16, 32, 32, warps=4, stages=2)
    height = min(max(power_of_two(math.ceil(rows)), 16), 128)
    if height == 16:
        return MatmulTile(height, 64, 128, warps=4, stages=4)
    depth = 128 if kind in ("fp8", "rounded") else 64  # no deeper than a group whose inputs are rounded
    return MatmulTile(height, 64 if height == 32 else 128, depth, 8 if height == 128 else 4, stages=3)


def default_linear_tile(rows: int, depth: int, kind: Kind, invariant: bool) -> LinearTile:
    if rows == 1 and not invariant:
        by_warp = {"16-bit": 256, "32-bit": 256, "4-bit": 1024}.get(kind, 512)
        warps = min(power_of_two(ceil_div(depth, by_warp)), 4)
        return GemvTile(4, by_warp * warps, warps)
    if invariant and kind == "4-bit":
        return cautious_tile(INVARIANT_ROWS, kind)
    most_rows = {"16-bit": 0, "32-bit": 0, "4-bit": 256, "widened": 256}.get(kind, rows)
    return cautious_tile(row_bucket(rows), kind) if invariant or rows <= most_rows else None


@cache
def linear_tile(rows: int, outputs: int, depth: int, kind: Kind, invariant: bool) -> LinearTile:
    """The tile of the nearest measured shape."""
    shapes = measured().get(f"{kind} invariant" if invariant else kind)
    if not shapes or depth % 8 or outputs % 16 * (kind == "fp8"):
        return default_linear_tile(rows, depth, kind, invariant)

    def distance(shape: str) -> float:
        n, k = map(int, shape.split("x"))
        return abs(math.log(n / outputs)) + abs(math.log(k / depth))

    fields = shapes[min(shapes, key=distance)][str(row_bucket(rows))]
    if fields is None:
        return None
    return GemvTile(*fields) if len(fields) == len(GemvTile._fields) else MatmulTile(*fields)


@cache
def expert_tile(tokens: int, share: float, part: str, kind: Kind, invariant: bool) -> MatmulTile:
    """By the mean number of tokens that an expert gets, when each takes this `share` of them."""
    rows, tiles = row_bucket(tokens) * share, measured().get("experts", {}).get(part)
    if not tiles or kind != "16-bit":
        return cautious_tile(INVARIANT_ROWS if invariant else 1.25 * rows, kind)
    return MatmulTile(*tiles[min(tiles, key=lambda mean: abs(math.log(float(mean) / rows)))])
