"""Inputs in the shape of a real Gated DeltaNet layer, on which its kernels are timed."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.launch import ceil_div
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, RecurrentBatch, StatePages
from paceline_kernels.tune.problems import COLD_BYTES
from paceline_kernels.tune.weights import normal

QWEN3_5_9B = DeltaNetShape(num_key_heads=16, num_value_heads=32, key_size=128, value_size=128, conv_width=4)
NUM_SNAPSHOTS = 2  # none is taken, but the kernels look for them as they do in the engine


class DeltaNetProblem:
    """Calls on `num_seqs` runs of `query_len` tokens, each call with the states of another layer.

    Prefills start at position 0. The decode calls are the steps of one turn of the ring: the first has one
    run to replay, and the last finds the ring full and writes the checkpoint.
    """

    def __init__(self, shape: DeltaNetShape, num_seqs: int, query_len: int, device: torch.device) -> None:
        heads, value_width = shape.num_value_heads, shape.num_value_heads * shape.value_size
        channels = 2 * shape.num_key_heads * shape.key_size + value_width
        projected = normal(num_seqs * query_len, channels + value_width + 2 * heads, device=device)
        self._shape, self._inputs = shape, projected.split([channels, value_width, heads, heads], dim=1)
        self._weights = DeltaNetWeights(
            conv_weight=normal(channels, shape.conv_width, device=device, std=0.5),
            a_log=normal(heads, device=device) - 3,
            dt_bias=normal(heads, device=device),
            norm=Norm(normal(shape.value_size, device=device), 1e-6),
        )
        state_elements = num_seqs * heads * shape.value_size * shape.key_size
        self.min_bytes = 4 * state_elements + projected.nbytes + self._inputs[1].nbytes
        self.flops = 6 * state_elements * query_len

        is_decode = query_len <= shape.max_decode_len
        turn = shape.ring_len // query_len if is_decode else 1
        self.num_copies = ceil_div(COLD_BYTES, self.min_bytes * turn) * turn
        pages = self.num_copies, num_seqs, heads
        self._checkpoints = normal(*pages, shape.value_size, shape.key_size, device=device, std=0.1).float()
        self._rings = normal(*pages, shape.ring_bytes(projected.dtype) // 4, device=device, std=0.1).float()
        if projected.dtype != torch.float32:
            self._rings.view(projected.dtype).normal_(std=0.1)
        self._rings[..., : 4 + shape.ring_len] = -0.01  # the log-decays, after the padded cursor
        self._cursors = self._rings.view(torch.int32)[..., 0].fill_(1)

        def upload(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        seqs = np.arange(num_seqs)
        self._batches = [
            RecurrentBatch(
                query_start_loc=upload(np.arange(num_seqs + 1) * query_len),
                request_slots=upload(seqs.repeat(query_len)),
                positions=upload(
                    np.tile(np.arange(query_len), num_seqs) + is_decode * (1 + step * query_len)
                ),
                block_table=upload(seqs.repeat(1 + NUM_SNAPSHOTS).reshape(num_seqs, -1, 1)),
                snapshot_positions=upload(np.zeros((num_seqs, NUM_SNAPSHOTS))),
                decode_only=is_decode,
            )
            for step in range(1, turn + 1)
        ]

    def run(self, gated_delta_net: Callable[..., Tensor], copy: int, tokens: slice | None = None) -> Tensor:
        """Take the copies in order. The first sets the cursors back, so every pass does the same work.

        With `tokens`, which must start where a sequence does, only those are computed.
        """
        if copy == 0:
            self._cursors.fill_(1)
        pages = StatePages(Paged(self._checkpoints[copy], 0), Paged(self._rings[copy].view(torch.uint8), 0))
        batch = self._batches[copy % len(self._batches)]
        if tokens:
            batch = batch._replace(query_start_loc=batch.query_start_loc.clamp(tokens.start, tokens.stop))
        return gated_delta_net(*self._inputs, self._weights, self._shape, pages, batch)
