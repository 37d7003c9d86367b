"""Take one tensor-parallel rank's part of a quantised matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.matrices import ActOrderWeight
from paceline.weights.shards import (
    MIN_GROUP_SIZE,
    Dim,
    ShardedDim,
    full_size,
    local_range,
    local_size,
    local_slice,
    shard_tensor,
)
from paceline_kernels.quant.layout import NIBBLE_LEVELS, Quantized


@dataclass(frozen=True, kw_only=True)
class ShardedActOrderWeight(ActOrderWeight):
    """One rank's slice of an act-order matrix's sorted columns. Its `order` indexes every rank's inputs."""


def shard_quantized(stored: Quantized, shape: Sequence[Dim], name: str) -> Quantized:
    """Return this rank's part of the matrix `name`.

    A format may already have read only this rank's codes, so a dimension is sliced only if it is still whole.
    """
    *row_dims, inputs = shape

    def shard_rows(tensor: Tensor) -> Tensor:
        still_whole = [
            dim if size == full_size(dim) else size for dim, size in zip(row_dims, tensor.shape, strict=False)
        ]
        return shard_tensor(tensor, still_whole).contiguous()

    weight = stored.map(shard_rows)
    return _shard_columns(weight, inputs, name) if isinstance(inputs, ShardedDim) else weight


def _shard_columns(weight: Quantized, inputs: ShardedDim, name: str) -> Quantized:
    columns = local_range(inputs)
    # A group that straddles two ranks becomes several smaller groups with the same scale.
    group = len(columns) if weight.group >= inputs.full_size else gcd(weight.group, len(columns))
    if group % MIN_GROUP_SIZE:
        raise ConfigError(
            f"{name} is quantised, so each rank needs a multiple of {MIN_GROUP_SIZE} of its "
            f"{inputs.full_size} inputs, not {len(columns)}; lower tensor_parallel_size"
        )
    group_starts = torch.arange(columns.start, columns.stop, group, device=weight.codes.device)
    stored_groups = group_starts // weight.group
    code_columns = inputs // (2 if weight.levels in NIBBLE_LEVELS else 1)
    codes = weight.codes
    if codes.shape[-1] != local_size(code_columns):
        codes = codes[..., local_slice(code_columns)]
    weight = replace(
        weight,
        codes=codes.contiguous(),
        scales=weight.scales[..., stored_groups],
        offsets=None if weight.offsets is None else weight.offsets[..., stored_groups],
        group=group,
    )
    if isinstance(weight, ActOrderWeight):
        return ShardedActOrderWeight(**vars(replace(weight, order=weight.order[local_slice(inputs)].clone())))
    return weight
