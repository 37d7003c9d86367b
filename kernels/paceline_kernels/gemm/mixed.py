"""Launch the mixed-input GEMM and GEMV: a linear layer, or a MoE layer's experts, on a repacked weight."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width, activation_id
from paceline_kernels.cuda.kernel import launch_cuda
from paceline_kernels.gemm.linear import linear_triton
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed_tiles import blocks_per_sm, mixed_tile, shared_bytes
from paceline_kernels.launch import ceil_div
from paceline_kernels.norm import Norm, rms_norm_triton
from paceline_kernels.quant.repack import TILE, Repacked, dequantize_repacked
from paceline_kernels.workspace import current_workspace

GEMM_SOURCE, GEMV_SOURCE = (Path(__file__).with_name(name) for name in ("mixed_gemm.cu", "mixed_gemv.cu"))
GEMV_OUTPUTS = 16  # of one block


class ExpertRows(NamedTuple):
    """The rows of a grouped GEMM, which are (token, expert) pairs. See `RoutedTokens`."""

    counts: Tensor
    pairs: Tensor
    pairs_per_input: int  # so many neighbouring pairs read one row of the input


class Operands(NamedTuple):
    """What to compute: activation(x @ weight.T + bias), into `out`. Both `x` and `out` are contiguous."""

    x: Tensor
    weight: Repacked
    bias: Tensor | None
    activation: Activation | None
    out: Tensor
    add_to_out: bool = False
    experts: ExpertRows | None = None

    def launch_arguments(self) -> dict[str, Any]:
        """Return those that both kernels take. Another tensor stands in for one that is absent."""
        x, weight, experts = self.x, self.weight, self.experts
        counts, pairs, pairs_per_input = experts or (*[current_workspace(x.device).arrivals] * 2, 1)
        return {
            "x": x,
            "records": weight.records,
            "row_scales": weight.row_scales,
            **weight.format_constants,
            "out": self.out,
            "n": weight.shape[-2],
            # What is fused in.
            "bias": x if self.bias is None else self.bias,
            "HAS_BIAS": self.bias is not None,
            "ACTIVATION": activation_id(self.activation),
            "ADD_TO_OUT": self.add_to_out,
            # Routing.
            "NUM_EXPERTS": weight.shape[0] if experts else 0,
            "expert_counts": counts,
            "expert_pairs": pairs,
            "PAIRS_PER_INPUT": pairs_per_input,
            "num_tokens": experts.pairs.shape[1] if experts else len(self.out),
        }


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
        dequantized = dequantize_repacked(weight, x.dtype)
        return linear_triton(x, dequantized, bias, norm, activation, residual, weight_is_fresh=True)
    out = x.new_empty(m, activated_width(n, activation)) if residual is None else residual
    operands = Operands(x.contiguous(), weight, bias, activation, out, add_to_out=residual is not None)
    if m == 1 and not invariant:
        return mixed_gemv(operands, norm)
    return mixed_gemm(operands._replace(x=rms_norm_triton(operands.x, norm)) if norm else operands, tile)


def mixed_gemv(operands: Operands, norm: Norm | None = None) -> Tensor:
    """Compute one token's output, or that of each (token, expert) pair on its own."""
    *_, n, k = operands.weight.shape
    num_warps = min(max(k // (4 * TILE), 1), 8)
    norm_weight, eps = norm or (operands.x, 0.0)
    launch_cuda(
        GEMV_SOURCE,
        (ceil_div(n, GEMV_OUTPUTS), len(operands.out)),
        **operands.launch_arguments(),
        K=k,
        HAS_NORM=norm is not None,
        norm_weight=norm_weight,
        eps=float(eps),
        THREADS=32 * num_warps,
        SHARED_BYTES=2 * k + 80 * num_warps,
    )
    return operands.out


def mixed_gemm(operands: Operands, tile: GemmTile) -> Tensor:
    x, weight, experts, num_rows = operands.x, operands.weight, operands.experts, len(operands.out)
    *_, n, k = weight.shape
    row_tiles = ceil_div(num_rows, tile.block_m)
    if experts:  # an upper bound, since each expert's last tile may be short
        row_tiles = min(row_tiles + weight.shape[0], num_rows)
    grid = ceil_div(n, tile.block_n) * tile.split_k, row_tiles
    num_partials = grid[0] * grid[1] if tile.split_k > 1 else 0
    launch_cuda(
        GEMM_SOURCE,
        grid,
        **operands.launch_arguments(),
        k=k,
        # Split-K.
        split_k=tile.split_k,
        partials=x.new_empty(num_partials, tile.block_m, tile.block_n, dtype=torch.float32),
        arrivals=current_workspace(x.device).arrivals,
        # Tiling.
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        NUM_STAGES=tile.num_stages,
        THREADS=32 * tile.num_warps,
        SHARED_BYTES=shared_bytes(tile, weight.record_bytes),
        BLOCKS_PER_SM=blocks_per_sm(tile, weight.record_bytes),
    )
    return operands.out
