"""The main loop of a GEMM on tensor cores, for any weight format. Dense and MoE GEMMs share it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from paceline_kernels.language import TensorDescriptor, jit, tl
from paceline_kernels.quant.dequantize import (
    INT8,
    QuantParams,
    dequantize_tile,
    load_by_group,
    weight_operands,
)
from paceline_kernels.quant.layout import Weight


class GemmTile(NamedTuple):
    """The tiling and launch options of a GEMM kernel."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # programs that share one output tile, each taking a part of K
    prefetch: int = 0  # columns of the weight that are prefetched into L2 before `pdl_wait`
    persistent: bool = False  # launch one program for each multiprocessor, which loops over output tiles


def tiled_weight_operands(
    weight: Weight, w8a8: bool, tile: GemmTile
) -> tuple[Tensor, Any, QuantParams | None]:
    """Return the weight or its codes, a descriptor that loads a tile of them, and how they are quantised."""
    codes, quant = weight_operands(weight, native_fp8=w8a8)
    tile_width = tile.block_k * codes.shape[1] // weight.shape[-1]
    return codes, TensorDescriptor.from_tensor(codes, [tile.block_n, tile_width]), quant


@jit
def _dot(a: tl.tensor, w: tl.tensor, acc: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        acc = tl.dot(w, a.T, acc, input_precision="ieee", out_dtype=acc.dtype)
    else:
        acc = tl.dot(a, w.T, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@jit
def _wait_for_dot(acc: tl.tensor) -> tl.tensor:
    """Read the accumulator, so that its dot ends within the step.

    Triton otherwise leaves a wgmma running while the next step dequantises into the registers that it reads.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], dtype=tl.float32, is_pure=True, pack=1)


@jit
def gemm_mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    quant: QuantParams,
    m: tl.tensor,
    n_start: tl.tensor,
    k_start: tl.tensor,
    num_steps: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """Return one [BLOCK_M, BLOCK_N] tile of x @ weight.T in float32, over `num_steps` of BLOCK_K columns.

    Either `x` is a descriptor and `m` the tile's first row, or `x` is a pointer and `m` a column of rows to
    gather. `weight` is a descriptor. With `x_scales`, the activations are quantised too and the dot runs in 8
    bits (W8A8). Otherwise a quantised weight is dequantised in registers, to the type of `x`.
    """
    GATHER: tl.constexpr = len(m.shape) > 0
    BLOCK_M: tl.constexpr = m.shape[0] if GATHER else x.block_shape[0]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    PACK: tl.constexpr = 1 if quant is None else quant.PACK
    BLOCK_K: tl.constexpr = weight.block_shape[1] * PACK
    W8A8: tl.constexpr = x_scales is not None
    WEIGHT_ONLY: tl.constexpr = quant is not None and not W8A8
    SCALE_EACH_STEP: tl.constexpr = W8A8 and quant.NUM_GROUPS > 1
    # Hopper's wgmma needs 64 rows in its left operand, and only that operand may come from registers.
    # Transposed, a thread also holds only two outputs, and so loads only their scales.
    TRANSPOSED: tl.constexpr = (BLOCK_M < 64 or WEIGHT_ONLY or SCALE_EACH_STEP) and BLOCK_N >= 64
    DOT_TYPE: tl.constexpr = tl.int32 if W8A8 and quant.LEVELS == INT8 else tl.float32
    acc = tl.zeros(
        (BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32 if SCALE_EACH_STEP else DOT_TYPE
    )
    n = (n_start + tl.arange(0, BLOCK_N)).expand_dims(1 if TRANSPOSED else 0)
    tl.assume(num_steps > 0)  # without it, when more dots follow the loop, ptxas makes every dot wait
    for step in range(num_steps):
        k = k_start + step * BLOCK_K
        w = weight.load([n_start, k // PACK])
        if GATHER:
            columns = k + tl.arange(0, BLOCK_K)[None, :]
            a = tl.load(x + m * K + columns, columns < K, 0.0)
        else:
            a = x.load([m, k])
        if WEIGHT_ONLY:
            w = dequantize_tile(w, quant, n_start, k, a.dtype, HOPPER)
        if SCALE_EACH_STEP:
            scales = load_by_group(quant.scales, quant, n, k).to(tl.float32)
            acc += _dot(a, w, tl.zeros(acc.shape, DOT_TYPE), TRANSPOSED) * scales
        else:
            acc = _dot(a, w, acc, TRANSPOSED)
        if WEIGHT_ONLY and HOPPER:
            acc = _wait_for_dot(acc)
    if W8A8 and not SCALE_EACH_STEP:
        acc = acc * load_by_group(quant.scales, quant, n, 0).to(tl.float32)
    if TRANSPOSED:
        acc = acc.T
    if W8A8:
        acc *= tl.load(x_scales + (m if GATHER else tl.minimum(m + tl.arange(0, BLOCK_M), M - 1)[:, None]))
    return acc
