"""Load linear layers that a checkpoint stores in an unusual layout: already fused, or transposed."""

from typing import Any

import torch
from torch import Tensor

from paceline.layers.linear.base import Linear
from paceline.layers.linear.loading import make_linear
from paceline.layers.linear.lora import with_lora
from paceline.weights.lora import LoRATarget
from paceline.weights.quantization.matrices import interleave_rows, join_quantized
from paceline.weights.shards import Dim, concatenated, full_size, local_size, shard_tensor
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Weight


def load_stored_fused_linear(
    source: Source, name: str, inputs: int, outputs: Dim, row_order: Tensor | None = None
) -> Linear:
    """Load a column-parallel matrix that is stored fused, such as `qkv_proj`.

    `row_order` permutes this rank's rows.
    """
    weight = source.matrix(name, outputs, inputs)
    if row_order is not None:
        weight = source.derive(_take_rows, weight, row_order)
    return with_lora(source, make_linear(source, weight), _lora_target(name, inputs, outputs, row_order))


def load_stored_gate_up_linear(
    source: Source, name: str, inputs: int, intermediate_size: int, bias: bool = False
) -> Linear:
    """Load a column-parallel matrix that stores all its gate rows before its up rows, and interleave them."""
    intermediate = source.shard.split(intermediate_size)
    outputs, half = concatenated(intermediate, intermediate), local_size(intermediate)
    weight: Weight
    if quantized := source.quantized(name, outputs, inputs):
        weight = source.derive(join_quantized, [quantized[:half], quantized[half:]], interleave_rows)
    else:
        weight = source.gate_up_tensor(f"{name}.weight", outputs, inputs)
    row_order = interleave_rows(list(torch.arange(2 * half).chunk(2)))
    biases = source.derive(_take_rows, source.tensor(f"{name}.bias", outputs), row_order) if bias else None
    return with_lora(
        source, make_linear(source, weight, biases), _lora_target(name, inputs, outputs, row_order)
    )


def load_conv1d_linear(source: Source, name: str, inputs: int, outputs: int) -> Linear:
    """Load transformers' `Conv1D`: a linear layer with a bias, stored transposed unless it is quantised."""
    quantized = source.quantized(name, outputs, inputs)
    weight = quantized or source.fill(source.empty(outputs, inputs).T, f"{name}.weight").T
    layer = make_linear(source, weight, source.tensor(f"{name}.bias", outputs))
    return with_lora(source, layer, LoRATarget(name, (outputs, inputs)))


def _take_rows(values: Any, order: Tensor) -> Any:
    return values[order]


def _lora_target(name: str, inputs: int, outputs: Dim, row_order: Tensor | None) -> LoRATarget:
    rows = shard_tensor(torch.arange(full_size(outputs)), [outputs])
    return LoRATarget(name, (full_size(outputs), inputs), rows=rows if row_order is None else rows[row_order])
