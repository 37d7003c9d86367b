"""The linear method that adds each token's low-rank update to another method's product."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paceline.layers.linear.base import Linear
from paceline.weights.lora import Part, TokenSlots
from paceline.weights.peft import name_in_blocks
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.lora.shrink import Updates
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Weight


@dataclass(frozen=True)
class LoRALinear:
    base: Linear
    updates: Updates
    slots: TokenSlots
    invariant: bool

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        slots = self.slots.current
        if slots is None:
            return self.base(x, norm, activation, residual)
        x = (ops.rms_norm(x, norm) if norm else x).contiguous()
        base: Any = self.base
        if isinstance(getattr(base, "weight", None), Weight):  # one matrix, in the layout that kernels fuse
            return ops.adapted_linear(
                x, base.weight, base.bias, slots, self.updates, activation, residual, self.invariant
            )
        y = base(x, None, None, residual)
        return ops.add_updates(y, x, slots, self.updates, activation, self.invariant)


def adapted(source: Source, layer: Linear, *parts: Part) -> Linear:
    """Let adapters change a layer of the decoder's blocks. Its parts are named from `source` on."""
    names = [name for part in parts if (name := name_in_blocks(source.prefix + part.name))]
    if not (source.adapters and names and source.rounds):  # routers are the layers left unrounded
        return layer
    named = [part._replace(name=name) for part, name in zip(parts, names, strict=True)]
    updates = source.adapters.add_layer(named, source.device, source.dtype)
    return LoRALinear(layer, updates, source.adapters.tokens, source.adapters.invariant)
