"""A checkpoint's tensors. They fill those that the layers have allocated, in the background."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.shards import cut, whole

if TYPE_CHECKING:
    from paceline.weights.quantization.base import Format

Tensors = Mapping[str, Callable[[], Tensor]]  # each maps one into memory, without reading it

PIECE_BYTES = 16 << 20
# Old checkpoints store these tables and masks, which the config already determines.
DERIVED = (
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    ".attention.bias",
    ".attention.masked_bias",
    "embeddings.position_ids",
)
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
CACHE_ZEROS = (".k_zero_point", ".v_zero_point")


class Checkpoint:
    def __init__(
        self, model: str, tensors: Tensors, format: "Format | None" = None, rounding: Rounding | None = None
    ) -> None:
        self.format, self.rounding = format, rounding
        self._model, self._tensors = model, tensors
        self._unused = {name for name in tensors if not name.endswith(DERIVED + CACHE_SCALES + CACHE_ZEROS)}
        self._threads = ThreadPoolExecutor(8)
        self._copies: list[Future[None]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def differ(self, first: str, second: str) -> bool:
        """Whether it holds both tensors, with other values."""
        if first not in self._tensors or second not in self._tensors:
            return False
        one, other = self._tensors[first](), self._tensors[second]()
        return one.dtype != other.dtype or not torch.equal(one, other)

    def fill(self, target: Tensor, name: str, shape: Sequence[int]) -> None:
        """Start copying the named tensor, which has this shape, into a `target` of as many elements."""
        source = self._mapped(name, shape)
        if target.is_floating_point() and (source.itemsize == 1 or not source.is_floating_point()):
            raise ConfigError(
                f"{name} in {self._model} holds {source.dtype}, but has no scales that paceline reads"
            )
        self._copies += self._start(target, source.view(target.shape))

    def read(self, name: str, shape: Sequence[int] | None, device: torch.device) -> Tensor:
        source = self._mapped(name, shape)
        if device.type == "cpu" or source.nbytes < 1 << 20:
            return source.to(device)
        target = torch.empty_like(source, device=device)
        for copy in self._start(target, source):
            copy.result()
        return target

    def skip(self, name: str) -> None:
        """The checkpoint may hold this tensor, though the model does not use it."""
        self._unused.discard(name)

    def forget(self, name: str) -> None:
        """Act as if the checkpoint did not hold this tensor."""
        self.skip(name)
        self._tensors = {key: tensor for key, tensor in self._tensors.items() if key != name}

    def skip_matching(self, pattern: str) -> None:
        self._unused = {name for name in self._unused if not re.search(pattern, name)}

    def wait(self) -> None:
        """Return when every fill has finished."""
        while self._copies:
            self._copies.pop().result()

    def close(self) -> None:
        """Wait, and check that the model used every tensor."""
        self.wait()
        self._threads.shutdown()
        self._tensors = {}
        if self._unused:
            raise ConfigError(
                f"the checkpoint of {self._model} has {len(self._unused)} tensors that its config does not "
                f"account for, such as {min(self._unused)}"
            )

    def misshapen(self, name: str, found: Sequence[int], implied: Sequence[int]) -> ConfigError:
        return ConfigError(
            f"{name} in {self._model} has shape {list(found)}, but the config implies {list(implied)}"
        )

    def _mapped(self, name: str, shape: Sequence[int] | None) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"the checkpoint of {self._model} has no tensor {name}")
        tensor = self._tensors[name]()
        implied = [whole(size) for size in shape or ()]
        if shape is not None and list(tensor.shape or [1]) != (implied or [1]):
            raise self.misshapen(name, tensor.shape, implied)
        self.skip(name)
        return cut(tensor, shape or ())

    def _start(self, target: Tensor, source: Tensor) -> list[Future[None]]:
        target, source = torch.atleast_1d(target, source)
        rows = max(PIECE_BYTES // source[0].nbytes, 1)
        return [
            self._threads.submit(_copy, *pieces)
            for pieces in zip(target.split(rows), source.split(rows), strict=True)
        ]


class RandomCheckpoint(Checkpoint):
    """Weights of a trained model's size, for timing without a download."""

    def __init__(self, seed: int, rounding: Rounding | None = None) -> None:
        super().__init__("dummy", {}, rounding=rounding)
        self._seed = seed

    def __contains__(self, name: str) -> bool:
        return True

    def fill(self, target: Tensor, name: str, shape: Sequence[int]) -> None:
        generator = torch.Generator(target.device).manual_seed(self._seed + zlib.crc32(name.encode()))
        target.normal_(1.0 if len(shape) == 1 and name.endswith("weight") else 0.0, 0.02, generator=generator)


@torch.inference_mode()
def _copy(target: Tensor, source: Tensor) -> None:
    # Pinning is the slow part, and unlike the driver's own staging it runs on all our threads at once.
    target.copy_(source.contiguous().pin_memory() if target.is_cuda else source)
