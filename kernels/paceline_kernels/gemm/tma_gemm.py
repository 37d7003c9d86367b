"""Launch tma_gemm.cu: a linear layer for many tokens on Hopper, in FP8 or in 16 bits."""

from pathlib import Path
from typing import get_args

from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.cuda.kernel import launch_cuda, runs_cuda_kernels
from paceline_kernels.cuda.tensor_map import TensorMap
from paceline_kernels.gemm.tma_tiles import MAX_TRITON_TOKENS, TmaTile
from paceline_kernels.gpu import current_gpu
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import gemm_input, quantize_activations
from paceline_kernels.quant.layout import Weight

SOURCE = Path(__file__).with_name("tma_gemm.cu")
SCALE_GROUP = 128  # the inputs of one FP8 stage


def prefers_tma_gemm(x: Tensor, weight: Weight) -> bool:
    """Return whether the kernel takes this GEMM, and is the fastest for it."""
    if isinstance(weight, Tensor) or len(x) <= MAX_TRITON_TOKENS or not runs_cuda_kernels():
        return False
    n, k = weight.shape
    is_block_fp8 = weight.levels == "fp8" and weight.group == SCALE_GROUP and quantize_activations(weight)
    return is_block_fp8 and x.element_size() == 2 and n % 16 == k % 16 == 0


def tma_gemm(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: TmaTile,
) -> Tensor:
    """Compute `linear_reference`. N and K are multiples of 16, and a scale covers 128 inputs or all."""
    m, (n, k) = len(x), weight.shape
    inputs, x_scales = gemm_input(x, norm, weight)
    out = x.new_empty(m, activated_width(n, activation)) if residual is None else residual
    # Another tensor stands in for one that is absent.
    codes, weight_scales = (weight, x) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    block_k, is_gated = 128 // codes.element_size(), out.shape[1] < n
    num_sms = current_gpu().num_sms // tile.cluster_size * tile.cluster_size
    launch_cuda(
        SOURCE,
        (min(tile.num_blocks(m, n), num_sms), 1),
        # Operands.
        x=TensorMap(inputs, (tile.block_m // tile.cluster_size, block_k)),
        x_scales=x if x_scales is None else x_scales,
        weight=_weight_map(codes, tile.block_n, block_k, is_gated),
        weight_scales=weight_scales,
        BLOCK_SCALED=x_scales is not None and weight_scales.shape[1] > 1,
        out=TensorMap(out, (tile.store_m, 32 if is_gated else 64)),
        m=m,
        n=n,
        k=k,
        # What is fused in.
        bias=x if bias is None else bias,
        HAS_BIAS=bias is not None,
        ACTIVATION=(None, *get_args(Activation)).index(activation),
        ADD_TO_OUT=residual is not None,
        # Tiling.
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        STORE_M=tile.store_m,
        NUM_STAGES=tile.num_stages,
        CLUSTER_SIZE=tile.cluster_size,
        THREADS=2 * tile.block_n + 128,
        SHARED_BYTES=tile.shared_bytes,
    )
    return out


def _weight_map(codes: Tensor, block_n: int, block_k: int, is_gated: bool) -> TensorMap:
    if not is_gated:
        return TensorMap(codes, (block_n, block_k))
    # A thread's two outputs lie eight rows apart, so each eight gates come before their up values.
    return TensorMap(codes.unflatten(0, (-1, 8, 2)).transpose(1, 2), (block_n // 16, 2, 8, block_k))
