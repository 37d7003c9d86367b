"""What a layer is built from: a place in the checkpoint, and how its tensors are to be held."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.weights.lora import AdapterSlots
from paceline.weights.quantization.matrices import Rounding, widen
from paceline.weights.shards import Shard, cut_quantized, whole
from paceline.weights.tensors import Checkpoint
from paceline_kernels.quant.layout import Quantized, Weight


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    config: EngineConfig
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    rounds: bool = True
    adapters: AdapterSlots | None = None
    shard: Shard = field(default_factory=Shard)
    own: tuple[int, ...] = ()  # for a format: the part of the matrix whose codes it needs to read

    def __truediv__(self, name: str | int) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def separated_by(self, separator: str) -> "Source":
        return replace(self, prefix=self.prefix[:-1] + separator)

    @property
    def unrounded(self) -> "Source":
        """For layers that --quantization leaves as they are stored."""
        return replace(self, rounds=False)

    @property
    def rounding(self) -> Rounding | None:
        return self.checkpoint.rounding if self.rounds else None

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def fill(self, target: Tensor, name: str, *stored_shape: int) -> Tensor:
        """The values arrive by the time that `checkpoint.wait()` returns."""
        self.checkpoint.fill(target, self.prefix + name, stored_shape or target.shape)
        return target

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.fill(self.empty(*shape), name, *shape)

    def gated(self, name: str, *shape: int) -> Tensor:
        """From a stored matrix, or a stack of them, whose gate rows all come before its up rows."""
        target = self.empty(*shape)
        self.fill(target.unflatten(-2, (-1, 2)).transpose(-3, -2), name, *shape)
        return target

    def skip(self, *names: str) -> None:
        for name in names:
            self.checkpoint.skip(self.prefix + name)

    def skip_all(self, *parts: str | int) -> None:
        """Every tensor under these names is another worker's."""
        names = "|".join(re.escape(str(part)) for part in parts)
        if names:
            self.checkpoint.skip_matching(rf"^{re.escape(self.prefix)}({names})\.")

    def stored(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
        """A tensor in its stored type, which has arrived. With no `shape`, any will do."""
        tensor = self.checkpoint.read(self.prefix + name, shape or None, self.device)
        if dtypes and tensor.dtype not in dtypes:
            raise ConfigError(f"{self.prefix}{name} holds {tensor.dtype}, but its format implies {dtypes[0]}")
        return tensor

    def quantized(self, layer: str, *shape: int) -> Quantized | None:
        """A layer's matrix, if the checkpoint stores it quantised."""
        format = self.checkpoint.format
        stored = format.read(replace(self / layer, own=shape), *map(whole, shape)) if format else None
        return cut_quantized(stored, shape, self.prefix + layer) if stored and self.shard.group else stored

    def matrix(self, layer: str, *shape: int) -> Weight:
        """A layer's matrix, for `linear_from`. A plain one arrives as `fill` says."""
        return self.quantized(layer, *shape) or self.tensor(f"{layer}.weight", *shape)

    def values(self, layer: str, *shape: int) -> Tensor:
        """A layer's matrix in the model's type, however it is stored. The values have arrived."""
        weight = self.matrix(layer, *shape)
        self.checkpoint.wait()
        return widen(weight, self.dtype)
