"""compressed-tensors, which llm-compressor writes: FP8, INT8, and integers packed into words."""

import re
from dataclasses import replace
from typing import Any

import torch

from paceline.config import ConfigError
from paceline.weights.quantization.base import (
    BLOCKS,
    GROUPS,
    Format,
    column_order,
    from_unsigned,
    scaled_bytes,
    unpack_words,
)
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

CONTAINERS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


class CompressedTensors(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.setting("format", None, *CONTAINERS)
        self.setting("transform_config", None, None, {})
        self.setting("format", "dense", "dense", within=settings.get("sparsity_config") or {})
        self.schemes = [
            scheme for scheme in (settings.get("config_groups") or {}).values() if scheme.get("weights")
        ]
        if not self.schemes:
            raise ConfigError("compressed-tensors with no weights in its config_groups is not supported")
        for scheme in self.schemes:
            weights, inputs = scheme["weights"], scheme.get("input_activations")
            self.setting("format", None, None, *CONTAINERS, within=scheme)
            floats = self.setting("type", "int", "int", "float", within=weights) == "float"
            bits = self.setting("num_bits", 8, *((8,) if floats else (4, 8)), within=weights)
            strategy = self.setting("strategy", None, "tensor", "channel", "group", "block", within=weights)
            group = self.setting("group_size", None, *GROUPS, within=weights) if strategy == "group" else None
            if strategy == "block":
                _, group = self.setting("block_structure", None, *BLOCKS, within=weights)
            rounds_inputs = bool(inputs) and self.setting("num_bits", 8, 8, within=inputs) == bits
            self.imitation = Rounding(
                "fp8" if floats else "int4" if bits == 4 else "int8", group, rounds_inputs
            )

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "weight_scale" not in layer:
            return None
        (outputs, inputs), scheme = shape, self._scheme(layer.prefix[:-1])
        weights, bits = scheme["weights"], scheme["weights"].get("num_bits", 8)
        rows, group = {
            "tensor": shape,
            "channel": (1, inputs),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }[weights["strategy"]]
        group, symmetric = min(group, inputs), weights.get("symmetric", True)
        groups, rounds_inputs = -(-inputs // group), bits == 8 and bool(scheme.get("input_activations"))
        layer.skip("weight_shape", "input_scale", "input_zero_point", *["weight_zero_point"] * symmetric)
        if "weight_packed" not in layer:
            weight = scaled_bytes(layer, "weight_scale", shape, (rows, group), rounds_inputs)
            if symmetric:
                return weight
            zeros = layer.stored("weight_zero_point", *((outputs, groups) if rows == 1 else (1,)))
            return replace(weight, offsets=-zeros.float() * weight.scales.float(), rounds_inputs=False)

        order = column_order(layer, "weight_g_idx", inputs, group)
        whole_rows = order is not None or inputs * bits % 32
        width = -(-inputs * bits // 32) if whole_rows else layer.own[1] * bits // 32
        words = layer.stored("weight_packed", layer.own[0], width, dtypes=(torch.int32,))
        scales, points = layer.stored("weight_scale", outputs, groups), None
        if not symmetric:  # packed along the outputs
            packed = layer.stored(
                "weight_zero_point", -(-outputs * bits // 32), groups, dtypes=(torch.int32,)
            )
            points = unpack_words(packed.T, bits).T[:outputs]
        return from_unsigned(unpack_words(words, bits)[:, :inputs], bits, scales, group, points, order)

    def _scheme(self, name: str) -> dict[str, Any]:
        """A layer's own name outranks a pattern, and a pattern outranks its class."""
        if len(self.schemes) == 1:
            return self.schemes[0]
        for matches in (
            lambda target: target == name,
            lambda target: target.startswith("re:") and re.match(target[3:], name),
            lambda target: target == "Linear",
        ):
            for scheme in self.schemes:
                if any(map(matches, scheme["targets"])):
                    return scheme
        raise ConfigError(f"{name} is quantised, but none of the config_groups targets it")
