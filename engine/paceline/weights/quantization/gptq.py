"""GPTQ: integers packed along the inputs, whose columns act-order shares among the groups in any order."""

from typing import Any

import torch

from paceline.weights.quantization.base import GROUPS, Format, column_order, from_unsigned, unpack_words
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Gptq(Format):
    aliases = ("gptq_marlin",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.bits: int = self.setting("bits", None, 4, 8)
        self.group: int = self.setting("group_size", -1, -1, *GROUPS)
        self.setting("dynamic", None, None, {})
        self.setting("adapter", None, None, {})  # low-rank corrections, in a file of their own
        self.setting("is_marlin_format", False, False)
        self.setting("pack_dtype", "int32", "int32")
        version = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self.first_version = self.setting(version, "gptq", "gptq", "gptq_v2") == "gptq"
        self.imitation = Rounding("int4" if self.bits == 4 else "int8", max(self.group, 0) or None)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "qweight" not in layer:
            return None
        (outputs, inputs), bits = shape, self.bits
        group = inputs if self.group == -1 else min(self.group, inputs)
        groups, words = -(-inputs // group), (torch.int32,)
        order = column_order(layer, "g_idx", inputs, group)
        rows, columns = layer.own if order is None else (layer.own[0], inputs)
        fields = unpack_words(layer.stored("qweight", columns * bits // 32, rows, dtypes=words).T, bits)
        packed_zeros = layer.stored("qzeros", groups, outputs * bits // 32, dtypes=words)
        if self.first_version:  # it stores each less one, and a zero borrows from its neighbour
            packed_zeros = packed_zeros + (0x11111111 if bits == 4 else 0x01010101)
        zeros = unpack_words(packed_zeros, bits).T
        symmetric = self.settings.get("sym", True) and bool((zeros == 1 << bits - 1).all())
        scales = layer.stored("scales", groups, outputs).T
        layer.skip("bias")  # AutoGPTQ gives zeros to a layer that has none
        return from_unsigned(fields, bits, scales, group, None if symmetric else zeros, order)
