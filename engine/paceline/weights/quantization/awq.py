"""AWQ: 4-bit integers packed along the outputs, the even ones of each eight before the odd."""

from typing import Any

import torch
from torch import Tensor

from paceline.weights.quantization.base import GROUPS, Format, from_unsigned, unpack_words
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Awq(Format):
    aliases = ("awq_marlin",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.setting("bits", 4, 4)
        self.setting("version" if "version" in settings else "format", "gemm", "gemm", "GEMM")
        self.group: int = self.setting("group_size", 128, -1, *GROUPS)
        self.imitation = Rounding("int4", max(self.group, 0) or None)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "qweight" not in layer:
            return None
        outputs, inputs = shape
        group = inputs if self.group == -1 else min(self.group, inputs)
        groups = -(-inputs // group)

        def fields(name: str, columns: int, rows: int) -> Tensor:
            words = layer.stored(name, rows, columns // 8, dtypes=(torch.int32,))
            return unpack_words(words, 4).view(rows, -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, rows)

        scales, zeros = layer.stored("scales", groups, outputs).T, fields("qzeros", outputs, groups)
        return from_unsigned(fields("qweight", *layer.own), 4, scales, group, zeros)
