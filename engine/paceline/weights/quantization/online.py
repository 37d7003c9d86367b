"""Online quantisation: --quantization rounds a plain checkpoint's matrices as they load."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from paceline.weights.quantization.matrices import join_quantized, rows_per_chunk
from paceline_kernels.quant.layout import Weight, quantize

SMALLEST_GROUP = 32


@dataclass(frozen=True)
class OnlineQuantizer:
    """Rounds each weight to the nearest level, with no calibration."""

    levels: Literal["fp8", "int8", "int4"]
    group: int | None = None  # the most inputs that share a scale. None gives each output one scale
    quantize_activations: bool = False  # whether a GEMM may quantise its input too (W8A8)
    only_experts: bool = False

    def __call__(self, values: Tensor) -> Weight:
        """Quantise a matrix or a stack of them, unless its rows would not be a multiple of 16 bytes."""
        inputs = values.shape[-1]
        if inputs % (32 if self.levels == "int4" else 16):  # the GPU's kernels read 16 bytes at a time
            return values
        group = self.group
        while group and group > SMALLEST_GROUP and inputs % group:
            group //= 2
        chunks = values.flatten(0, -2).split(rows_per_chunk(values))
        rows = join_quantized([quantize(chunk, self.levels, group) for chunk in chunks], torch.cat)
        weight = rows.map(lambda tensor: tensor.unflatten(0, values.shape[:-1]))
        return replace(weight, quantize_activations=self.quantize_activations)


ONLINE_QUANTIZERS = {  # by the value of --quantization
    "fp8": OnlineQuantizer("fp8", quantize_activations=True),
    "int8": OnlineQuantizer("int8", quantize_activations=True),
    "int4": OnlineQuantizer("int4", group=128),
}
