"""AWQ: 4-bit integers with zero points, packed eight to an int32 along the outputs."""

from typing import Any

import torch
from torch import Tensor

from paceline.weights.quantization.base import GROUP_SIZES, Format
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.unpacking import from_unsigned, unpack_int32
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized


class Awq(Format):
    aliases = ("awq_marlin",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.checked_setting("bits", default=4, allowed=(4,))
        version_key = "version" if "version" in settings else "format"
        self.checked_setting(version_key, default="gemm", allowed=("gemm", "GEMM"))
        group_size = self.checked_setting("group_size", default=128, allowed=(-1, *GROUP_SIZES))
        self.group_size: int | None = None if group_size == -1 else group_size
        self.dummy_quantizer = OnlineQuantizer("int4", self.group_size)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        if "qweight" not in layer:
            return None
        outputs, inputs = shape
        group = min(self.group_size or inputs, inputs)
        groups = -(-inputs // group)
        scales = layer.stored("scales", groups, outputs).T
        zero_points = _read_packed(layer, "qzeros", outputs, groups)
        values = _read_packed(layer, "qweight", *layer.sharded_shape)
        return from_unsigned(values, 4, scales, group, zero_points)


def _read_packed(layer: Source, name: str, outputs: Dim, columns: Dim) -> Tensor:
    """Unpack a tensor to [outputs, columns]. Each int32 holds outputs in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    packed = layer.stored(name, columns, outputs // 8, dtypes=(torch.int32,))
    return unpack_int32(packed, 4).view(len(packed), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(packed))
