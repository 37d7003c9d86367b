"""The C kernels of the recurrent layers, with the signatures of their references. All are batch-invariant."""

import torch
from torch import Tensor

from paceline_kernels.cpu.calls import address, c_kernel
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.mamba1 import Mamba1Weights
from paceline_kernels.recurrent.mamba2 import DeltaRule, ScanWeights
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, RecurrentBatch, StatePages


def _rows(*tensors: Tensor | None) -> list[int]:
    """Return the fields of a `Rows` in recurrent.h for each tensor."""
    return [field for x in tensors for field in ((0, 0) if x is None else (address(x[0]), x.stride(0)))]


def _paged(paged: Paged) -> tuple[int, ...]:
    """Return the fields of `Paged` in recurrent.h."""
    pages, size = paged.pages, paged.pages.element_size()
    return pages.data_ptr(), pages.stride(0) * size, pages.stride(1) * size, pages.shape[1], paged.first


def _batch(batch: RecurrentBatch) -> tuple[int, ...]:
    """Return the fields of `Batch` in recurrent.h."""
    return (
        address(batch.query_start_loc, torch.int32),
        address(batch.request_slots, torch.int32),
        address(batch.positions, torch.int32),
        address(batch.block_table[0, 0], torch.int32),
        address(batch.snapshot_positions, torch.int32),
        len(batch.query_start_loc) - 1,
        *batch.block_table.stride()[:2],
        batch.snapshot_positions.shape[1],
    )


def _states(shape: DeltaNetShape, pages: StatePages, batch: RecurrentBatch) -> tuple[int, ...]:
    """Return the fields of `States` in matrix_state.h."""
    sizes = *shape, shape.ring_len, shape.history_len
    return *sizes, *_paged(pages.checkpoints), *_paged(pages.rings), *_batch(batch)


def gated_delta_net_cpu(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaNetWeights,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
) -> Tensor:
    out = z.new_zeros(z.shape)
    parameters = [each.float() for each in (*weights[:3], weights.norm.weight)]
    c_kernel("gated_delta_net", integers=40, floats=1)(
        *_rows(qkv, z, b, a),
        out.data_ptr(),
        *map(address, parameters),
        *_states(shape, pages, batch),
        weights.norm.eps,
    )
    return out


def causal_conv_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Paged,
    batch: RecurrentBatch,
    activate: bool = False,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    out = x.new_zeros(x.shape)
    c_kernel("causal_conv", integers=27)(
        *_rows(x, *gates or (None, None)),
        out.data_ptr(),
        address(weight),
        address(bias),
        *weight.shape,
        history.pages.shape[2],
        activate,
        *_paged(history),
        *_batch(batch),
    )
    return out


def selective_scan_cpu(
    xbc: Tensor,
    dt: Tensor,
    weights: ScanWeights | DeltaRule,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
) -> Tensor:
    out = xbc.new_zeros(len(xbc), shape.num_value_heads * shape.value_size)
    parameters: list[Tensor | None]  # A_log, dt_bias, D and beta
    if isinstance(weights, DeltaRule):
        parameters, dt_limits = [None, None, None, weights.beta.float()], (0.0, 0.0)
    else:
        parameters, dt_limits = [*(each.float() for each in weights[:3]), None], weights.dt_limits
    c_kernel("selective_scan", integers=36, floats=2)(
        *_rows(xbc, dt),
        out.data_ptr(),
        *map(address, parameters),
        *_states(shape, pages, batch),
        *dt_limits,
    )
    return out


def gated_group_norm_cpu(y: Tensor, z: Tensor, norm: Norm, group_size: int) -> Tensor:
    num_tokens, width = y.shape
    c_kernel("gated_group_norm", integers=7, floats=1)(
        address(y), *_rows(z), address(norm.weight), num_tokens, width // group_size, group_size, norm.eps
    )
    return y


def mamba1_scan_cpu(
    x: Tensor,
    z: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    weights: Mamba1Weights,
    pages: Paged,
    batch: RecurrentBatch,
) -> Tensor:
    out, (state_size, channels) = x.new_zeros(x.shape), weights.a_log.shape
    parameters = weights.a_log.float().exp().neg_(), weights.dt_bias.float(), weights.d.float()
    c_kernel("mamba1_scan", integers=31)(
        *_rows(x, z, dt, b, c),
        out.data_ptr(),
        *map(address, parameters),
        channels,
        state_size,
        (pages.pages.shape[2] - state_size - 1) // 3,  # max_decode_len
        *_paged(pages),
        *_batch(batch),
    )
    return out
