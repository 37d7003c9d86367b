"""FP8 with a scale for each tensor or block (DeepSeek, Qwen, AutoFP8), or for each output (FBGEMM)."""

from typing import Any

from paceline.weights.quantization.base import BLOCK_SHAPES, Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.unpacking import read_8_bit
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Fp8(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.checked_setting("fmt", default="e4m3", allowed=("e4m3", "float8_e4m3fn"))
        self.block = self.checked_setting("weight_block_size", allowed=(None, *BLOCK_SHAPES))
        group = self.block[1] if self.block else None
        self.dummy_quantizer = OnlineQuantizer("fp8", group, quantize_activations=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        # Despite the "inv", both names hold the factor that dequantisation multiplies by.
        for scale_name in ("weight_scale_inv", "weight_scale"):
            if scale_name in layer:
                return read_8_bit(layer, scale_name, shape, self.block or shape, quantize_activations=True)
        return None


class FbgemmFp8(Format):
    dummy_quantizer = OnlineQuantizer("fp8", quantize_activations=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "weight_scale" not in layer:
            return None
        return read_8_bit(layer, "weight_scale", shape, block=(1, shape[1]), quantize_activations=True)
