"""NVIDIA's Model Optimizer (ModelOpt): FP8 and NVFP4, for a whole model or mixed layer by layer."""

from pathlib import Path
from typing import Any

from paceline.weights.files import read_json
from paceline.weights.quantization import nvfp4
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.unpacking import read_8_bit
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

MODELOPT_FILE = "hf_quant_config.json"
ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")


def read_modelopt_file(folder: Path) -> dict[str, Any] | None:
    """Return the `quantization_config` that older ModelOpt checkpoints keep in a file of its own, if any."""
    settings = read_json(folder / MODELOPT_FILE).get("quantization")
    return settings | {"quant_method": "modelopt"} if isinstance(settings, dict) else None


class ModelOpt(Format):
    aliases = ("modelopt_fp4", "modelopt_mixed")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
        algorithms = set()
        for scheme in settings["quantized_layers"].values() if is_mixed else [settings]:
            algorithms.add(self.checked_setting("quant_algo", allowed=ALGORITHMS, within=scheme))
            if "NVFP4" in scheme["quant_algo"]:
                self.checked_setting("group_size", default=nvfp4.GROUP, allowed=(nvfp4.GROUP,), within=scheme)
        if any("NVFP4" in algorithm for algorithm in algorithms):
            self.dummy_quantizer = OnlineQuantizer("int4", nvfp4.GROUP)
        else:
            self.dummy_quantizer = OnlineQuantizer("fp8", quantize_activations=True)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "weight_scale" not in layer:
            return None
        if "weight_scale_2" in layer:
            layer.skip("input_scale")
            return nvfp4.read_nvfp4(layer, "weight", shape, layer.stored("weight_scale_2", 1))
        per_output = layer.stored_shape("weight_scale")[:1] == shape[:1]
        block = (1, shape[1]) if per_output else shape
        return read_8_bit(layer, "weight_scale", shape, block, quantize_activations=True)
