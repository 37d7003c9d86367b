"""Launch mixed_gemm.cu: a linear layer, or a MoE layer's grouped GEMM, on a repacked weight."""

from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.cuda.kernel import launch_cuda
from paceline_kernels.gemm.linear import linear_triton
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed_tiles import blocks_per_sm, mixed_tile, shared_bytes
from paceline_kernels.launch import ceil_div
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.repack import Repacked, dequantize_repacked
from paceline_kernels.workspace import current_workspace

SOURCE = Path(__file__).with_name("mixed_gemm.cu")


class ExpertRows(NamedTuple):
    """The rows of a grouped GEMM, which are (token, expert) pairs. See `RoutedTokens`."""

    counts: Tensor
    pairs: Tensor
    pairs_per_input: int  # so many neighbouring pairs read one row of the input


def repacked_linear(
    x: Tensor,
    weight: Repacked,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
    tile: GemmTile | None = None,
) -> Tensor:
    """Compute `linear_reference`. A `tile` replaces the chosen one, for tuning."""
    m, (n, k) = len(x), weight.shape
    tile = tile or mixed_tile(m, n, k, weight.record_bytes, invariant)
    if tile is None:
        return linear_triton(x, dequantize_repacked(weight, x.dtype), bias, norm, activation, residual)
    x = rms_norm_triton(x, norm) if norm else x.contiguous()
    out = x.new_empty(m, activated_width(n, activation)) if residual is None else residual
    return mixed_gemm(x, weight, bias, activation, out, tile, add_to_out=residual is not None)


def mixed_gemm(
    x: Tensor,
    weight: Repacked,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,
    tile: GemmTile,
    add_to_out: bool = False,
    experts: ExpertRows | None = None,
) -> Tensor:
    """Compute activation(x @ weight.T + bias) into `out`. Both `x` and `out` are contiguous."""
    *stack, n, k = weight.shape
    assert out.shape[1] == activated_width(n, activation)
    row_tiles = (
        min(len(out) // tile.block_m + stack[0], len(out)) if experts else ceil_div(len(x), tile.block_m)
    )
    grid = ceil_div(n, tile.block_n) * tile.split_k, row_tiles
    num_partials = grid[0] * grid[1] if tile.split_k > 1 else 0
    arrivals, record_bytes = current_workspace(x.device).arrivals, weight.record_bytes
    launch_cuda(
        SOURCE,
        grid,
        # Operands. Another tensor stands in for one that is absent.
        x=x,
        records=weight.records,
        row_scales=weight.row_scales,
        **weight.format_constants,
        out=out,
        num_tokens=experts.pairs.shape[1] if experts else len(x),
        n=n,
        k=k,
        # What is fused in.
        bias=x if bias is None else bias,
        HAS_BIAS=bias is not None,
        ACTIVATION=(None, *get_args(Activation)).index(activation),
        ADD_TO_OUT=add_to_out,
        # Routing.
        NUM_EXPERTS=stack[0] if experts else 0,
        expert_counts=experts.counts if experts else arrivals,
        expert_pairs=experts.pairs if experts else arrivals,
        PAIRS_PER_INPUT=experts.pairs_per_input if experts else 1,
        # Split-K.
        split_k=tile.split_k,
        partials=x.new_empty(num_partials, tile.block_m, tile.block_n, dtype=torch.float32),
        arrivals=arrivals,
        # Tiling.
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        NUM_STAGES=tile.num_stages,
        THREADS=32 * tile.num_warps,
        SHARED_BYTES=shared_bytes(tile, record_bytes),
        BLOCKS_PER_SM=blocks_per_sm(tile, record_bytes),
    )
    return out
