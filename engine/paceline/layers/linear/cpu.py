"""The linear layer for CPUs, whose weight is packed for our C kernels in 32, 16, 8 or 4 bits."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.online import ONLINE_QUANTIZERS
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.cpu.calls import linear_cpu
from paceline_kernels.cpu.packing import PackedWeight, pack, sixteen_bit_type
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, Weight


@dataclass(frozen=True)
class CpuLinear:
    weight: PackedWeight
    bias: Tensor | None

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return linear_cpu(x, self.weight, self.bias, norm, activation, residual)


def uses_cpu_kernels(source: Source) -> bool:
    """Return whether the C kernels run this model. On a CPU without them, refuse batch_invariant."""
    if ops.runs_c(source.device, source.dtype):
        return True
    if not source.config.batch_invariant or ops.runs_triton(source.device):
        return False
    if source.dtype != torch.float32:
        raise ConfigError(f"batch_invariant on a CPU needs dtype auto or float32, not {source.config.dtype}")
    raise ConfigError("batch_invariant needs the CPU kernels, which need a C compiler: GCC or Clang")


def pack_for_cpu(source: Source, weight: Weight) -> PackedWeight:
    """Pack a loaded weight for the C kernels, quantised if --quantization says so."""
    fields = array("q")

    def pack_in_place(weight: Weight) -> PackedWeight:
        """An update's panels are copied over the first ones, but may be in the other 16-bit type."""
        packed = _pack(source, weight)
        if fields:
            fields[1:] = packed.fields[1:]  # all but the panels' address
        else:
            fields.extend(packed.fields)
        return packed._replace(fields=fields)

    # This waits for each weight in turn, so no more than one is ever held in float32.
    return source.derive(pack_in_place, weight)


def _pack(source: Source, weight: Weight) -> PackedWeight:
    if source.online_quantizer and isinstance(weight, Tensor):
        if source.online_quantizer == ONLINE_QUANTIZERS["int8"]:
            return pack(weight, torch.int8)  # a scale for each 32 inputs costs these kernels nothing
        weight = source.online_quantizer(weight)
    if isinstance(weight, Quantized):
        return pack(weight.with_single_scales())
    return pack(weight, sixteen_bit_type(weight) if source.config.dtype == "auto" else torch.float32)
