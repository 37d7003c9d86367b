"""The fused linear layer: activation(norm(x) @ weight.T + bias), or the same with a residual added."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.activation import Activation, activation_reference, activation_triton
from paceline_kernels.gemm.gemm import gemm_triton
from paceline_kernels.gemm.gemv import GemvTile, gemv_triton
from paceline_kernels.gemm.tile_rule import LinearTile
from paceline_kernels.gemm.tiles import linear_kind, linear_tile
from paceline_kernels.gemm.tma_gemm import has_tma_layout, tma_gemm
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.norm import Norm, rms_norm_reference
from paceline_kernels.quant.activations import gemm_input
from paceline_kernels.quant.dequantize import dequantize_triton
from paceline_kernels.quant.layout import Weight, dequantize


def _blas_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    if residual is None:
        return F.linear(x, weight, bias)
    residual.addmm_(x, weight.T)
    return residual if bias is None else residual.add_(bias)


def linear_reference(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """Apply the layer to `x`, [tokens, K]. With `residual`, add the result to it in place and return it.

    `invariant` asks for batch invariance: no token's result may depend on the other tokens.
    """
    if invariant and len(x) > 1:
        raise NotImplementedError("PyTorch's GEMMs are not batch-invariant")
    normed = rms_norm_reference(x, norm) if norm else x
    y = _blas_gemm(normed, dequantize(weight, x.dtype), bias, residual)
    return activation_reference(y, activation) if activation else y


def linear_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
    weight_is_fresh: bool = False,
) -> Tensor:
    """`weight_is_fresh` says that a recent kernel wrote the weight, so `tma_gemm` would read it too soon."""
    m, (n, k), kind, gated = x.shape[0], weight.shape, linear_kind(weight, x.dtype), activation is not None
    tile = linear_tile(m, n, k, kind, invariant, gated)
    if isinstance(tile, TmaTile) and (weight_is_fresh or not has_tma_layout(x, weight, residual)):
        tile = linear_tile(m, n, k, kind, invariant, gated, allow_tma=False)
    return linear_with_tile(x, weight, bias, norm, activation, residual, tile)


def linear_with_tile(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: LinearTile,
) -> Tensor:
    """Run the kernel that `tile` is for or, if it is None, cuBLAS."""
    if isinstance(tile, TmaTile):
        return tma_gemm(x, weight, bias, norm, activation, residual, tile)
    if isinstance(tile, GemvTile):
        return gemv_triton(x, weight, bias, norm, activation, residual, tile)
    if tile:
        return gemm_triton(x, weight, bias, norm, activation, residual, tile)
    inputs, x_scales = gemm_input(x, norm, weight)
    if isinstance(weight, Tensor):
        y = _blas_gemm(inputs, weight, bias, residual)
    elif x_scales is None:
        y = _blas_gemm(inputs, dequantize_triton(weight, x.dtype), bias, residual)
    else:
        y = torch._scaled_mm(
            inputs,
            weight.codes.T,
            x_scales,
            weight.scales.T.float(),
            bias,
            None,
            x.dtype,
            use_fast_accum=True,
        )
        y = y if residual is None else residual.add_(y)
    return activation_triton(y, activation) if activation else y
