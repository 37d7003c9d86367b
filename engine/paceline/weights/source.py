"""`Source`, through which every layer asks the checkpoint for its tensors by name and shape."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.weights.checkpoint import Checkpoint
from paceline.weights.lora import LoRASlots
from paceline.weights.quantization.matrices import dequantize_weight
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.sharding import shard_quantized
from paceline.weights.shards import Dim, Shard, full_size, local_size
from paceline_kernels.quant.layout import Quantized, Weight


@dataclass(frozen=True)
class Source:
    """A prefix of the checkpoint's tensor names, with the device, dtype and shard to load them to.

    `source / "mlp"` extends the prefix, and `"weight" in source` tests for a tensor under it.

    `tensor`, `fill` and `gate_up_tensor` return at once, and the values arrive in the background: compute
    nothing from them before `checkpoint.wait()`. `stored` and `dequantized` return values that have arrived.
    """

    checkpoint: Checkpoint
    config: EngineConfig
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    quantizable: bool = True  # whether --quantization applies to the layers under the prefix
    adapters: LoRASlots | None = None
    shard: Shard = field(default_factory=Shard)
    sharded_shape: tuple[Dim, ...] = ()  # set for `Format.read`: this rank's part of the matrix to read

    def __truediv__(self, name: str | int) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def with_separator(self, separator: str) -> "Source":
        """Return a source whose prefix ends in `separator`, not in a dot."""
        return replace(self, prefix=self.prefix[:-1] + separator)

    def without_online_quantization(self) -> "Source":
        """Return a source for layers that --quantization leaves as they are stored."""
        return replace(self, quantizable=False)

    @property
    def online_quantizer(self) -> OnlineQuantizer | None:
        return self.checkpoint.online_quantizer if self.quantizable else None

    def empty(self, *shape: Dim) -> Tensor:
        """Allocate this rank's part of a tensor, in the model's dtype."""
        return torch.empty([local_size(dim) for dim in shape], device=self.device, dtype=self.dtype)

    def fill(self, target: Tensor, name: str, *stored_shape: Dim) -> Tensor:
        """Start copying a tensor into `target`, and return that. The shape defaults to `target`'s."""
        self.checkpoint.fill(target, self.prefix + name, stored_shape or target.shape)
        return target

    def tensor(self, name: str, *shape: Dim) -> Tensor:
        """Start loading a tensor in the model's dtype."""
        return self.fill(self.empty(*shape), name, *shape)

    def gate_up_tensor(self, name: str, *shape: Dim) -> Tensor:
        """Start loading a fused gate and up matrix, or a stack of them, and interleave its rows.

        The checkpoint stores all the gate rows before the up rows.
        """
        target = self.empty(*shape)
        self.fill(target.unflatten(-2, (-1, 2)).transpose(-3, -2), name, *shape)
        return target

    def stored(self, name: str, *shape: Dim, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
        """Read a tensor in its stored dtype. Its shape and its dtype are checked only if they are given."""
        tensor = self.checkpoint.read(self.prefix + name, shape or None, self.device)
        if dtypes and tensor.dtype not in dtypes:
            raise ConfigError(f"{self.prefix}{name} holds {tensor.dtype}, but its format implies {dtypes[0]}")
        return tensor

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape in the checkpoint, or () if it is absent or the weights are dummies."""
        return self.checkpoint.stored_shape(self.prefix + name)

    def quantized(self, layer: str, *shape: Dim) -> Quantized | None:
        """Read a layer's matrix if the checkpoint stores it quantised, and otherwise return None."""
        if not self.checkpoint.format:
            return None
        weight = self.checkpoint.format.read(
            replace(self / layer, sharded_shape=shape), *map(full_size, shape)
        )
        if weight and self.shard.tp_group:
            return shard_quantized(weight, shape, self.prefix + layer)
        return weight

    def matrix(self, layer: str, *shape: Dim) -> Weight:
        """Load a layer's matrix, quantised or not. An unquantised one arrives in the background."""
        return self.quantized(layer, *shape) or self.tensor(f"{layer}.weight", *shape)

    def dequantized(self, layer: str, *shape: Dim) -> Tensor:
        """Read a layer's matrix in the model's dtype, however it is stored."""
        weight = self.matrix(layer, *shape)
        self.checkpoint.wait()
        return dequantize_weight(weight, self.dtype)

    def skip(self, *names: str) -> None:
        """Allow the checkpoint to hold these tensors, though the model does not use them."""
        for name in names:
            self.checkpoint.skip(self.prefix + name)

    def skip_modules(self, *modules: str | int) -> None:
        """Skip every tensor under these names, such as the layers or experts of other workers."""
        if modules:
            names = "|".join(re.escape(str(module)) for module in modules)
            self.checkpoint.skip_matching(rf"^{re.escape(self.prefix)}({names})\.")
