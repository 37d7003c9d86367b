"""Launch skinny_gemm.cu: a linear layer for a few tokens on Hopper, with a 16-bit weight."""

from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.cuda.kernel import launch_cuda, runs_cuda_kernels
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import ceil_div
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.layout import Weight

SOURCE = Path(__file__).with_name("skinny_gemm.cu")
MAX_TOKENS = 16
ROWS, COLUMNS = 32, 64  # of the weight, in one warp's stage


class SkinnyTile(NamedTuple):
    """The launch options of the skinny GEMM. A step is one stage for each warp."""

    num_warps: int = 8
    num_stages: int = 3
    prefetch_steps: int = 0  # past those in the ring, which are prefetched into L2 before `pdl_wait`


def prefers_skinny_gemm(x: Tensor, weight: Weight) -> bool:
    """Return whether the kernel takes this GEMM, and is the fastest for it."""
    if len(x) > MAX_TOKENS or not isinstance(weight, Tensor) or weight.itemsize != 2:
        return False
    n, k = weight.shape
    is_aligned = n % 2 == k % COLUMNS == x.storage_offset() % 8 == weight.storage_offset() % 8 == 0
    return is_aligned and runs_cuda_kernels()


def skinny_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: SkinnyTile,
) -> Tensor:
    """Compute `linear_reference` for up to MAX_TOKENS tokens. N is even, and K a multiple of COLUMNS."""
    m, (n, k) = len(x), weight.shape
    x = x.contiguous()
    # The kernel applies the norm's weight before its factor, and that product could overflow float16.
    if norm and x.dtype == torch.float16:
        x, norm = rms_norm_triton(x, norm), None
    norm_weight, eps = norm or (x, 0.0)
    out = x.new_empty(m, activated_width(n, activation)) if residual is None else residual
    num_sms, tokens = current_gpu().num_sms, 8 if m == 1 else MAX_TOKENS
    # Tiles are shortened until every block gets as many, and they hold whole pairs of gate and up.
    tile_rows = 2 * ceil_div(n, 2 * num_sms * ceil_div(n, ROWS * num_sms))
    launch_cuda(
        SOURCE,
        (min(ceil_div(n, tile_rows), num_sms), 1),
        # Operands.
        x=x,
        weight=weight,
        out=out,
        m=m,
        n=n,
        k=k,
        # What is fused in. Another tensor stands in for one that is absent.
        HAS_NORM=norm is not None,
        norm_weight=norm_weight,
        eps=float(eps),
        HAS_BIAS=bias is not None,
        bias=x if bias is None else bias,
        ACTIVATION=(None, *get_args(Activation)).index(activation),
        ADD_TO_OUT=residual is not None,
        # Tiling.
        TOKENS=tokens,
        tile_rows=tile_rows,
        prefetch_steps=tile.prefetch_steps,
        NUM_STAGES=tile.num_stages,
        THREADS=32 * tile.num_warps,
        SHARED_BYTES=tile.num_warps * (tile.num_stages * ROWS * COLUMNS * 2 + tokens * (ROWS + 1) * 4),
    )
    return out
