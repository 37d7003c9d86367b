"""Linear layers on the GEMM kernels, which dequantise a quantised weight as they read it."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from paceline.layers.linear.base import Linear, UnfusedLinear
from paceline.weights.load_plan import leaves, map_leaves
from paceline.weights.placement import pinned_copy
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.gemm.mixed import repacked_linear
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, Weight, dequantize
from paceline_kernels.quant.repack import Repacked, repack, should_repack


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
class OffloadedLinear:
    """A layer whose weight lies in pinned host memory, and is copied to the GPU for each call.

    A GEMM reads its weight once for every tile of tokens. The copy crosses the bus only once.
    """

    layer: GemmLinear

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        weight = map_leaves(lambda part: part.to(x.device, non_blocking=True), self.layer.weight, Tensor)
        return replace(self.layer, weight=weight)(x, norm, activation, residual)


@dataclass(frozen=True)
class RepackedLinear:
    """A 4-bit matrix on Hopper's mixed-input GEMM."""

    weight: Repacked
    bias: Tensor | None
    batch_invariant: bool

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return repacked_linear(x, self.weight, self.bias, norm, activation, residual, self.batch_invariant)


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


def make_gemm_linear(source: Source, weight: Weight, bias: Tensor | None) -> Linear:
    prepared = prepare_for_gemm(source, weight)
    if isinstance(prepared, Repacked):
        return RepackedLinear(prepared, bias, source.config.batch_invariant)
    is_on_host = source.device.type == "cuda" and leaves(prepared, Tensor)[0].is_cpu
    layer = GemmLinear(prepared, bias, source.config.batch_invariant)
    return OffloadedLinear(layer) if is_on_host else layer


def prepare_for_gemm(source: Source, weight: Weight) -> Weight | Repacked:
    """Return a loaded weight in the form that the GEMM kernels take, and in the memory where it is to stay.

    It is quantised if --quantization says so, and on the host if --cpu-offload-gb does.
    """
    placement = source.placement
    prepared: Weight | Repacked = weight
    if source.online_quantizer or isinstance(weight, Quantized) or placement.is_misplaced(weight):
        # This waits for each weight in turn, so no more than one is ever held in 16 bits.
        may_repack = source.device.type == "cuda" and not source.config.cpu_offload_gb
        convert = partial(
            _convert, quantizer=source.online_quantizer, dtype=source.dtype, may_repack=may_repack
        )
        prepared = source.derive(convert, weight, move=placement.own_copy)
    # Routers are small, and an LM head may share its matrix with the embedding.
    if source.quantizable and placement.claim_offload(prepared):
        # A step reads only some experts of a stack, so their kernels read them where they lie.
        to_host = partial(pinned_copy, seen_as_cuda=len(weight.shape) > 2)
        prepared = source.derive(lambda same: same, prepared, move=to_host)
    return prepared


def _convert(
    weight: Weight, quantizer: OnlineQuantizer | None, dtype: torch.dtype, may_repack: bool
) -> Weight | Repacked:
    if quantizer and isinstance(weight, Tensor):
        weight = quantizer(weight)
    if isinstance(weight, Quantized) and weight.codes.shape[-1] % 16:  # the kernels read 16 bytes at a time
        return dequantize(weight, dtype)
    if may_repack and isinstance(weight, Quantized) and should_repack(weight, dtype):
        return repack(weight, dtype)
    return weight
