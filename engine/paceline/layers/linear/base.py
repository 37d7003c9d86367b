"""How a linear layer is called, whichever method holds its weights."""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

from paceline_kernels.activation import Activation, gated_activation_reference
from paceline_kernels.norm import Norm


class Linear(Protocol):
    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(product of norm(x)), or `residual` with that product added in place."""


class Unfused(ABC):
    """A method whose product is put together from parts, so that no kernel can finish it."""

    @abstractmethod
    def product(self, x: Tensor, norm: Norm | None) -> Tensor: ...

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = self.product(x, norm)
        y = gated_activation_reference(y, activation) if activation else y
        return y if residual is None else residual.add_(y)
