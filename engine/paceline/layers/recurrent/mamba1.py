"""The first Mamba, the state space layer of Mamba, FalconMamba and Jamba, between its outer projections."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear, load_row_parallel_linear
from paceline.layers.recurrent.base import RecurrentLayer, StatePart
from paceline.layers.recurrent.conv import CausalConv
from paceline.weights.shards import concatenated
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.mamba1 import PAGE_CHANNELS, Mamba1Weights, mamba1_pages
from paceline_kernels.recurrent.state import Paged


class Mamba1(RecurrentLayer):
    """A causal convolution, the projections that make dt, B and C, and the gated selective scan.

    Tensor parallelism splits the channels.
    """

    def __init__(
        self,
        source: Source,
        *,
        channels: int,
        state_size: int,
        dt_rank: int,
        conv_width: int,
        conv_bias: bool,
        activation: str,
        norms: Sequence[Norm] = (),
    ) -> None:
        """`norms` are those of dt, B and C, in a family that has them."""
        if activation not in ("silu", "swish"):
            raise ConfigError(f"Mamba with the activation {activation} is not supported")
        if state_size > PAGE_CHANNELS:
            raise ConfigError(
                f"Mamba with a state size of {state_size} is not supported; the most is {PAGE_CHANNELS}"
            )
        own = source.shard.split(channels)
        self.input_size, self.output_size = concatenated(own, own), channels  # x and z; y
        self._conv = CausalConv(source / "conv1d", own, conv_width, conv_bias)
        self._sizes, self._norms = [dt_rank, state_size, state_size], norms
        # These two are small, and an error in them lasts in the state, so --quantization leaves them alone.
        unquantized = source.without_online_quantization()
        self._x_proj = load_row_parallel_linear(unquantized, "x_proj", channels, sum(self._sizes))
        self._dt_proj = load_linear(unquantized, dt_rank, {"dt_proj": own})
        in_float32 = replace(source, dtype=torch.float32)
        self._weights = Mamba1Weights(
            a_log=source.fill(in_float32.empty(state_size, own).T, "A_log", own, state_size).T,
            dt_bias=in_float32.tensor("dt_proj.bias", own),
            d=in_float32.tensor("D", own),
        )

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        state_size, channels = self._weights.a_log.shape
        scan = StatePart(*mamba1_pages(channels, state_size, max_decode_len), torch.float32)
        return [*self._conv.plan_state(max_decode_len), scan]

    def bind_state(self, parts: Sequence[Paged]) -> None:
        self._conv.bind_state(parts[:1])
        self._pages = parts[1]

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        assert batch.recurrent
        x, z = projected.chunk(2, dim=1)
        x = self._conv(x, batch, activate=True)
        dt, b, c = self._x_proj(x).split_with_sizes(self._sizes, dim=1)
        dt_norm = None
        if self._norms:
            dt_norm, b_norm, c_norm = self._norms
            b, c = ops.rms_norm(b.contiguous(), b_norm), ops.rms_norm(c.contiguous(), c_norm)
        dt = self._dt_proj(dt.clone(memory_format=torch.contiguous_format), dt_norm)
        return ops.mamba1_scan(x, z, dt, b, c, self._weights, self._pages, batch.recurrent)
