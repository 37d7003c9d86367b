"""GPTQ: 4- or 8-bit integers, packed into int32 along the inputs, with or without act-order."""

from typing import Any

import torch

from paceline.weights.quantization.base import GROUP_SIZES, Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.unpacking import from_unsigned, read_act_order, unpack_int32
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Gptq(Format):
    aliases = ("gptq_marlin",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.bits: int = self.checked_setting("bits", allowed=(4, 8))
        group_size = self.checked_setting("group_size", default=-1, allowed=(-1, *GROUP_SIZES))
        self.group_size: int | None = None if group_size == -1 else group_size
        self.checked_setting("dynamic", allowed=(None, {}))
        self.checked_setting("adapter", allowed=(None, {}))  # low-rank corrections, in a file of their own
        self.checked_setting("is_marlin_format", default=False, allowed=(False,))
        self.checked_setting("pack_dtype", default="int32", allowed=("int32",))
        version_key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self.is_v1 = self.checked_setting(version_key, default="gptq", allowed=("gptq", "gptq_v2")) == "gptq"
        self.dummy_quantizer = OnlineQuantizer("int4" if self.bits == 4 else "int8", self.group_size)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "qweight" not in layer:
            return None
        (outputs, inputs), bits = shape, self.bits
        group = min(self.group_size or inputs, inputs)
        groups = -(-inputs // group)
        order = read_act_order(layer, "g_idx", inputs, group)
        rows, columns = layer.sharded_shape
        if order is not None:  # the columns can be sharded only once they are sorted
            columns = inputs
        packed = layer.stored("qweight", columns * bits // 32, rows, dtypes=(torch.int32,))

        packed_zeros = layer.stored("qzeros", groups, outputs * bits // 32, dtypes=(torch.int32,))
        if self.is_v1:
            # Version 1 stores each zero point less one, subtracted from the whole int32. A zero point of 0
            # borrowed from its neighbour, so the ones are added back before unpacking.
            packed_zeros = packed_zeros + (0x11111111 if bits == 4 else 0x01010101)
        zero_points = unpack_int32(packed_zeros, bits).T
        is_symmetric = self.settings.get("sym", True) and bool((zero_points == 1 << (bits - 1)).all())
        scales = layer.stored("scales", groups, outputs).T
        layer.skip("bias")  # AutoGPTQ stores zeros for a layer that has no bias
        values = unpack_int32(packed.T, bits)
        return from_unsigned(values, bits, scales, group, None if is_symmetric else zero_points, order)
