"""The up-projections of MLA's absorbed form: a small GEMM for each head, on the queries and on the output.

One program multiplies BLOCK_M tokens of one head by BLOCK_N of that head's columns. It holds all of K at
once, so it has its weights before `pdl_wait`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.attention.mla_jobs import ABSORBED_TOKENS_PER_JOB
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two

WEIGHT_TILE_BYTES = 32 << 10


def per_head_linear_reference(x: Tensor, weight: Tensor, out: Tensor, jobs: Tensor | None = None) -> None:
    """Multiply `x`, [tokens, heads, K], by `weight`, [heads, K, N], into `out`, [tokens, heads, N].

    With `jobs`, which is `ExpandedJobs.absorbed`, only their tokens need a result.
    """
    out.copy_(torch.bmm(x.transpose(0, 1), weight).transpose(0, 1))


@jit(do_not_specialize=["num_tokens"])
def _per_head_linear(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    num_tokens: tl.tensor,
    X_TOKEN_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    OUT_TOKEN_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr,
    WEIGHT_HEAD_STRIDE: tl.constexpr,
    WEIGHT_K_STRIDE: tl.constexpr,
    WEIGHT_N_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    head, job = tl.program_id(1), tl.program_id(2)
    if jobs is None:
        first_token, count = job * BLOCK_M, num_tokens - job * BLOCK_M
    else:
        first_token, count = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    if count == 0:
        pdl_wait(HOPPER)  # the next kernel waits for this one alone
        return
    m, k = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets = head * WEIGHT_HEAD_STRIDE + k[:, None] * WEIGHT_K_STRIDE + n * WEIGHT_N_STRIDE
    w = tl.load(weight + offsets, (k[:, None] < K) & (n < N), 0.0)
    token = (first_token + m).to(tl.int64)
    pdl_wait(HOPPER)
    rows = tl.load(x + token * X_TOKEN_STRIDE + head * X_HEAD_STRIDE + k, (m < count) & (k < K), 0.0)
    result = tl.dot(rows, w, input_precision="ieee")
    tl.store(out + token * OUT_TOKEN_STRIDE + head * OUT_HEAD_STRIDE + n, result, (m < count) & (n < N))


def per_head_linear_triton(x: Tensor, weight: Tensor, out: Tensor, jobs: Tensor | None = None) -> None:
    num_heads, k, n = weight.shape
    num_jobs = ceil_div(len(x), ABSORBED_TOKENS_PER_JOB) if jobs is None else len(jobs)
    if not num_jobs:
        return
    block_k = max(power_of_two(k), 16)
    block_n = max(min(WEIGHT_TILE_BYTES // (block_k * x.itemsize), power_of_two(n)), 16)
    launch(
        _per_head_linear,
        (ceil_div(n, block_n), num_heads, num_jobs),
        # Operands.
        x=x,
        X_TOKEN_STRIDE=x.stride(0),
        X_HEAD_STRIDE=x.stride(1),
        weight=weight,
        WEIGHT_HEAD_STRIDE=weight.stride(0),
        WEIGHT_K_STRIDE=weight.stride(1),
        WEIGHT_N_STRIDE=weight.stride(2),
        out=out,
        OUT_TOKEN_STRIDE=out.stride(0),
        OUT_HEAD_STRIDE=out.stride(1),
        N=n,
        K=k,
        # Which tokens, and the tiling.
        jobs=jobs,
        num_tokens=len(x),
        BLOCK_M=ABSORBED_TOKENS_PER_JOB,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
