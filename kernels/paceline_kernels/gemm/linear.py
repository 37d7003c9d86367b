"""A linear layer with its neighbours: activation(norm(x) @ weight.T + bias), or that plus a residual."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.activation import Activation, gated_activation_reference, gated_activation_triton
from paceline_kernels.gemm.gemv import GemvTile, gemv_triton
from paceline_kernels.gemm.matmul import matmul_triton
from paceline_kernels.norm import Norm, rms_norm_reference
from paceline_kernels.quant.activations import dequantize_triton, product_input
from paceline_kernels.quant.layout import Weight, dequantize
from paceline_kernels.tiles import LinearTile, linear_tile, weight_kind


def _library_product(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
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
    """`residual` is updated in place and returned. With `invariant`, no row's result depends on another."""
    if invariant and len(x) > 1:
        raise NotImplementedError("torch's products are not batch-invariant")
    y = _library_product(
        rms_norm_reference(x, norm) if norm else x, dequantize(weight, x.dtype), bias, residual
    )
    return gated_activation_reference(y, activation) if activation else y


def linear_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    outputs, depth = weight.shape
    tile = linear_tile(x.shape[0], outputs, depth, weight_kind(weight, x.dtype), invariant)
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
    if isinstance(tile, GemvTile):
        return gemv_triton(x, weight, bias, norm, activation, residual, tile)
    if tile:
        return matmul_triton(x, weight, bias, norm, activation, residual, tile)
    inputs, scales = product_input(x, norm, weight)
    if isinstance(weight, Tensor):
        y = _library_product(inputs, weight, bias, residual)
    elif scales is None:
        y = _library_product(inputs, dequantize_triton(weight, x.dtype), bias, residual)
    else:
        y = torch._scaled_mm(
            inputs, weight.codes.T, scales, weight.scales.T.float(), bias, None, x.dtype, use_fast_accum=True
        )
        y = y if residual is None else residual.add_(y)
    return gated_activation_triton(y, activation) if activation else y
