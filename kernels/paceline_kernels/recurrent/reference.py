"""Gated DeltaNet between its projections, token by token in PyTorch.

For each value head, with a state S of [value size, key size]:

    q, k, v = silu(causal_conv(qkv)), with q and k scaled to lengths key_size ** -0.5 and 1
    S *= exp(-exp(A_log) * softplus(a + dt_bias))
    delta = sigmoid(b) * (v - S k)
    S += outer(delta, k)
    output = rms_norm(S q) * silu(z)
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from paceline_kernels.norm import Norm, rms_norm_reference
from paceline_kernels.recurrent.state import DeltaNetShape, RecurrentBatch, Ring, StatePages

L2_NORM_EPS = 1e-6


class DeltaNetWeights(NamedTuple):
    """A layer's parameters, apart from its projections. Each is contiguous, and of any float type."""

    conv_weight: Tensor  # [channels of qkv, conv width]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Norm  # over one value head


def gated_delta_net_reference(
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
    """Advance each sequence's state, and return the output projection's input. Padding tokens get zeros.

    `qkv` holds all query heads, then all key heads, then all value heads. `z` is [tokens, value heads * value
    size], as is the result, and `b` and `a` are [tokens, value heads]. All four have one type, and may be
    column slices of wider tensors. With `invariant`, a token's result is the same bit for bit, however its
    sequence is cut into runs and whatever else is in the batch.
    """
    out = z.new_zeros(z.shape)
    channels = _head_channels(shape, qkv.device)
    conv_weight = weights.conv_weight[channels].float()
    for start, stop in pairwise(batch.query_start_loc.tolist()):
        if start == stop:
            continue
        slot, first = int(batch.request_slots[start]), int(batch.positions[start])
        live, *snapshots = (StateViews(pages, shape, qkv.dtype, blocks) for blocks in batch.block_table[slot])
        snapshot_at = dict(zip(batch.snapshot_positions[slot].tolist(), snapshots, strict=True))
        state, cursor = live.replay(first)
        window = live.conv_inputs_before(first)
        end = first + stop - start
        tail = max(first, end - shape.max_decode_len)
        moves_cursor = tail > first or end - cursor > shape.ring_len

        for position, token in enumerate(range(start, stop), first):
            if position == tail and moves_cursor:
                cursor = tail
                live.store_checkpoint(state, cursor)
                live.store_conv_inputs(window[1:], cursor)
            window = [*window[1:], qkv[token, channels]]
            mixed = silu((torch.stack(window, dim=-1) * conv_weight).sum(-1))
            query, key, value = mixed.split([shape.key_size, shape.key_size, shape.value_size], dim=-1)
            query, key = unit_length(query) * shape.key_size**-0.5, unit_length(key).to(qkv.dtype)
            log_decay = -weights.a_log.float().exp() * softplus(a[token].float() + weights.dt_bias)
            predicted = log_decay.exp()[:, None] * (state * key[:, None]).sum(-1)
            delta = (b[token].float().sigmoid()[:, None] * (value - predicted)).to(qkv.dtype)
            state = add_token(state, log_decay, key, delta)
            normed = rms_norm_reference((state * query[:, None]).sum(-1), weights.norm)
            out[token] = normed.flatten() * silu(z[token].float())

            if position >= tail:
                live.append(cursor, position, log_decay, key, delta)
                live.store_conv_inputs(window[-1:], position + 1)
            if snapshot := snapshot_at.get(position + 1):
                snapshot.store_checkpoint(state, position + 1)
                snapshot.store_conv_inputs(window[1:], position + 1)
    return out


class StateViews:
    """One state's pages. Tensors go in and out with the value heads as their first dimension."""

    def __init__(self, pages: StatePages, shape: DeltaNetShape, dtype: torch.dtype, blocks: Tensor) -> None:
        self._shape, heads, block_ids = shape, range(shape.num_value_heads), blocks.tolist()
        self._checkpoints = [pages.checkpoints.view(block_ids, head) for head in heads]
        self._rings = [Ring.of(pages.rings.view(block_ids, head), shape, dtype) for head in heads]

    def replay(self, position: int) -> tuple[Tensor, int]:
        """Return the state after so many tokens, and the cursor."""
        cursor = int(self._rings[0].cursor) if position else 0
        state = torch.stack(self._checkpoints)
        if not cursor:
            state.zero_()
        for index in range(position - cursor):
            entries = ((ring.log_decays[index], ring.keys[index], ring.deltas[index]) for ring in self._rings)
            state = add_token(state, *map(torch.stack, zip(*entries, strict=True)))
        return state, cursor

    def conv_inputs_before(self, position: int) -> list[Tensor]:
        """Return the convolution's window at the token before `position`. Its oldest entry is not used."""
        history = torch.stack([ring.history for ring in self._rings], dim=1)
        return [
            history[each % len(history)] if each >= 0 else torch.zeros_like(history[0])
            for each in range(position - self._shape.conv_width, position)
        ]

    def append(self, cursor: int, position: int, log_decay: Tensor, key: Tensor, delta: Tensor) -> None:
        index = position - cursor
        for head, ring in enumerate(self._rings):
            ring.cursor.fill_(cursor)
            ring.log_decays[index] = log_decay[head]
            ring.keys[index] = key[head]
            ring.deltas[index] = delta[head]

    def store_checkpoint(self, state: Tensor, position: int) -> None:
        for checkpoint, ring, head_state in zip(self._checkpoints, self._rings, state, strict=True):
            checkpoint.copy_(head_state)
            ring.cursor.fill_(position)

    def store_conv_inputs(self, inputs: list[Tensor], stop: int) -> None:
        for position, heads in enumerate(inputs, stop - len(inputs)):
            for ring, head_inputs in zip(self._rings, heads, strict=True):
                ring.history[position % len(ring.history)] = head_inputs


def _head_channels(shape: DeltaNetShape, device: torch.device) -> Tensor:
    """Return the columns of `qkv` that each value head reads, [value heads, head channels]."""
    key_width, value_width = shape.num_key_heads * shape.key_size, shape.num_value_heads * shape.value_size
    keys = torch.arange(key_width, device=device).view(shape.num_key_heads, -1)
    keys = keys.repeat_interleave(shape.num_value_heads // shape.num_key_heads, dim=0)
    values = torch.arange(value_width, device=device).view(shape.num_value_heads, -1)
    return torch.cat([keys, key_width + keys, 2 * key_width + values], dim=1)


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def add_token(state: Tensor, log_decay: Tensor, key: Tensor, delta: Tensor) -> Tensor:
    return state * log_decay.exp()[:, None, None] + delta.float()[:, :, None] * key.float()[:, None]
