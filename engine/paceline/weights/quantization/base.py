"""What a format is, and the unpacking that several share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.matrices import Reordered, Rounding
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized, pack_nibbles

BLOCKS = [128, 128], [64, 64], [32, 32]
GROUPS = tuple(1 << power for power in range(4, 13))


class Format(ABC):
    """One way to store quantised matrices. It is built from a `quantization_config`, before any download."""

    aliases: ClassVar[tuple[str, ...]] = ()  # other values of --quantization that mean it
    imitation: Rounding | None = None  # gives dummy weights about the same size and speed

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def read(self, layer: Source, *shape: int) -> Quantized | None:
        """The matrix [outputs, inputs] whose tensors lie under `layer`, or None if it is stored plain."""

    def setting(self, name: str, default: Any, *allowed: Any, within: dict[str, Any] | None = None) -> Any:
        value = (self.settings if within is None else within).get(name, default)
        if value not in allowed:
            raise ConfigError(
                f"{self.settings['quant_method']} with {name} {value} is not supported; "
                f"paceline reads {', '.join(map(str, allowed))}"
            )
        return value


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each int32 along the last dimension, lowest first."""
    fields = words.contiguous().view(torch.uint8)
    return fields if bits == 8 else torch.stack([fields & 15, fields >> 4], -1).flatten(-2)


def from_unsigned(
    fields: Tensor,
    bits: int,
    scales: Tensor,
    group: int,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
) -> Quantized:
    """(fields - zeros) * scales. No `zeros` means the middle of the range."""
    middle, offsets = 1 << bits - 1, None
    if zeros is not None:
        offsets = (middle - zeros.float()) * scales.float()  # 16 bits could not hold this exactly
    if order is not None:
        fields = fields[:, order]
    codes = pack_nibbles(fields) if bits == 4 else (fields ^ middle).view(torch.int8)
    weight = Quantized("int4" if bits == 4 else "int8", codes, scales, group, offsets)
    return weight if order is None else Reordered(**vars(weight), order=order)


def column_order(layer: Source, name: str, inputs: int, group: int) -> Tensor | None:
    """For act-order, whose tensor `name` gives each column's group: the order that makes groups adjacent."""
    if name not in layer:
        return None
    groups, adjacent = layer.stored(name, inputs).long(), torch.arange(inputs, device=layer.device) // group
    if torch.equal(groups, adjacent):
        return None
    groups, order = groups.sort(stable=True)
    if not torch.equal(groups, adjacent):
        raise ConfigError(f"{layer.prefix}{name} does not put {group} columns in each group")
    return order


def scaled_bytes(
    layer: Source, name: str, shape: Sequence[int], block: Sequence[int], rounds_inputs: bool
) -> Quantized:
    """An 8-bit `weight`, with a scale for each block of outputs by inputs in the tensor `name`."""
    outputs, inputs = shape
    codes = layer.stored("weight", *layer.own, dtypes=(torch.float8_e4m3fn, torch.int8))
    scales, rows, groups = layer.stored(name), -(-outputs // block[0]), -(-inputs // block[1])
    if scales.numel() != rows * groups or (groups > 1 and scales.shape != (rows, groups)):
        raise layer.checkpoint.misshapen(layer.prefix + name, scales.shape, (rows, groups))
    if not scales.is_floating_point():
        raise ConfigError(f"{layer.prefix}{name} holds {scales.dtype}, which is not supported")
    if scales.itemsize == 1:  # powers of two
        scales = scales.bfloat16()
    scales = scales.reshape(rows, groups).repeat_interleave(block[0], 0)[:outputs]
    layer.skip("input_scale", "input_zero_point", "input_scale_ub", "activation_scale")
    levels: Any = "int8" if codes.dtype == torch.int8 else "fp8"
    return Quantized(levels, codes, scales, min(block[1], inputs), rounds_inputs=rounds_inputs)
