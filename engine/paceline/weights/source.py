"""`Source`, through which every layer asks the checkpoint for its tensors by name and shape."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.weights.checkpoint import OPTIONAL_TENSORS, Checkpoint
from paceline.weights.load_plan import map_leaves
from paceline.weights.lora import LoRASlots
from paceline.weights.placement import Placement
from paceline.weights.quantization.matrices import dequantize_weight
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.quantization.sharding import shard_quantized
from paceline.weights.shards import Dim, Shard, ShardedDim, full_size, local_size
from paceline_kernels.quant.layout import Quantized, Weight

Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    """A prefix of the checkpoint's tensor names, with the device, dtype and shard to load them to.

    `source / "mlp"` extends the prefix, and `"weight" in source` tests for a tensor under it.

    `tensor`, `fill` and `gate_up_tensor` return at once, and the values arrive in the background. Compute
    from loaded values only through `derive`, so that a weight update can compute the same from new ones.
    Views of them need no such care. `stored` and `dequantized` return values that have arrived.
    """

    checkpoint: Checkpoint
    config: EngineConfig
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    quantizable: bool = True  # whether --quantization applies to the layers under the prefix
    adapters: LoRASlots | None = None
    shard: Shard = field(default_factory=Shard)
    placement: Placement = field(default_factory=Placement)
    optional_in_updates: bool = False  # whether an update may leave these tensors out, as it may a tower's
    # These two are set for `Format.read`: this rank's part of the matrix, and the tensors looked at so far.
    sharded_shape: tuple[Dim, ...] = ()
    format_inputs: set[str] | None = None

    def __truediv__(self, name: str | int) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._look_at(name) in self.checkpoint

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
        return self.placement.empty(list(map(local_size, shape)), device=self.device, dtype=self.dtype)

    def fill(self, target: Tensor, name: str, *stored_shape: Dim) -> Tensor:
        """Start copying a tensor into `target`, and return that. The shape defaults to `target`'s."""
        name, shape = self._look_at(name), stored_shape or target.shape
        self.checkpoint.fill(target, name, shape)
        if self.format_inputs is None:
            self.checkpoint.plan.add_fill(name, shape, target, self.optional_in_updates)
        return target

    def tensor(self, name: str, *shape: Dim) -> Tensor:
        """Start loading a tensor in the model's dtype."""
        return self.fill(self.empty(*shape), name, *shape)

    def tensor_or_zeros(self, name: str, *shape: Dim) -> Tensor:
        """Start loading a tensor that is zero unless it is stored. An update may bring it either way."""
        if self.stored_shape(name):
            return self.tensor(name, *shape)
        target = self.empty(*shape).zero_()
        self.checkpoint.plan.add_fill(self.prefix + name, shape, target, optional=True)
        return target

    def gate_up_tensor(self, name: str, *shape: Dim) -> Tensor:
        """Start loading a fused gate and up matrix, or a stack of them, and interleave its rows.

        The checkpoint stores all the gate rows before the up rows.
        """
        target = self.empty(*shape)
        self.fill(target.unflatten(-2, (-1, 2)).transpose(-3, -2), name, *shape)
        return target

    def derive(
        self, function: Callable[..., Result], *arguments: Any, move: Callable[[Tensor], Tensor] | None = None
    ) -> Result:
        """Wait for the loaded tensors among `arguments`, and return `function(*arguments)`.

        A weight update calls `function` again and copies its result over this one, so it must change no
        argument, and close over no loaded tensor. Arguments and results may nest tensors in lists, tuples
        and dataclasses. `move` copies each tensor of the result to where it is to stay.
        """
        self.checkpoint.wait()
        result = function(*arguments)
        if move:
            result = map_leaves(move, result, Tensor)
        self.checkpoint.plan.add_derivation(function, arguments, result, self.optional_in_updates)
        return result

    def stored(self, name: str, *shape: Dim, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
        """Read a tensor in its stored dtype. Its shape and its dtype are checked only if they are given."""
        if any(isinstance(dim, ShardedDim) for dim in self.sharded_shape):
            self.preload()
        tensor = self.checkpoint.read(self._look_at(name), shape or None, self.device)
        is_needed = not (self.optional_in_updates or (self.prefix + name).endswith(OPTIONAL_TENSORS))
        if self.format_inputs is None and is_needed:
            self.checkpoint.plan.add_untracked(self.prefix + name)
        if dtypes and tensor.dtype not in dtypes:
            raise ConfigError(f"{self.prefix}{name} holds {tensor.dtype}, but its format implies {dtypes[0]}")
        return tensor

    def preload(self, *modules: str | int) -> None:
        """From a bucket, read the tensors under the prefix in one batch, before they are asked for.

        Every tensor-parallel rank must call this, and they share the reading. With `modules`, it reads only
        those, which are this rank's alone.
        """
        prefixes = tuple(f"{self.prefix}{module}." for module in modules) or (self.prefix,)
        self.checkpoint.preload(prefixes, Shard() if modules else self.shard, self.device)

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape in the checkpoint, or () if it is absent or the weights are dummies."""
        return self.checkpoint.stored_shape(self._look_at(name))

    def quantized(self, layer: str, *shape: Dim) -> Quantized | None:
        """Read a layer's matrix if the checkpoint stores it quantised, and otherwise return None."""
        if not self.checkpoint.format:
            return None
        return replace(self / layer, sharded_shape=shape).unpack(_read_quantized)

    def unpack(self, read: Callable[["Source"], Result]) -> Result:
        """Return `read(self)`, which computes tensors from those that it reads with `stored`.

        A weight update calls `read` again once all the stored tensors that it looked at have arrived.
        """
        looked_at: set[str] = set()
        source = replace(self, format_inputs=looked_at)

        def read_from(checkpoint: Checkpoint) -> Result:
            return read(replace(source, checkpoint=checkpoint))

        if result := read_from(self.checkpoint):
            names = sorted(filter(self.checkpoint.__contains__, looked_at))
            self.checkpoint.plan.add_derivation(read_from, (), result, self.optional_in_updates, names)
        return result

    def matrix(self, layer: str, *shape: Dim) -> Weight:
        """Load a layer's matrix, quantised or not. An unquantised one arrives in the background."""
        return self.quantized(layer, *shape) or self.tensor(f"{layer}.weight", *shape)

    def dequantized(self, layer: str, *shape: Dim) -> Tensor:
        """Read a layer's matrix in the model's dtype, however it is stored."""
        return self.derive(dequantize_weight, self.matrix(layer, *shape), self.dtype)

    def skip(self, *names: str) -> None:
        """Allow the checkpoint to hold these tensors, though the model does not use them."""
        for name in names:
            self.checkpoint.skip(self.prefix + name)

    def skip_modules(self, *modules: str | int) -> None:
        """Skip every tensor under these names, such as the layers or experts of other workers."""
        if modules:
            names = "|".join(re.escape(str(module)) for module in modules)
            self.checkpoint.skip_matching(rf"^{re.escape(self.prefix)}({names})\.")

    def _look_at(self, name: str) -> str:
        """Return a tensor's full name, and note it if a format is reading."""
        if self.format_inputs is not None:
            self.format_inputs.add(self.prefix + name)
        return self.prefix + name


def _read_quantized(layer: Source) -> Quantized | None:
    """Unpack this rank's part of a layer's matrix."""
    assert layer.checkpoint.format
    shape = layer.sharded_shape
    weight = layer.checkpoint.format.read(layer, *map(full_size, shape))
    return shard_quantized(weight, shape, layer.prefix[:-1]) if weight and layer.shard.tp_group else weight
