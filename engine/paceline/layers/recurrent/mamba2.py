"""Mamba-2, the state space layer of Granite 4 and Nemotron-H, between its projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.norm import load_rms_norm
from paceline.layers.recurrent.base import RecurrentLayer, StatePart, checkpoints_and_rings
from paceline.layers.recurrent.conv import CausalConv
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.recurrent.mamba2 import ScanWeights, scan_shape
from paceline_kernels.recurrent.state import Paged, StatePages


class Mamba2(RecurrentLayer):
    """A causal convolution, the selective scan, and a gated RMSNorm over each group of heads."""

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
        self.output_size = num_heads * head_size
        channels = self.output_size + 2 * num_groups * state_size
        self._input_sizes = self.output_size, channels, num_heads  # z, xBC and dt
        self.input_size = sum(self._input_sizes)
        self._conv = CausalConv(source / "conv1d", channels, conv_width, conv_bias)
        a_log, dt_bias, d = (
            source.fill(source.empty(num_heads).float(), name) for name in ("A_log", "dt_bias", "D")
        )
        min_dt, max_dt = dt_limits or (0.0, torch.inf)
        self._weights = ScanWeights(a_log, dt_bias, d, (min_dt, max_dt))
        self._norm = load_rms_norm(source / "norm", self.output_size, eps)
        self._group_size = self.output_size // num_groups
        self._shape = scan_shape(num_groups, num_heads, state_size, head_size, max_decode_len=1)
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
        return ops.gated_group_norm(y, z, self._norm, self._group_size)
