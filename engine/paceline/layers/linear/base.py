"""How every linear layer is called.

A model passes in the operations around the GEMM: the RMSNorm before it, and the gated activation or the
residual after it. The layer fuses what it can, so no model names a fused kernel.
"""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

from paceline_kernels.activation import Activation, activation_reference
from paceline_kernels.norm import Norm


class Linear(Protocol):
    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Compute `y = norm(x) @ weight.T + bias`.

        With an `activation`, the columns of `y` are gate and up values in turn, and the result is
        `activation(gate) * up`. With a `residual`, `y` is added to it in place, and it is returned.
        """


class UnfusedLinear(ABC):
    """A layer whose output is assembled from several results, so the activation or residual runs apart."""

    @abstractmethod
    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        """Compute `norm(x) @ weight.T + bias`."""

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = self.project(x, norm)
        if activation:
            y = activation_reference(y, activation)
        return y if residual is None else residual.add_(y)
