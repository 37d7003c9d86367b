"""One row times a matrix, with the norm before it and the activation or residual after it fused in."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from paceline_kernels.activation import Activation, gate_pairs
from paceline_kernels.language import jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.norm import Norm
from paceline_kernels.quant.dequantize import Scaling, kernel_operands, load_runs, run_products
from paceline_kernels.quant.layout import Weight


class GemvTile(NamedTuple):
    outputs: int
    depth: int
    warps: int
    prefetch: int = 0  # bytes of each row, past the first tile, sent to L2 while the input is awaited


@jit
def _load_tile(
    weight: tl.tensor, scaling: Scaling, n: tl.tensor, k: tl.tensor, START: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    if scaling is None:
        tile = tl.load(
            weight + n[:, None].to(tl.int64) * K + START + k,
            START + k < K,
            0.0,
            eviction_policy="evict_first",
        )
    else:
        tile = load_runs(weight, scaling, n, START, k.shape[0], K)
    return tile


@jit(do_not_specialize=["prefetch"])
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    scaling: Scaling,
    bias: tl.tensor,
    gain: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    prefetch: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    THREADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BN
    n = first + tl.arange(0, BN)
    rows = n if N % BN == 0 else n % N
    if scaling is None:
        k, products = tl.arange(0, BK)[None, :], tl.zeros((BN, BK), tl.float32)
    else:
        k = tl.arange(0, BK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        products = tl.zeros((BK // 8, BN), tl.float32)
    tile = _load_tile(weight, scaling, rows, k, 0, K)
    if gain is not None:
        gains = tl.load(gain + k, k < K, 0.0)
    if HOPPER and prefetch > 0:
        PACK: tl.constexpr = 1 if scaling is None else scaling.PACK
        prefetch_rows(
            weight + (first.to(tl.int64) * K + BK) // PACK, K // PACK, N - first, prefetch, BN, THREADS
        )
    pdl_wait(HOPPER)

    squares = tl.zeros(k.shape, tl.float32)
    for start in tl.static_range(0, K, BK):
        inside = start + k < K
        if start > 0:
            tile = _load_tile(weight, scaling, rows, k, start, K)
        values = tl.load(x + start + k, inside, 0.0).to(tl.float32)
        if gain is not None:
            if start > 0:
                gains = tl.load(gain + start + k, inside, 0.0)
            squares += values * values
            values *= gains.to(tl.float32)
        if scaling is None:
            products += tile.to(tl.float32) * values
        else:
            products += run_products(tile, values, scaling, HOPPER)
    if residual is not None:
        skipped = tl.load(residual + n, n < N)
    y = tl.sum(products, 1 if scaling is None else 0)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += tl.load(bias + n, n < N).to(tl.float32)
    if residual is not None:
        y += skipped.to(tl.float32)
    if ACTIVATION is not None:
        pair = first // 2 + tl.arange(0, BN // 2)
        tl.store(out + pair, gate_pairs(y.reshape(BN // 2, 2), ACTIVATION), pair < N // 2)
    else:
        tl.store(out + n, y, n < N)


def gemv_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: GemvTile,
) -> Tensor:
    """`linear.linear_reference` for one row."""
    n, k = weight.shape
    out = residual if residual is not None else x.new_empty(1, n // 2 if activation else n)
    gain, eps = norm or (None, 0.0)
    codes, scaling = kernel_operands(weight)
    row_bytes = codes.shape[1] * codes.element_size()
    rest = row_bytes * max(k - tile.depth, 0) // k if row_bytes % 16 == 0 else 0
    prefetch = min(tile.prefetch, rest) // 2048 * 2048 // codes.element_size()
    launch(
        _gemv,
        (ceil_div(n, tile.outputs),),
        *(x, codes, scaling, bias, gain, residual, out, eps, prefetch),
        *(n, k, activation, tile.outputs, tile.depth, 32 * tile.warps),
        num_warps=tile.warps,
    )
    return out
