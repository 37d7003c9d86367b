"""The depthwise causal convolution of LFM2 and the Mambas. Its state is its last few inputs."""

from collections.abc import Sequence

from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.recurrent.base import RecurrentLayer, StatePart
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.recurrent.conv import conv_pages
from paceline_kernels.recurrent.state import Paged


class CausalConv(RecurrentLayer):
    def __init__(self, source: Source, channels: Dim, width: int, bias: bool) -> None:
        self._weight = source.tensor("weight", channels, 1, width).squeeze(1)
        self._bias = source.tensor("bias", channels) if bias else None

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        channels, width = self._weight.shape
        return [StatePart(*conv_pages(channels, width, max_decode_len), self._weight.dtype)]

    def bind_state(self, parts: Sequence[Paged]) -> None:
        (self._pages,) = parts

    def __call__(
        self, x: Tensor, batch: Batch, gates: tuple[Tensor, Tensor] | None = None, activate: bool = False
    ) -> Tensor:
        """`gates` multiply the input and the output. With `activate`, SiLU follows."""
        assert batch.recurrent
        return ops.causal_conv(
            x, self._weight, self._bias, self._pages, batch.recurrent, gates=gates, activate=activate
        )
