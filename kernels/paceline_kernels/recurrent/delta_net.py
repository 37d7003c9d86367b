"""Gated DeltaNet in Triton: one launch in a decode step, and five in a step with prefill."""

from torch import Tensor

from paceline_kernels.recurrent.decode import launch_decode
from paceline_kernels.recurrent.decode_cuda import launch_cuda_decode, suits_cuda_decode
from paceline_kernels.recurrent.pages import Layout
from paceline_kernels.recurrent.prefill import launch_prefill
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import DeltaNetShape, RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import DeltaNetTiles, delta_net_tiles


def gated_delta_net_triton(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaNetWeights,
    shape: DeltaNetShape,
    pages: StatePages,
    batch: RecurrentBatch,
    invariant: bool = False,
    tiles: DeltaNetTiles | None = None,
) -> Tensor:
    """The state is read before `pdl_wait`, so an ordinary launch must lie between two calls on one state."""
    tiles = tiles or delta_net_tiles(qkv.element_size())
    out, layout = z.new_empty(z.shape), Layout.of(shape, pages, batch, qkv=qkv, a=a, z=z, b=b)
    if not (batch.decode_only or invariant):
        launch_prefill(qkv, z, b, a, out, weights, layout, pages, batch, tiles)
    if not invariant and suits_cuda_decode(layout, qkv.element_size()):
        launch_cuda_decode(qkv, z, b, a, out, weights, layout, pages, batch, tiles)
    else:
        launch_decode(qkv, z, b, a, out, weights, layout, pages, batch, invariant, tiles)
    return out
