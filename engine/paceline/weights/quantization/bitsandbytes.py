"""bitsandbytes' NF4: blocks run through the flattened matrix, and their scales may be quantised in turn."""

import json
import math
from typing import Any

import torch

from paceline.config import ConfigError
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import NF4, Quantized

STATE = "quant_state.bitsandbytes__nf4"


class Nf4(Format):
    imitation = Rounding("int4", 64)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.setting("load_in_8bit", False, False)
        self.setting("bnb_4bit_quant_type", "fp4", "nf4")

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        about, (outputs, inputs) = layer / "weight", shape
        if STATE not in about:
            return None
        try:
            state = json.loads(bytes(about.stored(STATE).tolist()))
            block, stored_shape = int(state["blocksize"]), tuple(state["shape"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{about.prefix}{STATE} cannot be read: {error!r}") from error
        pairs, group = layer.stored("weight").view(torch.uint8), math.gcd(block, inputs)
        if stored_shape != shape or 2 * pairs.numel() != outputs * inputs:
            raise layer.checkpoint.misshapen(f"{layer.prefix}weight", stored_shape, shape)
        if group < 16 or not about.stored("quant_map", 16).cpu().float().allclose(torch.tensor(NF4)):
            raise ConfigError(f"{layer.prefix}weight needs NF4's levels and a multiple of 16 inputs")

        scales = about.stored("absmax", -(-outputs * inputs // block))
        if outer := state.get("nested_blocksize"):
            factors = about.stored("nested_absmax", -(-len(scales) // outer)).repeat_interleave(outer)
            levels = about.stored("nested_quant_map", 256)[scales.long()]
            scales = levels * factors[: len(scales)] + state["nested_offset"]
        scales = scales.repeat_interleave(block // group)[: outputs * inputs // group]
        codes = pairs >> 4 | pairs << 4  # it puts the even input higher
        return Quantized("nf4", codes.view(outputs, -1), scales.view(outputs, -1), group)
