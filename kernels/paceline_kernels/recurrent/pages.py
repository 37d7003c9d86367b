"""The device functions with which the recurrent Triton kernels find, read and write a state's pages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import power_of_two
from paceline_kernels.recurrent.state import PAGE_ALIGNMENT, DeltaNetShape, RecurrentBatch, StatePages

CURSOR_BYTES = tl.constexpr(PAGE_ALIGNMENT)


@dataclass(frozen=True)
class Layout:
    """The sizes and strides that the kernels are compiled for. All layers of a model share them."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    max_decode_len: int
    ring_len: int
    history_len: int
    head_channels: int
    num_snapshots: int
    # The powers of two that hold a key, a value, the convolution's window, its history and the snapshots.
    block_k: int
    block_v: int
    block_taps: int
    block_history: int
    block_snapshots: int
    # For each kind of page: how many a block holds, and the strides of blocks and of pages.
    checkpoints_per_block: int
    checkpoint_block_stride: int
    checkpoint_stride: int
    rings_per_block: int
    ring_block_stride: int
    ring_stride: int
    # The strides of the inputs' rows, and of the block table.
    qkv_stride: int
    z_stride: int
    b_stride: int
    a_stride: int
    slot_stride: int
    state_stride: int

    @classmethod
    def of(
        cls,
        shape: DeltaNetShape,
        pages: StatePages,
        batch: RecurrentBatch,
        qkv: Tensor,
        a: Tensor,
        z: Tensor | None = None,
        b: Tensor | None = None,
    ) -> Layout:
        checkpoints, rings = pages.checkpoints.pages, pages.rings.pages
        num_snapshots = batch.snapshot_positions.shape[1]
        return cls(
            key_heads=shape.num_key_heads,
            value_heads=shape.num_value_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            conv_width=shape.conv_width,
            max_decode_len=shape.max_decode_len,
            ring_len=shape.ring_len,
            history_len=shape.history_len,
            head_channels=shape.head_channels,
            num_snapshots=num_snapshots,
            block_k=max(power_of_two(shape.key_size), 16),
            block_v=max(power_of_two(shape.value_size), 16),
            block_taps=power_of_two(shape.conv_width),
            block_history=power_of_two(shape.history_len),
            block_snapshots=power_of_two(max(num_snapshots, 1)),
            checkpoints_per_block=checkpoints.shape[1],
            checkpoint_block_stride=checkpoints.stride(0),
            checkpoint_stride=checkpoints.stride(1),
            rings_per_block=rings.shape[1],
            ring_block_stride=rings.stride(0),
            ring_stride=rings.stride(1),
            qkv_stride=qkv.stride(0),
            z_stride=0 if z is None else z.stride(0),
            b_stride=0 if b is None else b.stride(0),
            a_stride=a.stride(0),
            slot_stride=batch.block_table.stride(0),
            state_stride=batch.block_table.stride(1),
        )


def step_arguments(batch: RecurrentBatch) -> dict[str, Any]:
    """Return the arguments with which a kernel finds its sequences."""
    return {
        "query_start_loc": batch.query_start_loc,
        "num_seqs": len(batch.query_start_loc) - 1,
        "request_slots": batch.request_slots,
        "positions": batch.positions,
    }


