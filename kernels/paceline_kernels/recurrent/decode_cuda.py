"""Launch delta_net_decode.cu, the faster decode kernel for the published sizes of Gated DeltaNet."""

from pathlib import Path

from torch import Tensor

from paceline_kernels.cuda.kernel import launch_cuda, runs_cuda_kernels
from paceline_kernels.recurrent.decode import decode_arguments
from paceline_kernels.recurrent.pages import Layout
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import DeltaNetTiles, parallel_seqs

SOURCE = Path(__file__).with_name("delta_net_decode.cu")
HEAD_SIZE = 128
MAX_TAIL = 16  # a longer one's tokens do not fit in static shared memory


def suits_cuda_decode(layout: Layout, element_size: int) -> bool:
    is_published_shape = layout.key_size == layout.value_size == HEAD_SIZE and layout.conv_width == 4
    fits = element_size == 2 and layout.max_decode_len <= MAX_TAIL
    return is_published_shape and fits and runs_cuda_kernels()


def launch_cuda_decode(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    layout: Layout,
    pages: StatePages,
    batch: RecurrentBatch,
    tiles: DeltaNetTiles,
) -> None:
    launch_cuda(
        SOURCE,
        (layout.value_heads, parallel_seqs(batch, layout.max_decode_len, tiles.mixed_seqs)),
        pdl=batch.decode_only,  # it reads checkpoints early, and the chunked kernels write them
        **decode_arguments(qkv, z, b, a, out, weights, pages, batch),
        # Their layout.
        QKV_STRIDE=layout.qkv_stride,
        Z_STRIDE=layout.z_stride,
        B_STRIDE=layout.b_stride,
        A_STRIDE=layout.a_stride,
        SLOT_STRIDE=layout.slot_stride,
        STATE_STRIDE=layout.state_stride,
        NUM_SNAPSHOTS=layout.num_snapshots,
        CHECKPOINTS_PER_BLOCK=layout.checkpoints_per_block,
        CHECKPOINT_BLOCK_STRIDE=layout.checkpoint_block_stride,
        CHECKPOINT_STRIDE=layout.checkpoint_stride,
        RINGS_PER_BLOCK=layout.rings_per_block,
        RING_BLOCK_STRIDE=layout.ring_block_stride,
        RING_STRIDE=layout.ring_stride,
        # Shapes and tiling.
        KEY_HEADS=layout.key_heads,
        VALUE_HEADS=layout.value_heads,
        CONV_WIDTH=layout.conv_width,
        TAIL=layout.max_decode_len,
        RING_LEN=layout.ring_len,
        THREADS=HEAD_SIZE,
    )
