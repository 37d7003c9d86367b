"""The C kernel of Gated DeltaNet, with the signature of its reference. It is always batch-invariant."""

import torch
from torch import Tensor

from paceline_kernels.cpu.calls import address, c_kernel
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, RecurrentBatch, StatePages


def _rows(x: Tensor) -> tuple[int, int]:
    """Return the fields of `Rows` in delta_net.c."""
    return address(x[0]), x.stride(0)


def _paged(paged: Paged) -> tuple[int, ...]:
    """Return the fields of `Paged` in delta_net.c."""
    pages, size = paged.pages, paged.pages.element_size()
    return pages.data_ptr(), pages.stride(0) * size, pages.stride(1) * size, pages.shape[1], paged.first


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
        *(field for each in (qkv, z, b, a) for field in _rows(each)),
        out.data_ptr(),
        *map(address, parameters),
        *shape,
        shape.ring_len,
        shape.history_len,
        *_paged(pages.checkpoints),
        *_paged(pages.rings),
        address(batch.query_start_loc, torch.int32),
        address(batch.request_slots, torch.int32),
        address(batch.positions, torch.int32),
        address(batch.block_table[0, 0], torch.int32),
        address(batch.snapshot_positions, torch.int32),
        len(batch.query_start_loc) - 1,
        *batch.block_table.stride()[:2],
        batch.snapshot_positions.shape[1],
        weights.norm.eps,
    )
    return out
