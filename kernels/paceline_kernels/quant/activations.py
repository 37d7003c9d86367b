"""Dynamic per-token activation quantisation, for GEMMs that run in 8 bits (W8A8)."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.gpu import INTERPRETED, is_hopper
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.layout import BYTE_TYPES, Weight
from paceline_kernels.slow_paths import log_slow_path


def runs_w8a8(weight: Weight) -> bool:
    """Return whether a GEMM with `weight` runs in 8 bits: its format must allow it, and the GPU too."""
    if isinstance(weight, Tensor) or not weight.quantize_activations or weight.offsets is not None:
        return False
    if weight.group < min(128, weight.shape[-1]):  # one step of the main loop takes one scale
        return False
    if weight.levels == "int8" or INTERPRETED or is_hopper():
        return True
    log_slow_path("before Hopper, FP8 weights are dequantised and multiplied in 16 bits")
    return False


@jit
def _quantize_per_token(
    x: tl.tensor,
    norm_weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    MAX_CODE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program holds one token, and scales it so that its largest magnitude becomes MAX_CODE.

    An RMSNorm may come first. Its factor is a scalar, so it goes into the token's scale and not its codes.
    """
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    mask, inverse_rms = k < K, 1.0
    if norm_weight is not None:
        gamma = tl.load(norm_weight + k, mask, 0.0).to(tl.float32)
    pdl_wait(HOPPER)
    values = tl.load(x + token * K + k, mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values) / K + eps)
        values *= gamma
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / MAX_CODE
    values *= 1 / scale
    if codes.dtype.element_ty.is_int():
        values = tl.floor(values + 0.5)
    tl.store(codes + token * K + k, values, mask)
    tl.store(scales + token, scale * inverse_rms)


def gemm_input(x: Tensor, norm: Norm | None, weight: Weight) -> tuple[Tensor, Tensor | None]:
    """Return norm(x) as the GEMM with `weight` takes it, and each token's scale if it was quantised."""
    if isinstance(weight, Tensor) or not runs_w8a8(weight):
        return rms_norm_triton(x, norm) if norm else x, None
    num_tokens, k = x.shape
    dtype, max_code = BYTE_TYPES[weight.levels]
    codes, scales = torch.empty_like(x, dtype=dtype), x.new_empty(num_tokens, 1, dtype=torch.float32)
    norm_weight, eps = norm or (None, 0.0)
    block_k = power_of_two(k)
    launch(
        _quantize_per_token,
        (num_tokens,),
        x=x,
        norm_weight=norm_weight,
        eps=eps,
        codes=codes,
        scales=scales,
        K=k,
        MAX_CODE=max_code,
        BLOCK_K=block_k,
        num_warps=min(max(block_k // 512, 1), 16),
    )
    return codes, scales
