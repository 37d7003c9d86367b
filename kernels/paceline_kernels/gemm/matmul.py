"""Several rows times a matrix on tensor cores, with the activation or residual fused in.

Each output sums its products in the order of the columns, whatever the tile. So with `splits` at 1, a row's
result does not depend on the other rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, gate_pairs
from paceline_kernels.gemm.mainloop import MatmulTile, tile_product, tiled_operands
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.lora.expand import Update, finish_update, start_update
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import product_input
from paceline_kernels.quant.dequantize import Scaling
from paceline_kernels.quant.layout import Weight
from paceline_kernels.workspace import current_workspace


@jit
def _corner(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Tiles go down bands of rows, so that programs running together share their operands in L2."""
    BAND: tl.constexpr = 2048 // BM
    band, within = tile // (BAND * tl.cdiv(N, BN)), tile % (BAND * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - band * BAND, BAND)
    return (band * BAND + within % height) * BM, within // height * BN


@jit
def finish_tile(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    BM: tl.constexpr = y.shape[0]
    BN: tl.constexpr = y.shape[1]
    row, column = (m + tl.arange(0, BM))[:, None].to(tl.int64), (n + tl.arange(0, BN))[None, :]
    if bias is not None:
        y += tl.load(bias + column, column < N).to(tl.float32)
    if ACTIVATION is not None:
        pair = tl.multiple_of(n // 2, BN // 2) + tl.arange(0, BN // 2)[None, :]
        gated = gate_pairs(y.reshape(BM, BN // 2, 2), ACTIVATION)
        tl.store(out + row * width + pair, gated, (row < M) & (pair < width))
    else:
        at, inside = row * N + column, (row < M) & (column < N)
        if residual is not None:
            # Rounded first, the tile crosses shared memory at half the size.
            y = y.to(out.dtype.element_ty) + tl.load(residual + at, inside)
        tl.store(out + at, y, inside)


@jit(do_not_specialize=["M", "prefetch"])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    raw_weight: tl.tensor,
    weight: tl.tensor,
    scaling: Scaling,
    update: Update,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    prefetch: tl.tensor,
    ACTIVATION: tl.constexpr,
    SPLITS: tl.constexpr,
    THREADS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    BM: tl.constexpr = x.block_shape[0]
    BN: tl.constexpr = weight.block_shape[0]
    BK: tl.constexpr = x.block_shape[1]
    PACK: tl.constexpr = BK // weight.block_shape[1]
    steps = tl.cdiv(K, BK * SPLITS)
    if PERSISTENT:
        pdl_wait(HOPPER)
        for tile in tl.range(
            tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True
        ):
            m, n = _corner(tile, M, N, BM, BN)
            y = tile_product(x, x_scales, weight, scaling, m, n, 0, steps, M, K, HOPPER)
            finish_tile(y, bias, residual, out, m, n, M, N, width, ACTIVATION)
    else:
        tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
        m, n = _corner(tile, M, N, BM, BN)
        first = split * steps * BK
        # Later waves find their input ready, and have no wait to fill.
        if HOPPER and (prefetch > 0) & (tl.program_id(0) < 264) & (m == 0) & (first + prefetch <= K):
            corner = raw_weight + (n.to(tl.int64) * K + first) // PACK
            prefetch_rows(corner, K // PACK, N - n, prefetch // PACK, BN, THREADS)
        if update is not None:
            started = start_update(update, m + tl.arange(0, BM), n + tl.arange(0, BN), M, N)
        pdl_wait(HOPPER)
        y = tile_product(x, x_scales, weight, scaling, m, n, first, steps, M, K, HOPPER)
        if update is not None:  # noqa: SIM102 (Triton folds only the outer one)
            if SPLITS == 1 or split == 0:
                y = finish_update(y, update, started, m + tl.arange(0, BM), n + tl.arange(0, BN), N)
        if SPLITS == 1:
            finish_tile(y, bias, residual, out, m, n, M, N, width, ACTIVATION)
        else:
            row = tl.arange(0, BM)[:, None]
            parts, live = (
                partials + tile * SPLITS * BM * BN + row * BN + tl.arange(0, BN)[None, :],
                m + row < M,
            )
            tl.store(parts + split * BM * BN, y, live)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + tile, 1) == SPLITS - 1:
                tl.store(arrivals + tile, 0)
                total = tl.zeros((BM, BN), tl.float32)
                for part in tl.static_range(SPLITS):
                    total += tl.load(parts + part * BM * BN, live, cache_modifier=".cg")
                finish_tile(total, bias, residual, out, m, n, M, N, width, ACTIVATION)


def matmul_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: MatmulTile,
    update: Update | None = None,
) -> Tensor:
    """`linear.linear_reference`. A row of `x`, and one of weights, must be a multiple of 16 bytes.

    An `update` needs a tile with no `programs`.
    """
    m, (n, k) = x.shape[0], weight.shape
    x_codes, x_scales = product_input(x, norm, weight)
    out = residual if residual is not None else x.new_empty(m, n // 2 if activation else n)
    programs = ceil_div(m, tile.rows) * ceil_div(n, tile.outputs) * tile.splits
    partials = arrivals = None
    if tile.splits > 1:
        partials = x.new_empty(programs, tile.rows, tile.outputs, dtype=torch.float32)
        arrivals = current_workspace(x.device).arrivals
    prefetch = min(tile.prefetch, k // tile.splits) // 256 * 256
    launch(
        _matmul,
        (min(tile.programs, programs) or programs,),
        *(TensorDescriptor.from_tensor(x_codes, [tile.rows, tile.depth]), x_scales),
        *tiled_operands(weight, x_scales is not None, tile),
        *(update, bias, residual, out, partials, arrivals, m, n, k, out.shape[1], prefetch),
        *(activation, tile.splits, 32 * tile.warps, tile.programs > 0),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
