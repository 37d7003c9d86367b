"""FP8 with a scale for each tensor or block (DeepSeek, Qwen, AutoFP8), or for each row (FBGEMM)."""

from typing import Any

from paceline.weights.quantization.base import BLOCKS, Format, scaled_bytes
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Fp8(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.setting("fmt", "e4m3", "e4m3")
        self.block = self.setting("weight_block_size", None, None, *BLOCKS)
        self.imitation = Rounding("fp8", self.block and self.block[1], rounds_inputs=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        # Both names hold the factor that restores the weights.
        name = next((name for name in ("weight_scale_inv", "weight_scale") if name in layer), None)
        return scaled_bytes(layer, name, shape, self.block or shape, rounds_inputs=True) if name else None


class FbgemmFp8(Format):
    imitation = Rounding("fp8", rounds_inputs=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "weight_scale" not in layer:
            return None
        return scaled_bytes(layer, "weight_scale", shape, (1, shape[1]), rounds_inputs=True)