@jit
def clear_padding(
    columns: tl.tensor,
    mask: tl.tensor,
    num_real_tokens: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Zero these columns of the padding tokens' rows. The grid's second axis shares the rows out."""
    first_row = num_real_tokens + tl.program_id(1)
    if first_row < num_tokens:
        pdl_wait(HOPPER)
        for row in range(first_row, num_tokens, tl.num_programs(1)):
            tl.store(columns + tl.cast(row, tl.int64) * WIDTH, 0.0, mask)


@jit
def find_checkpoint(checkpoints: tl.tensor, blocks: tl.tensor, page: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """`blocks` points at a state's entries in the block table."""
    block = tl.load(blocks + page // L.checkpoints_per_block).to(tl.int64)
    within = (page % L.checkpoints_per_block).to(tl.int64)
    return checkpoints + (block * L.checkpoint_block_stride + within * L.checkpoint_stride)


@jit
def find_ring(rings: tl.tensor, blocks: tl.tensor, page: tl.tensor, L: tl.constexpr) -> tl.tensor:
    block = tl.load(blocks + page // L.rings_per_block).to(tl.int64)
    within = (page % L.rings_per_block).to(tl.int64)
    return rings + (block * L.ring_block_stride + within * L.ring_stride)


@jit
def ring_parts(ring: tl.tensor, DTYPE: tl.constexpr, L: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return pointers to a ring page's cursor, log-decays, keys, deltas and history."""
    log_decays = (ring + CURSOR_BYTES).to(tl.pointer_type(tl.float32))
    keys = (ring + (CURSOR_BYTES + 4 * L.ring_len)).to(tl.pointer_type(DTYPE))
    deltas = keys + L.ring_len * L.key_size
    return ring.to(tl.pointer_type(tl.int32)), log_decays, keys, deltas, deltas + L.ring_len * L.value_size


@jit
def load_snapshot_positions(snapshot_positions: tl.tensor, slot: tl.tensor, L: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, L.block_snapshots)
    return tl.load(snapshot_positions + slot * L.num_snapshots + index, index < L.num_snapshots, 0)


@jit
def state_index_at(snapshots: tl.tensor, position: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Return 1 plus the index of the snapshot at `position`, or 0 if there is none."""
    return tl.max(tl.where(snapshots == position, tl.arange(1, L.block_snapshots + 1), 0))


@jit
def store_checkpoint(checkpoint: tl.tensor, state: tl.tensor, v: tl.tensor, L: tl.constexpr) -> None:
    """Store the rows `v` of a state."""
    k = tl.arange(0, L.block_k)[None, :]
    tl.store(checkpoint + v[:, None] * L.key_size + k, state, (v[:, None] < L.value_size) & (k < L.key_size))


@jit
def advance(state: tl.tensor, decay: tl.tensor, key: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """Add one token to a state. The explicit FMA rounds alike wherever this is inlined."""
    return tl.fma(delta.to(tl.float32)[:, None], key.to(tl.float32)[None, :], state * decay)


@jit
def replay(
    checkpoint: tl.tensor,
    ring: tl.tensor,
    cursor: tl.tensor,
    position: tl.tensor,
    v: tl.tensor,
    DTYPE: tl.constexpr,
    EXACT: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Return the rows `v` of the state after `position` tokens: the checkpoint, and the ring from `cursor`.

    One matrix product adds the whole ring. With EXACT its tokens are added in turn, as they were when new.
    """
    _, log_decays, keys, deltas, _ = ring_parts(ring, DTYPE, L)
    k = tl.arange(0, L.block_k)
    in_key, in_value = k < L.key_size, v < L.value_size
    # No load waits for the cursor, so garbage is dropped afterwards. A cursor of 0 means a state of zeros.
    rows = tl.where(position > 0, L.value_size, 0)
    mask = (v[:, None] < rows) & in_key[None, :]
    state = tl.load(checkpoint + v[:, None] * L.key_size + k[None, :], mask, 0.0)
    if EXACT:
        state = tl.where(cursor > 0, state, 0.0)
        for index in range(position - cursor):
            key = tl.load(keys + index * L.key_size + k, in_key, 0.0)
            delta = tl.load(deltas + index * L.value_size + v, in_value, 0.0)
            state = advance(state, tl.exp(tl.load(log_decays + index)), key, delta)
    else:
        entry = tl.arange(0, L.ring_len)
        log_decay = tl.load(log_decays + entry)
        ring_deltas = tl.load(deltas + entry[:, None] * L.value_size + v[None, :], v[None, :] < rows, 0.0)
        ring_keys = tl.load(keys + entry[:, None] * L.key_size + k[None, :], in_key[None, :], 0.0)
        live = entry < position - cursor
        state, log_decay = tl.where(cursor > 0, state, 0.0), tl.where(live, log_decay, 0.0)
        ring_keys = tl.where(live[:, None], ring_keys, 0.0).to(DTYPE)
        ring_deltas = tl.where(live[:, None], ring_deltas, 0.0)
        decay_since = tl.exp(tl.sum(tl.where(entry[None, :] > entry[:, None], log_decay[None, :], 0.0), 1))
        ring_deltas = (ring_deltas * decay_since[:, None]).to(DTYPE)
        state = tl.dot(ring_deltas.T, ring_keys, state * tl.exp(tl.sum(log_decay)), input_precision="ieee")
    return state
