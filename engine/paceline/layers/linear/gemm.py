"""Linear layers on the GEMM kernels, which dequantise a quantised weight as they read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.linear.base import Linear, UnfusedLinear
from paceline.weights.quantization.matrices import copy_to_own_memory
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, Weight, dequantize


@dataclass(frozen=True)
class GemmLinear:
    """The usual layer: one GEMM by one matrix."""

    weight: Weight
    bias: Tensor | None
    batch_invariant: bool

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return ops.linear(x, self.weight, self.bias, norm, activation, residual, self.batch_invariant)


@dataclass(frozen=True)
class ActOrderLinear:
    """Permutes its input to match an act-order matrix, whose columns were sorted at load."""

    order: Tensor
    layer: Linear

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = ops.rms_norm(x, norm) if norm else x
        return self.layer(x.index_select(1, self.order), None, activation, residual)


@dataclass(frozen=True)
class MixedFormatLinear(UnfusedLinear):
    """Projections that are quantised too differently to be fused into one matrix. Each has its own GEMM."""

    layers: list[Linear]
    interleaved: bool  # whether their outputs alternate, as gate and up do, or lie side by side

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        outputs = [layer(x, norm) for layer in self.layers]
        return torch.stack(outputs, 2).flatten(1) if self.interleaved else torch.cat(outputs, 1)


def prepare_for_gemm(source: Source, weight: Weight) -> Weight:
    """Return a loaded weight in the form that the GEMM kernels take, quantised if --quantization says so."""
    if source.online_quantizer and isinstance(weight, Tensor):
        # Waiting for each weight in turn means that no more than one is ever held in 16 bits.
        source.checkpoint.wait()
        weight = source.online_quantizer(weight)
    if isinstance(weight, Quantized) and weight.codes.shape[-1] % 16:  # the kernels read 16 bytes at a time
        return dequantize(weight, source.dtype).contiguous()
    return copy_to_own_memory(weight)
