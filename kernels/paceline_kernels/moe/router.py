"""A router's logits in float32, from 16-bit hidden states, which are widened as they are read.

Few tokens are bound by latency, so a program takes one token and holds whole rows of the weight. Many go
through the tensor cores, as three TF32 products that together keep float32's precision.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from paceline_kernels.gemm.tiles import m_bucket
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two

MAX_ROW_PRODUCTS = 1 << 22  # up to so many multiplications, each token reads the weight for itself


class RouterTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int


def router_logits_reference(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply `x`, [tokens, K], by the float32 `weight`, [experts, K]. Both are contiguous."""
    return x.float() @ weight.T


@jit(do_not_specialize=["num_tokens"])
def _router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    inputs, weights = x + m * K + k, weight + n[:, None] * K + k
    if BLOCK_M == 1:
        w = tl.load(weights, (n[:, None] < N) & (k < K), 0.0)
        pdl_wait(HOPPER)
        logits = tl.sum(w * tl.load(inputs, k < K, 0.0).to(tl.float32), 1)[None, :]
    else:
        pdl_wait(HOPPER)
        logits = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            rows = tl.load(inputs + start, (m < num_tokens) & (start + k < K), 0.0).to(tl.float32)
            w = tl.load(weights + start, (n[:, None] < N) & (start + k < K), 0.0)
            logits = tl.dot(rows, w.T, logits, input_precision="tf32x3")
    tl.store(out + m * N + n, logits, (m < num_tokens) & (n < N))


def router_tile(num_tokens: int, n: int, k: int) -> RouterTile | None:
    """Return the tile, or None where cuBLAS is faster."""
    bucket = m_bucket(num_tokens)
    if bucket == 1 or bucket * n * k <= MAX_ROW_PRODUCTS:
        return RouterTile(block_m=1, block_n=2, block_k=power_of_two(k), num_warps=4 if k <= 4096 else 8)
    if bucket <= 1024:
        return None
    return RouterTile(block_m=64, block_n=32, block_k=64, num_warps=4)


def router_logits_triton(x: Tensor, weight: Tensor) -> Tensor:
    num_tokens, (n, k) = len(x), weight.shape
    if not (tile := router_tile(num_tokens, n, k)):
        return router_logits_reference(x, weight)
    out = weight.new_empty(num_tokens, n)
    launch(
        _router_logits,
        (ceil_div(n, tile.block_n), ceil_div(num_tokens, tile.block_m)),
        x=x,
        weight=weight,
        out=out,
        num_tokens=num_tokens,
        N=n,
        K=k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.num_warps,
    )
    return out
