"""Gumbel noise as a pure function of (seed, position, token id), so that no batch or restart changes it."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, tl

_LOW_BITS = 0xFFFFFFFF


def _mix_reference(bits: Tensor) -> Tensor:
    bits = bits & _LOW_BITS
    bits = (bits ^ bits >> 16) * 0x7FEB352D & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x846CA68B & _LOW_BITS
    return bits ^ bits >> 16


def gumbel_reference(seed_low: Tensor, seed_high: Tensor, position: Tensor, ids: Tensor) -> Tensor:
    first = _mix_reference(seed_low.long() ^ _mix_reference(position.long()))
    second = _mix_reference(seed_high.long() + _mix_reference(first + position))
    uniform = (_mix_reference(_mix_reference(ids ^ first) + second).float() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


@jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """A 32-bit integer hash, with the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@jit
def gumbel(seed_low: tl.tensor, seed_high: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    position = position.to(tl.uint32)
    first = _mix(seed_low.to(tl.uint32, bitcast=True) ^ _mix(position))
    second = _mix(seed_high.to(tl.uint32, bitcast=True) + _mix(first + position))
    uniform = (_mix(_mix(ids.to(tl.uint32) ^ first) + second).to(tl.float32) + 0.5) * 2.0**-32
    # Small values win the draw, and 1 - uniform would round them away.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(tl.maximum(1 - uniform, 2.0**-24))))
