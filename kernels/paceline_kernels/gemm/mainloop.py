"""One tile of a matrix product on tensor cores, whatever the weights' format."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from paceline_kernels.language import TensorDescriptor, jit, tl
from paceline_kernels.quant.dequantize import INT8, Scaling, by_group, kernel_operands, weights_of
from paceline_kernels.quant.layout import Weight


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # programs that share one tile's columns
    prefetch: int = 0  # columns of weights sent to L2 while the input is awaited
    programs: int = 0  # if set, this many programs take the tiles in turn


def tiled_operands(weight: Weight, rounded: bool, tile: MatmulTile) -> tuple[Tensor, Any, Scaling | None]:
    """The weights or their codes, a descriptor that loads them by the tile, and their scaling."""
    codes, scaling = kernel_operands(weight, natively=rounded)
    width = tile.depth * codes.shape[1] // weight.shape[-1]
    return codes, TensorDescriptor.from_tensor(codes, [tile.outputs, width]), scaling


@jit
def _dot(rows: tl.tensor, columns: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        total = tl.dot(columns, rows.T, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        total = tl.dot(rows, columns.T, total, input_precision="ieee", out_dtype=total.dtype)
    return total


@jit
def tile_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scaling: Scaling,
    m: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """In float32. `x` is a descriptor and `m` a first row, or `x` is a pointer and `m` a column of rows."""
    GATHER: tl.constexpr = len(m.shape) > 0
    BM: tl.constexpr = m.shape[0] if GATHER else x.block_shape[0]
    BN: tl.constexpr = weight.block_shape[0]
    PACK: tl.constexpr = 1 if scaling is None else scaling.PACK
    BK: tl.constexpr = weight.block_shape[1] * PACK
    ROUNDED: tl.constexpr = x_scales is not None
    WIDENED: tl.constexpr = scaling is not None and not ROUNDED
    GROUPED: tl.constexpr = ROUNDED and scaling.GROUPS > 1
    # Hopper's fast instruction needs 64 rows on its left, and only that side may come from registers.
    SWAP: tl.constexpr = (BM < 64 or WIDENED) and BN >= 64
    SUM: tl.constexpr = tl.int32 if ROUNDED and scaling.LEVELS == INT8 else tl.float32
    total = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32 if GROUPED else SUM)
    outputs = (n + tl.arange(0, BN)).expand_dims(1 if SWAP else 0)
    tl.assume(steps > 0)  # or, when more products follow, the assembler makes every one wait
    for step in range(steps):
        k = first + step * BK
        columns = weight.load([n, k // PACK])
        if GATHER:
            depth = k + tl.arange(0, BK)[None, :]
            rows = tl.load(x + m * K + depth, depth < K, 0.0)
        else:
            rows = x.load([m, k])
        if WIDENED:
            columns = weights_of(columns, scaling, n, k, rows.dtype, HOPPER)
        if GROUPED:
            scales = by_group(scaling.scales, scaling, outputs, k).to(tl.float32)
            total += _dot(rows, columns, tl.zeros(total.shape, SUM), SWAP) * scales
        else:
            total = _dot(rows, columns, total, SWAP)
    if ROUNDED and not GROUPED:
        total = total * by_group(scaling.scales, scaling, outputs, 0).to(tl.float32)
    if SWAP:
        total = total.T
    if ROUNDED:
        total *= tl.load(x_scales + (m if GATHER else tl.minimum(m + tl.arange(0, BM), M - 1)[:, None]))
    return total
