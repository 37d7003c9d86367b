"""Mamba-2, the state space layer of Granite 4, Nemotron-H and Codestral Mamba, between its projections."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.collectives import all_reduce
from paceline.layers.recurrent.base import RecurrentLayer, StatePart, checkpoints_and_rings
from paceline.layers.recurrent.conv import CausalConv
from paceline.weights.shards import concatenated, local_range, local_size
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.mamba2 import ScanWeights, scan_shape
from paceline_kernels.recurrent.state import Paged, StatePages


class Mamba2(RecurrentLayer):
    """A causal convolution, the selective scan, and a gated RMSNorm over each group of heads.

    Tensor parallelism splits the heads. With more ranks than groups, neighbouring ranks hold the same group.
    """

    def __init__(
        self,
        source: Source,
        *,
        num_heads: int,
        head_size: int,
        num_groups: int,
        state_size: int,
        conv_width: int,
        conv_bias: bool,
        activation: str,
        dt_limits: Sequence[float] | None,
        eps: float,
    ) -> None:
        if activation not in ("silu", "swish"):
            raise ConfigError(f"Mamba-2 with the activation {activation} is not supported")
        self._shard = shard = source.shard
        heads, groups = shard.split(num_heads), shard.split(num_groups)
        channels = concatenated(heads * head_size, groups * state_size, groups * state_size)
        inputs = heads * head_size, channels, heads  # z, xBC and dt
        self._input_sizes = list(map(local_size, inputs))
        self.input_size, self.output_size = concatenated(*inputs), num_heads * head_size
        self._conv = CausalConv(source / "conv1d", channels, conv_width, conv_bias)
        in_float32 = replace(source, dtype=torch.float32)
        a_log, dt_bias, d = (in_float32.tensor(name, heads) for name in ("A_log", "dt_bias", "D"))
        min_dt, max_dt = dt_limits or (0.0, torch.inf)
        self._weights = ScanWeights(a_log, dt_bias, d, (min_dt, max_dt))
        self._norm = Norm(source.tensor("norm.weight", heads * head_size), eps)
        self._num_groups, self._first_group = num_groups, local_range(groups).start
        self._group_size = self.output_size // num_groups
        self._shape = scan_shape(
            local_size(groups), local_size(heads), state_size, head_size, max_decode_len=1
        )
        self._dtype, self._batch_invariant = source.dtype, source.config.batch_invariant

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        self._shape = self._shape._replace(max_decode_len=max_decode_len)
        return [*self._conv.plan_state(max_decode_len), *checkpoints_and_rings(self._shape, self._dtype)]

    def bind_state(self, parts: Sequence[Paged]) -> None:
        self._conv.bind_state(parts[:1])
        self._pages = StatePages(*parts[1:])

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        assert batch.recurrent
        z, xbc, dt = projected.split_with_sizes(self._input_sizes, dim=1)
        xbc = self._conv(xbc, batch, activate=True)
        y = ops.selective_scan(
            xbc, dt, self._weights, self._shape, self._pages, batch.recurrent, self._batch_invariant
        )
        if self._shard.tp_size > self._num_groups:
            return self._gated_norm_across_ranks(y, z)
        return ops.gated_group_norm(y, z, self._norm, self._group_size)

    def _gated_norm_across_ranks(self, y: Tensor, z: Tensor) -> Tensor:
        """This rank has only a part of its group, so the ranks add up their sums of squares."""
        gated = y * torch.nn.functional.silu(z.float())
        sums = gated.new_zeros(len(y), self._num_groups)
        sums[:, self._first_group] = gated.square().sum(1)
        mean_square = all_reduce(sums, self._shard)[:, self._first_group, None] / self._group_size
        return (gated * (mean_square + self._norm.eps).rsqrt() * self._norm.weight).to(y.dtype)
