"""The dense MLP: gated (SwiGLU or GeGLU), or with a squared ReLU."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.linear.base import Linear
from paceline.layers.linear.loading import load_gate_up_linear, load_row_parallel_linear
from paceline.weights.source import Source
from paceline_kernels.activation import Activation
from paceline_kernels.norm import Norm


class FeedForward(Protocol):
    """The second half of a decoder block: an MLP or an MoE layer."""

    def __call__(self, x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor:
        """Apply the layer to `norm(x)`. With a `residual`, add the result to it in place, and return it."""


@dataclass(frozen=True)
class MLP:
    gate_up_proj: Linear  # only the up projection, if the activation is not a gated one
    down_proj: Linear
    activation: Activation

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, norm=norm, activation=self.activation), residual=residual)


def load_mlp(source: Source, hidden: int, inner: int, activation: str, bias: bool = False) -> MLP:
    """Load `gate_proj`, `up_proj` and `down_proj`.

    `inner` is the config's intermediate size, and `activation` the name that transformers uses.
    """
    return MLP(
        load_gate_up_linear(source, hidden, inner, bias),
        load_row_parallel_linear(source, "down_proj", inner, hidden, bias),
        get_activation(activation),
    )
