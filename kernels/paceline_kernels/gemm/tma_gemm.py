"""Launch tma_gemm.cu: a linear layer for many tokens on Hopper, in block FP8 or in 16 bits."""

from pathlib import Path

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width, activation_id
from paceline_kernels.cuda.kernel import launch_cuda
from paceline_kernels.cuda.tensor_map import TensorMap
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import current_gpu
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import gemm_input
from paceline_kernels.quant.layout import Weight
from paceline_kernels.workspace import current_workspace

SOURCE = Path(__file__).with_name("tma_gemm.cu")


def has_tma_layout(x: Tensor, weight: Weight, residual: Tensor | None) -> bool:
    """Return whether the kernel can take these operands, as their types, addresses and strides are."""
    if isinstance(weight, Tensor):
        codes, is_readable = weight, weight.dtype == x.dtype
    else:
        codes, is_readable = weight.codes, weight.scales.is_contiguous()
    if not is_readable or x.element_size() != 2 or not _has_aligned_rows(x) or not _has_aligned_rows(codes):
        return False
    return residual is None or (residual.dtype == x.dtype and _has_aligned_rows(residual))


def _has_aligned_rows(matrix: Tensor) -> bool:
    row_stride, column_stride = matrix.stride()
    is_aligned = matrix.data_ptr() % 16 == row_stride * matrix.element_size() % 16 == 0
    return is_aligned and column_stride == 1 and row_stride >= matrix.shape[1]


def tma_gemm(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: TmaTile,
) -> Tensor:
    """Compute `linear_reference`. N and K are multiples of 16, and a scale covers 128 inputs.

    The weight is read before `pdl_wait`, so it may not be the output of a recent kernel.
    """
    m, (n, k) = len(x), weight.shape
    inputs, x_scales = gemm_input(x, norm, weight)
    out = x.new_empty(m, activated_width(n, activation)) if residual is None else residual
    # Another tensor stands in for one that is absent.
    codes, weight_scales = (weight, x) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    block_k, is_gated = 128 // codes.element_size(), out.shape[1] < n
    num_stages, shared_bytes = tile.stages_and_shared_bytes(is_fp8=x_scales is not None)
    num_blocks = tile.num_blocks(m, n)
    if tile.split_k == 1:
        num_blocks = min(num_blocks, current_gpu().num_sms)
    num_partials = num_blocks * tile.num_consumers if tile.split_k > 1 else 0
    launch_cuda(
        SOURCE,
        (num_blocks, 1),
        # Operands.
        x=TensorMap(inputs, (tile.block_m, block_k)),
        x_scales=x if x_scales is None else x_scales,
        weight=_weight_map(codes, tile.block_n, block_k, is_gated),
        weight_scales=weight_scales,
        out=_out_map(out, tile.store_m, 64 >> is_gated),
        last_out=_out_map(out, tile.store_m, (tile.block_n % 64 or 64) >> is_gated),
        m=m,
        n=n,
        k=k,
        # What is fused in.
        bias=x if bias is None else bias,
        HAS_BIAS=bias is not None,
        ACTIVATION=activation_id(activation),
        ADD_TO_OUT=residual is not None,
        # Split-K.
        SPLIT_K=tile.split_k,
        partials=x.new_empty(num_partials, tile.block_m, 64, dtype=torch.float32),
        arrivals=current_workspace(x.device).arrivals,
        # Tiling.
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        STORE_M=tile.store_m,
        NUM_STAGES=num_stages,
        THREADS=tile.num_threads(),
        SHARED_BYTES=shared_bytes,
    )
    return out


def _out_map(out: Tensor, num_tokens: int, width: int) -> TensorMap:
    return TensorMap(out, (num_tokens, width), swizzled=width > 8)


def _weight_map(codes: Tensor, block_n: int, block_k: int, is_gated: bool) -> TensorMap:
    if not is_gated:
        return TensorMap(codes, (block_n, block_k))
    # A thread's two outputs lie eight rows apart, so each eight gates come before their up values.
    return TensorMap(codes.unflatten(0, (-1, 8, 2)).transpose(1, 2), (block_n // 16, 2, 8, block_k))
