"""compressed-tensors, which llm-compressor writes: FP8, INT8, NVFP4, and 4- or 8-bit integers in int32."""

import re
from dataclasses import replace
from typing import Any

import torch

from paceline.config import ConfigError
from paceline.weights.quantization import nvfp4
from paceline.weights.quantization.base import BLOCK_SHAPES, GROUP_SIZES, Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.unpacking import from_unsigned, read_8_bit, read_act_order, unpack_int32
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

STORAGE_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
STRATEGIES = ("tensor", "channel", "group", "block")

Scheme = dict[str, Any]  # one of the `config_groups`: how its target layers are quantised


class CompressedTensors(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.checked_setting("format", allowed=STORAGE_FORMATS)
        self.checked_setting("transform_config", allowed=(None, {}))
        sparsity = settings.get("sparsity_config") or {}
        self.checked_setting("format", default="dense", allowed=("dense",), within=sparsity)
        config_groups = settings.get("config_groups") or {}
        self.schemes: list[Scheme] = [scheme for scheme in config_groups.values() if scheme.get("weights")]
        if not self.schemes:
            raise ConfigError("compressed-tensors with no weights in its config_groups is not supported")
        for scheme in self.schemes:
            self.dummy_quantizer = self._check_scheme(scheme)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "weight_scale" not in layer:
            return None
        if "weight_global_scale" in layer:  # the weights were multiplied by it before they were rounded
            layer.skip("weight_shape", "weight_zero_point", "input_global_scale")
            global_scale = layer.stored("weight_global_scale", 1).float().reciprocal()
            return nvfp4.read_nvfp4(layer, "weight_packed", shape, global_scale)
        outputs, inputs = shape
        scheme = self._scheme_for(layer.prefix[:-1])
        weights = scheme["weights"]
        bits, is_symmetric = weights.get("num_bits", 8), weights.get("symmetric", True)
        rows_per_scale, group = {
            "tensor": shape,
            "channel": (1, inputs),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }[weights["strategy"]]
        group = min(group, inputs)
        layer.skip("weight_shape", "input_scale", "input_zero_point")
        if is_symmetric:
            layer.skip("weight_zero_point")
        if "weight_packed" in layer:
            return _read_packed(layer, shape, bits, group, is_symmetric)

        quantize_activations = bits == 8 and is_symmetric and bool(scheme.get("input_activations"))
        weight = read_8_bit(layer, "weight_scale", shape, (rows_per_scale, group), quantize_activations)
        if is_symmetric:
            return weight
        zero_point_shape = (outputs, -(-inputs // group)) if rows_per_scale == 1 else (1,)
        zero_points = layer.stored("weight_zero_point", *zero_point_shape)
        return replace(weight, offsets=-zero_points.float() * weight.scales.float())

    def _check_scheme(self, scheme: Scheme) -> OnlineQuantizer:
        """Refuse a scheme that we cannot read, or return the online quantiser that is most like it."""
        weights, activations = scheme["weights"], scheme.get("input_activations")
        self.checked_setting("format", allowed=(None, *STORAGE_FORMATS), within=scheme)
        is_float = (
            self.checked_setting("type", default="int", allowed=("int", "float"), within=weights) == "float"
        )
        if is_float and weights.get("num_bits") == 4:
            self.checked_setting("group_size", allowed=(nvfp4.GROUP,), within=weights)
            self.checked_setting("strategy", allowed=("tensor_group",), within=weights)
            return OnlineQuantizer("int4", nvfp4.GROUP)
        bits = self.checked_setting(
            "num_bits", default=8, allowed=(8,) if is_float else (4, 8), within=weights
        )
        strategy = self.checked_setting("strategy", allowed=STRATEGIES, within=weights)
        group = None
        if strategy == "group":
            group = self.checked_setting("group_size", allowed=GROUP_SIZES, within=weights)
        elif strategy == "block":
            _, group = self.checked_setting("block_structure", allowed=BLOCK_SHAPES, within=weights)
        if activations:
            self.checked_setting("num_bits", default=8, allowed=(8,), within=activations)
        if bits == 4:
            return OnlineQuantizer("int4", group)
        return OnlineQuantizer("fp8" if is_float else "int8", group, quantize_activations=bool(activations))

    def _scheme_for(self, layer_name: str) -> Scheme:
        """Return the scheme that targets a layer by its name, or else by a pattern, or else by its class."""
        if len(self.schemes) == 1:
            return self.schemes[0]
        for matches in (
            lambda target: target == layer_name,
            lambda target: target.startswith("re:") and re.match(target.removeprefix("re:"), layer_name),
            lambda target: target == "Linear",
        ):
            for scheme in self.schemes:
                if any(map(matches, scheme["targets"])):
                    return scheme
        raise ConfigError(f"{layer_name} is quantised, but none of the config_groups targets it")


def _read_packed(
    layer: Source, shape: tuple[int, ...], bits: int, group: int, is_symmetric: bool
) -> Quantized:
    """Read integers that are packed into int32 along the inputs. Zero points are packed along the outputs."""
    outputs, inputs = shape
    groups = -(-inputs // group)
    order = read_act_order(layer, "weight_g_idx", inputs, group)
    rows, columns = layer.sharded_shape
    # Columns that need sorting, or whose last int32 is padded, are read whole and sharded afterwards.
    reads_whole_rows = order is not None or inputs * bits % 32
    packed_columns = -(-inputs * bits // 32) if reads_whole_rows else columns * bits // 32
    packed = layer.stored("weight_packed", rows, packed_columns, dtypes=(torch.int32,))
    scales = layer.stored("weight_scale", outputs, groups)
    zero_points = None
    if not is_symmetric:
        packed_zeros = layer.stored(
            "weight_zero_point", -(-outputs * bits // 32), groups, dtypes=(torch.int32,)
        )
        zero_points = unpack_int32(packed_zeros.T, bits).T[:outputs]
    return from_unsigned(unpack_int32(packed, bits)[:, :inputs], bits, scales, group, zero_points, order)
