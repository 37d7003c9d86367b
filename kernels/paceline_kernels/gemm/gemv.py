"""GEMV: a linear layer for one token, with the norm before it and the activation or residual after it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from paceline_kernels.activation import Activation, activate, activated_width
from paceline_kernels.language import jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.dequantize import QuantParams, dot_packs, load_packs, weight_operands
from paceline_kernels.quant.layout import Weight


class GemvTile(NamedTuple):
    """The tiling and launch options of the GEMV kernel."""

    block_n: int
    block_k: int
    num_warps: int
    prefetch: int = 0  # bytes of each weight row, past the first tile, prefetched into L2 before `pdl_wait`
    # Launch the norm first, which costs less than many programs each repeating it.
    separate_norm: bool = False


@jit
def _load_weights(
    weight: tl.tensor, quant: QuantParams, n: tl.tensor, k: tl.tensor, START: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    if quant is None:
        pointers = weight + n[:, None].to(tl.int64) * K + START + k
        tile = tl.load(pointers, START + k < K, 0.0, eviction_policy="evict_first")
    else:
        tile = load_packs(weight, quant, n, START, k.shape[0], K)
    return tile


@jit(do_not_specialize=["prefetch"])
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    quant: QuantParams,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    prefetch: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_THREADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program computes BLOCK_N outputs, streaming their weight rows BLOCK_K columns at a time.

    It is bound by memory, so it uses no tensor cores: each thread accumulates its own columns in float32, and
    they are reduced once at the end. The first tile of weights is loaded before `pdl_wait`. RMSNorm's factor
    is a scalar, so every program sums the squares as it goes and applies the factor to its outputs.
    """
    n_start = tl.program_id(0) * BLOCK_N
    n = n_start + tl.arange(0, BLOCK_N)
    weight_rows = n if N % BLOCK_N == 0 else n % N
    if quant is None:
        k, acc = tl.arange(0, BLOCK_K)[None, :], tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    else:
        k = tl.arange(0, BLOCK_K // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        acc = tl.zeros((BLOCK_K // 8, BLOCK_N), tl.float32)
    w = _load_weights(weight, quant, weight_rows, k, 0, K)
    if norm_weight is not None:
        gamma = tl.load(norm_weight + k, k < K, 0.0)
    if HOPPER and prefetch > 0:
        PACK: tl.constexpr = 1 if quant is None else quant.PACK
        second_tile = weight + (n_start.to(tl.int64) * K + BLOCK_K) // PACK
        prefetch_rows(second_tile, K // PACK, N - n_start, prefetch, BLOCK_N, NUM_THREADS)
    pdl_wait(HOPPER)

    squares = tl.zeros(k.shape, tl.float32)
    for k_start in tl.static_range(0, K, BLOCK_K):
        mask = k_start + k < K
        if k_start > 0:
            w = _load_weights(weight, quant, weight_rows, k, k_start, K)
        values = tl.load(x + k_start + k, mask, 0.0).to(tl.float32)
        if norm_weight is not None:
            if k_start > 0:
                gamma = tl.load(norm_weight + k_start + k, mask, 0.0)
            squares += values * values
            values *= gamma.to(tl.float32)
        if quant is None:
            acc += w.to(tl.float32) * values
        else:
            acc += dot_packs(w, values, quant, HOPPER)
    if residual is not None:
        residual_values = tl.load(residual + n, n < N)
    y = tl.sum(acc, 1 if quant is None else 0)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += tl.load(bias + n, n < N).to(tl.float32)
    if residual is not None:
        y += residual_values.to(tl.float32)
    result, columns = activate(y[None, :], n_start, ACTIVATION)
    tl.store(out + columns, result, columns < N * result.shape[1] // BLOCK_N)


def gemv_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: GemvTile,
) -> Tensor:
    """Compute `linear_reference` for one token."""
    n, k = weight.shape
    out = residual if residual is not None else x.new_empty(1, activated_width(n, activation))
    if norm and tile.separate_norm:
        x, norm = rms_norm_triton(x, norm), None
    norm_weight, eps = norm or (None, 0.0)
    codes, quant = weight_operands(weight)
    row_bytes = codes.shape[1] * codes.element_size()
    bytes_past_first_tile = row_bytes * max(k - tile.block_k, 0) // k if row_bytes % 16 == 0 else 0
    prefetch_bytes = min(tile.prefetch, bytes_past_first_tile) // 2048 * 2048
    launch(
        _gemv,
        (ceil_div(n, tile.block_n),),
        # Operands.
        x=x,
        weight=codes,
        quant=quant,
        out=out,
        N=n,
        K=k,
        # What is fused in.
        norm_weight=norm_weight,
        eps=eps,
        bias=bias,
        ACTIVATION=activation,
        residual=residual,
        # Tiling.
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        prefetch=prefetch_bytes // codes.element_size(),
        NUM_THREADS=32 * tile.num_warps,
        num_warps=tile.num_warps,
    )
    return out
