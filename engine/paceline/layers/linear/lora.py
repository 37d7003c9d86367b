"""The linear layer that adds each token's LoRA update to a base layer's output."""

from dataclasses import dataclass

from torch import Tensor

from paceline.layers.linear.base import Linear
from paceline.layers.linear.gemm import GemmLinear
from paceline.weights.lora import LoRAMapping, LoRATarget
from paceline.weights.peft import name_within_decoder
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.lora.weights import LoRAWeights
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class LoRALinear:
    base: Linear
    updates: LoRAWeights  # the A and B matrices of every slot
    token_slots: LoRAMapping
    batch_invariant: bool

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        base, slots = self.base, self.token_slots.current
        if slots is None:
            return base(x, norm, activation, residual)
        x = (ops.rms_norm(x, norm) if norm else x).contiguous()
        if isinstance(base, GemmLinear):  # its kernel can add the update as it finishes each tile
            return ops.lora_linear(
                x, base.weight, base.bias, slots, self.updates, activation, residual, self.batch_invariant
            )
        y = base(x, residual=residual)
        return ops.add_lora(y, x, slots, self.updates, activation, self.batch_invariant)


def with_lora(source: Source, layer: Linear, *targets: LoRATarget) -> Linear:
    """Wrap a layer so that adapters can change it, if LoRA is enabled and it lies in a decoder block.

    The names of `targets` are relative to `source`.
    """
    names = [name for target in targets if (name := name_within_decoder(source.prefix + target.name))]
    is_router = not source.quantizable  # no other layer of a block is kept from --quantization
    if not source.adapters or not names or is_router:
        return layer
    renamed = [target._replace(name=name) for target, name in zip(targets, names, strict=True)]
    updates = source.adapters.add_layer(renamed, source.device, source.dtype)
    return LoRALinear(layer, updates, source.adapters.tokens, source.adapters.invariant)
