"""gpt-oss's MXFP4: stacked experts in 4-bit floats, with a power-of-two scale for each 32 inputs."""

import torch

from paceline.weights.quantization.base import Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

GROUP = 32


class Mxfp4(Format):
    dummy_quantizer = OnlineQuantizer("int4", GROUP, only_experts=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        layer = layer.with_separator("_")  # the tensors are `down_proj_blocks`, not `down_proj.blocks`
        if "blocks" not in layer:
            return None
        *rows, columns = layer.sharded_shape
        codes = layer.stored("blocks", *rows, columns // GROUP, GROUP // 2, dtypes=(torch.uint8,))
        exponents = layer.stored("scales", *shape[:-1], shape[-1] // GROUP, dtypes=(torch.uint8,))
        scales = (exponents.short() << 7).view(torch.bfloat16)  # E8M0 is bfloat16's exponent field
        return Quantized("fp4", codes.flatten(-2), scales, GROUP)
