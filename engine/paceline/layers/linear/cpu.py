"""The linear method for CPUs: weights packed for our C kernels, in 32, 16 or 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.registry import ROUNDINGS
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.cpu.calls import linear_cpu
from paceline_kernels.cpu.packing import PackedWeight, pack, sixteen_bit_type
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, Weight


@dataclass(frozen=True)
class PackedLinear:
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


def packs_weights(source: Source) -> bool:
    """Whether the C kernels run this model. If not, refuse the setting that only they provide on a CPU."""
    if ops.runs_c(source.device, source.dtype):
        return True
    if not source.config.batch_invariant or ops.runs_triton(source.device):
        return False
    if source.dtype != torch.float32:
        raise ConfigError(f"batch_invariant on a CPU needs dtype auto or float32, not {source.config.dtype}")
    raise ConfigError("batch_invariant needs the CPU kernels, which need a C compiler: GCC or Clang")


def pack_weight(source: Source, weight: Weight) -> PackedWeight:
    """Packing each weight as it arrives keeps no more than one in float32."""
    source.checkpoint.wait()
    if source.rounding and isinstance(weight, Tensor):
        if source.rounding == ROUNDINGS["int8"]:  # finer groups cost these kernels nothing
            return pack(weight, torch.int8)
        weight = source.rounding(weight)
    if isinstance(weight, Quantized):
        return pack(weight)
    return pack(weight, sixteen_bit_type(weight) if source.config.dtype == "auto" else torch.float32)
