"""gpt-oss's MXFP4: stacked experts in 4-bit floats, with a power of two for each 32."""

import torch

from paceline.weights.quantization.base import Format
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Mxfp4(Format):
    imitation = Rounding("int4", 32, only_experts=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        layer, (*rows, inputs) = layer.separated_by("_"), shape
        if "blocks" not in layer:
            return None
        codes = layer.stored("blocks", *layer.own[:-1], layer.own[-1] // 32, 16, dtypes=(torch.uint8,))
        exponents = layer.stored("scales", *rows, inputs // 32, dtypes=(torch.uint8,))
        scales = (exponents.short() << 7).view(torch.bfloat16)  # which has the same exponent
        return Quantized("fp4", codes.flatten(-2), scales, 32)
