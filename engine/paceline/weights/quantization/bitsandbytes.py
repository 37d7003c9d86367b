"""bitsandbytes' NF4. Its blocks run through the flattened matrix, and their scales may be quantised too."""

import json
import math
from typing import Any

import torch

from paceline.config import ConfigError
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source
from paceline_kernels.quant.layout import NF4, Quantized

QUANT_STATE = "quant_state.bitsandbytes__nf4"  # JSON, stored as a tensor of bytes


class Nf4(Format):
    dummy_quantizer = OnlineQuantizer("int4", group=64)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.checked_setting("load_in_8bit", default=False, allowed=(False,))
        self.checked_setting("bnb_4bit_quant_type", default="fp4", allowed=("nf4",))

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        metadata = layer / "weight"
        if QUANT_STATE not in metadata:
            return None
        try:
            state = json.loads(bytes(metadata.stored(QUANT_STATE).tolist()))
            block_size, stored_shape = int(state["blocksize"]), tuple(state["shape"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{metadata.prefix}{QUANT_STATE} cannot be read: {error!r}") from error
        outputs, inputs = shape
        packed = layer.stored("weight").view(torch.uint8)
        if stored_shape != shape or 2 * packed.numel() != outputs * inputs:
            raise layer.checkpoint.shape_error(f"{layer.prefix}weight", stored_shape, shape)
        group = math.gcd(block_size, inputs)  # a block may straddle two rows, but a group may not
        if group < 16 or not metadata.stored("quant_map", 16).cpu().float().allclose(torch.tensor(NF4)):
            raise ConfigError(f"{layer.prefix}weight needs NF4's levels and a multiple of 16 inputs")

        scales = metadata.stored("absmax", -(-outputs * inputs // block_size))
        if nested_size := state.get("nested_blocksize"):  # double quantisation
            nested_scales = metadata.stored("nested_absmax", -(-len(scales) // nested_size))
            levels = metadata.stored("nested_quant_map", 256)[scales.long()]
            scales = levels * nested_scales.repeat_interleave(nested_size)[: len(scales)]
            scales = scales + state["nested_offset"]
        scales = scales.repeat_interleave(block_size // group)[: outputs * inputs // group]
        codes = packed >> 4 | packed << 4  # bitsandbytes puts the even input in the upper half of a byte
        return Quantized("nf4", codes.view(outputs, -1), scales.view(outputs, -1), group)
