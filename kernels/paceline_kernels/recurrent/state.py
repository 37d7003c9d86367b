"""Where a Gated DeltaNet layer keeps its state in the KV pool, and what the state's bytes hold.

Each value head of each request has two pages:

- The checkpoint: the float32 state, [value size, key size], after the first `cursor` tokens.
- The ring: the cursor; the log-decay, key and delta of each token since then; and the last inputs of the
  convolution, each at its position modulo `history_len`.

A run replays the ring onto the checkpoint, and appends its "tail", the last `max_decode_len` tokens, to the
ring. The checkpoint is written only when the ring is full, or by a longer run. Only the tokens before the
run's first position are replayed, so a rejected draft needs no undoing. The pages hold no addresses: a copy
of a state's blocks is that state. Nothing needs to be zeroed: a run that starts at position 0 reads nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.launch import ceil_div, power_of_two

PAGE_ALIGNMENT = 16  # bytes; the cursor is padded to this too
MIN_RING_LEN = 16


class DeltaNetShape(NamedTuple):
    """A layer's sizes on one device. Tensor parallelism divides both counts of heads."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    # 1 plus the most drafts. So many tokens at the end of a run, its tail, may be run again or replaced.
    max_decode_len: int = 1

    @property
    def ring_len(self) -> int:
        return max(MIN_RING_LEN, power_of_two(self.max_decode_len))

    @property
    def history_len(self) -> int:
        return self.conv_width - 1 + self.max_decode_len if self.conv_width else 0

    @property
    def head_channels(self) -> int:
        """The convolution's channels that one value head reads: its query, its key and its value."""
        return 2 * self.key_size + self.value_size

    def ring_bytes(self, dtype: torch.dtype) -> int:
        """`dtype` is that of the model's activations."""
        elements = self.ring_len * (self.key_size + self.value_size) + self.history_len * self.head_channels
        size = PAGE_ALIGNMENT + 4 * self.ring_len + dtype.itemsize * elements
        return ceil_div(size, PAGE_ALIGNMENT) * PAGE_ALIGNMENT


class Paged(NamedTuple):
    """One page for each value head of a layer. A state's pages are numbered through its blocks in order."""

    pages: Tensor  # [blocks of the pool, pages in a block, *page shape]; each page is contiguous and aligned
    first: int  # the number of the first head's page

    def view(self, blocks: list[int], head: int) -> Tensor:
        """Return a head's page of the state that is held in `blocks`."""
        block, page = divmod(self.first + head, self.pages.shape[1])
        return self.pages[blocks[block], page]


class StatePages(NamedTuple):
    checkpoints: Paged  # float32 pages of [value size, key size]
    rings: Paged  # uint8 pages of [ring bytes]


class RecurrentBatch(NamedTuple):
    """A step's sequences, and the blocks of their states. All int32, and all may be fixed buffers.

    Padding sequences are empty, and they and padding tokens come last. Neither writes to any state.
    """

    query_start_loc: Tensor  # [sequences + 1]
    request_slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # [request slots, 1 + snapshots, blocks of a state]: the live state, then where each snapshot goes.
    # Only its last dimension must be contiguous.
    block_table: Tensor
    # [request slots, snapshots], contiguous. A snapshot at position p is the state after p tokens. Every run
    # that computes token p - 1 writes it. A slot's positions differ, in any order; 0 stands for none.
    snapshot_positions: Tensor
    decode_only: bool = False  # a promise that no run is longer than `max_decode_len`


class Ring(NamedTuple):
    """Views of a ring page."""

    cursor: Tensor  # int32, a scalar
    log_decays: Tensor  # float32 [ring length]
    keys: Tensor  # [ring length, key size]
    deltas: Tensor  # [ring length, value size]
    history: Tensor  # [history length, head channels]

    @classmethod
    def of(cls, page: Tensor, shape: DeltaNetShape, dtype: torch.dtype) -> "Ring":
        parts = (
            (torch.int32, (PAGE_ALIGNMENT // 4,)),
            (torch.float32, (shape.ring_len,)),
            (dtype, (shape.ring_len, shape.key_size)),
            (dtype, (shape.ring_len, shape.value_size)),
            (dtype, (shape.history_len, shape.head_channels)),
        )
        views, start = [], 0
        for part_dtype, size in parts:
            stop = start + part_dtype.itemsize * math.prod(size)
            views.append(page[start:stop].view(part_dtype).view(size))
            start = stop
        return cls(views[0][0], *views[1:])
