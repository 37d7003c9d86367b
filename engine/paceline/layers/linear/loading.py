"""The one linear layer. A model says what surrounds the product; the layer's method fuses what it can."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.collectives import GatheredInputs, RowParallelLinear
from paceline.layers.linear.base import Linear, Unfused
from paceline.layers.linear.cpu import PackedLinear, pack_weight, packs_weights
from paceline.layers.linear.lora import adapted
from paceline.weights.lora import Part
from paceline.weights.quantization.matrices import Reordered, alike, alternate, joined, kept
from paceline.weights.shards import Scattered, Share, held_slice, whole
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, Weight, dequantize

Join = Callable[[list[Tensor]], Tensor]  # lays the rows of several matrices out in one


@dataclass(frozen=True)
class DenseLinear:
    weight: Weight
    bias: Tensor | None
    invariant: bool

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return ops.linear(x, self.weight, self.bias, norm, activation, residual, self.invariant)


@dataclass(frozen=True)
class ReorderedLinear:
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
class SplitLinear(Unfused):
    """Layers that are quantised too differently to be one matrix."""

    parts: list[Linear]
    alternating: bool

    def product(self, x: Tensor, norm: Norm | None) -> Tensor:
        results = [part(x, norm) for part in self.parts]
        return torch.stack(results, 2).flatten(1) if self.alternating else torch.cat(results, 1)


def linear_from(
    source: Source, weight: Weight, bias: Tensor | None = None, *, expert: bool = False
) -> Linear:
    """Choose the method that holds these weights."""
    if source.rounding and source.rounding.only_experts and not expert:
        source = source.unrounded
    layer: Linear
    if packs_weights(source):
        layer = PackedLinear(pack_weight(source, weight), bias)
    else:
        layer = DenseLinear(held(source, weight), bias, source.config.batch_invariant)
    layer = ReorderedLinear(weight.order, layer) if isinstance(weight, Reordered) else layer
    return GatheredInputs(layer, source.shard) if isinstance(weight, Scattered) else layer


def held(source: Source, weight: Weight) -> Weight:
    """Quantising each weight as it arrives keeps no more than one in 16 bits."""
    if source.rounding and isinstance(weight, Tensor):
        source.checkpoint.wait()
        weight = source.rounding(weight)
    if isinstance(weight, Quantized) and weight.codes.shape[-1] % 16:  # the kernels read whole 16 bytes
        return dequantize(weight, source.dtype).contiguous()
    return kept(weight)


def load_linear(source: Source, inputs: int, outputs: dict[str, int], bias: bool = False) -> Linear:
    """One layer from several of the checkpoint's, whose outputs lie side by side."""
    places, start = {}, 0
    for name, size in outputs.items():
        places[name] = slice(start, start := start + int(size))
    return _load(source, inputs, outputs, places, bias)


def load_gated_linear(source: Source, inputs: int, outputs: int, bias: bool) -> Linear:
    """A layer to call with an activation. Its gate and up rows alternate."""
    places = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return _load(source, inputs, dict.fromkeys(places, outputs), places, bias)


def _load(source: Source, inputs: int, sizes: dict[str, int], places: dict[str, slice], bias: bool) -> Linear:
    """Where ranks share out the inputs, their results are summed, and only the first adds the bias."""
    summed = isinstance(inputs, Share)
    if bias and summed and source.shard.rank:
        source.skip(*(f"{name}.bias" for name in sizes))
        bias = False
    parts = (
        Part(name, (whole(size), whole(inputs)), places[name], held_slice(size), held_slice(inputs))
        for name, size in sizes.items()
    )
    layer = adapted(source, _read(source, inputs, sizes, places, bias), *parts)
    return RowParallelLinear(layer, source.shard) if summed else layer


def _read(
    source: Source, inputs: int, sizes: dict[str, int], places: dict[str, slice], has_bias: bool
) -> Linear:
    if source.checkpoint.format:
        parts = [source.matrix(name, size, inputs) for name, size in sizes.items()]
        biases = [source.tensor(f"{name}.bias", size) for name, size in sizes.items() if has_bias]
        source.checkpoint.wait()
        return linear_from_parts(
            source, parts, biases, alternating=any(rows.step for rows in places.values())
        )
    outputs = sum(map(int, sizes.values()))
    weight, bias = source.empty(outputs, inputs), source.empty(outputs) if has_bias else None
    for name, rows in places.items():
        source.fill(weight[rows], f"{name}.weight", sizes[name], inputs)
        if bias is not None:
            source.fill(bias[rows], f"{name}.bias", sizes[name])
    return linear_from(source, weight, bias)


def linear_from_parts(source: Source, parts: list[Weight], biases: list[Tensor], alternating: bool) -> Linear:
    if len(parts) == 1:
        return linear_from(source, parts[0], *biases)
    if not alike(parts):
        layers = [linear_from(source, part, *biases[index : index + 1]) for index, part in enumerate(parts)]
        return SplitLinear(layers, alternating)
    join: Join = alternate if alternating else torch.cat
    return linear_from(source, joined(parts, join), join(biases) if biases else None)
