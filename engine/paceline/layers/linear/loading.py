"""Build linear layers from a checkpoint, choosing the implementation that suits the weights and device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.linear.base import Linear
from paceline.layers.linear.cpu import CpuLinear, pack_for_cpu, uses_cpu_kernels
from paceline.layers.linear.gemm import ActOrderLinear, MixedFormatLinear, make_gemm_linear
from paceline.layers.linear.lora import with_lora
from paceline.layers.linear.tensor_parallel import AllGatherInputLinear, RowParallelLinear
from paceline.weights.lora import LoRATarget
from paceline.weights.quantization.matrices import (
    ActOrderWeight,
    Join,
    have_same_layout,
    interleave_rows,
    join_weights,
)
from paceline.weights.quantization.sharding import ShardedActOrderWeight
from paceline.weights.shards import Dim, full_size, local_indices, local_size, local_slice
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Weight


@dataclass(frozen=True)
class LinearSpec:
    """The checkpoint's projections that make up one linear layer, and how they are fused and sharded."""

    inputs: Dim
    outputs: Mapping[str, Dim]  # of each projection, by name
    has_bias: bool
    interleaved: bool = False  # the projections' rows alternate, and do not follow one another
    reduce_results: bool = False  # each rank's result is a partial sum, so the layer ends with an all-reduce

    def output_slices(self) -> dict[str, slice]:
        """Return where each projection's rows lie in this rank's fused matrix."""
        if self.interleaved:
            return {name: slice(index, None, len(self.outputs)) for index, name in enumerate(self.outputs)}
        slices, start = {}, 0
        for name, dim in self.outputs.items():
            slices[name] = slice(start, start + local_size(dim))
            start += local_size(dim)
        return slices


def load_linear(
    source: Source, inputs: int, outputs: Mapping[str, Dim], bias: bool = False, *, interleaved: bool = False
) -> Linear:
    """Load one layer from the named projections, such as q, k and v, with their outputs side by side.

    The layer is column-parallel if the `outputs` come from `source.shard.split`. With `interleaved`, the
    projections' rows alternate, as in `load_gate_up_linear`.
    """
    return _load(source, LinearSpec(inputs, outputs, bias, interleaved))


def load_row_parallel_linear(
    source: Source, name: str, inputs: int, outputs: int, bias: bool = False
) -> Linear:
    """Load a projection whose inputs the tensor-parallel ranks split, such as `o_proj` or `down_proj`."""
    shard = source.shard
    if bias and shard.tp_rank > 0:  # the all-reduce would add it once for every rank
        source.skip(f"{name}.bias")
        bias = False
    spec = LinearSpec(shard.split(inputs), {name: outputs}, bias, reduce_results=shard.tp_group is not None)
    return _load(source, spec)


def load_gate_up_linear(
    source: Source, inputs: int, outputs: int, bias: bool, names: tuple[str, str] = ("gate_proj", "up_proj")
) -> Linear:
    """Load the gate and up projections as one column-parallel layer, to be called with an activation.

    Their rows alternate, so that any tile of the GEMM holds whole pairs and can apply the activation.
    """
    rows = source.shard.split(outputs)
    return _load(source, LinearSpec(inputs, dict.fromkeys(names, rows), bias, interleaved=True))


def make_linear(
    source: Source, weight: Weight, bias: Tensor | None = None, *, is_expert: bool = False
) -> Linear:
    """Build a layer around a weight that has been loaded, or is still arriving."""
    if source.online_quantizer and source.online_quantizer.only_experts and not is_expert:
        source = source.without_online_quantization()
    layer: Linear
    if uses_cpu_kernels(source):
        layer = CpuLinear(pack_for_cpu(source, weight), bias)
    else:
        layer = make_gemm_linear(source, weight, bias)
    if isinstance(weight, ActOrderWeight):
        layer = ActOrderLinear(weight.order, layer)
    if isinstance(weight, ShardedActOrderWeight):
        layer = AllGatherInputLinear(layer, source.shard)
    return layer


def make_fused_linear(
    source: Source, weights: list[Weight], biases: list[Tensor], interleaved: bool
) -> Linear:
    """Build one layer from several loaded weights. `biases` is empty, or has one for each."""
    if len(weights) == 1:
        return make_linear(source, weights[0], *biases)
    if not have_same_layout(weights):
        layers = [
            make_linear(source, weight, biases[index] if biases else None)
            for index, weight in enumerate(weights)
        ]
        return MixedFormatLinear(layers, interleaved)
    join: Join = interleave_rows if interleaved else torch.cat
    bias = source.derive(join, biases) if biases else None
    return make_linear(source, source.derive(join_weights, weights, join), bias)


def _load(source: Source, spec: LinearSpec) -> Linear:
    layer = _load_quantized(source, spec) if source.checkpoint.format else _load_unquantized(source, spec)
    targets = [
        LoRATarget(
            name,
            shape=(full_size(spec.outputs[name]), full_size(spec.inputs)),
            place=place,
            rows=local_indices(spec.outputs[name]),
            columns=local_slice(spec.inputs),
        )
        for name, place in spec.output_slices().items()
    ]
    layer = with_lora(source, layer, *targets)
    return RowParallelLinear(layer, source.shard) if spec.reduce_results else layer


def _load_quantized(source: Source, spec: LinearSpec) -> Linear:
    """Unpack each projection, and then fuse them. Any one of them may be stored unquantised."""
    weights = [source.matrix(name, rows, spec.inputs) for name, rows in spec.outputs.items()]
    biases = [source.tensor(f"{name}.bias", rows) for name, rows in spec.outputs.items() if spec.has_bias]
    return make_fused_linear(source, weights, biases, spec.interleaved)


def _load_unquantized(source: Source, spec: LinearSpec) -> Linear:
    """Copy each projection straight into its rows of the fused matrix, in the background."""
    outputs = sum(map(local_size, spec.outputs.values()))
    weight = source.empty(outputs, spec.inputs)
    bias = source.empty(outputs) if spec.has_bias else None
    for name, rows in spec.output_slices().items():
        source.fill(weight[rows], f"{name}.weight", spec.outputs[name], spec.inputs)
        if bias is not None:
            source.fill(bias[rows], f"{name}.bias", spec.outputs[name])
    return make_linear(source, weight, bias)
