"""`Checkpoint`, which copies stored tensors into the model's own on background threads."""

import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from threading import get_ident
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.load_plan import LoadPlan
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.shards import Dim, Shard, full_size, shard_tensor
from paceline.weights.streamed import StreamedTensor, read_batch
from paceline_kernels.quant.layout import Quantized

# By name, a function that maps the tensor into memory without reading it, or else a `StreamedTensor`.
LazyTensors = Mapping[str, Callable[[], Tensor]]

COPY_THREADS = 8  # they mostly wait for the disk, so the number of cores does not limit them
CHUNK_BYTES = 16 << 20
# The endings of tensor names that a model need not use.
OPTIONAL_TENSORS = (
    # Tables and masks in old checkpoints, which the config already determines.
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    ".attention.bias",
    ".attention.masked_bias",
    "embeddings.position_ids",
    # The scales and zero points of a quantised KV cache.
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
)


class QuantizedReader(Protocol):
    """What a checkpoint needs of its `Format`. That class reads through a `Source`, so it lies above this."""

    def read(self, layer: Any, *shape: int) -> Quantized | None: ...


class Checkpoint:
    """A model's stored tensors. It checks each one's shape, and at the end that the model used them all."""

    def __init__(
        self,
        model: str,
        tensors: LazyTensors,
        format: QuantizedReader | None = None,
        online_quantizer: OnlineQuantizer | None = None,
    ) -> None:
        self.format = format
        self.online_quantizer = online_quantizer
        self.plan = LoadPlan()
        self.shard = Shard()  # set under tensor parallelism, so that the ranks can share the reading
        self._thread = get_ident()
        self._model = model
        self._tensors = tensors
        self._unused = {name for name in tensors if not name.endswith(OPTIONAL_TENSORS)}
        self._threads = ThreadPoolExecutor(COPY_THREADS)
        self._pending_copies: list[Future[None]] = []
        self._streamed = {name: each for name, each in tensors.items() if isinstance(each, StreamedTensor)}
        self._streamed_names = sorted(self._streamed)
        self._preloaded: dict[str, Tensor] = {}  # each until it is asked for

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_module(self, name: str) -> bool:
        """Return whether any tensor is stored under this module."""
        return name in self._modules

    @cached_property
    def _modules(self) -> set[str]:
        return {name[:end] for name in self._tensors for end, letter in enumerate(name) if letter == "."}

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape without using the tensor, or () if it is not stored."""
        return tuple(meta_tensor(self._tensors[name]).shape) if name in self._tensors else ()

    def differ(self, first: str, second: str) -> bool:
        """Return whether two tensors that the config ties are both stored, and are not equal.

        If not, a weight update takes either name for the other.
        """
        if first in self._tensors and second in self._tensors:
            one, other = self._tensors[first](), self._tensors[second]()
            if one.dtype != other.dtype or not torch.equal(one, other):
                return True
        self.plan.tie(first, second)
        return False

    def fill(self, target: Tensor, name: str, shape: Sequence[Dim]) -> None:
        """Start copying this rank's part of a tensor into `target`, which has as many elements."""
        stored = self._claim(name, shape)
        check_unquantized(f"{name} in {self._model}", stored.dtype, target.dtype)
        if isinstance(stored, Tensor):
            self._pending_copies += self._start_copy(target, shard_tensor(stored, shape).view(target.shape))
        elif self.shard.tp_size > 1 and stored.is_split_by_column(shape) and get_ident() == self._thread:
            # The ranks meet here, so they must come in one order, which only the building thread keeps.
            target.copy_(stored.read_together(shape, self.shard, target.device).view(target.shape))
        else:
            self._pending_copies.append(self._threads.submit(_stream, target, stored, shape))

    def read(self, name: str, shape: Sequence[Dim] | None, device: torch.device) -> Tensor:
        """Copy this rank's part of a tensor to the device in its stored dtype, and wait for it."""
        was_preloaded = name in self._preloaded  # a view of it would keep its whole batch in memory
        whole, shape = self._claim(name, shape), shape or ()
        stored = shard_tensor(whole, shape) if isinstance(whole, Tensor) else whole.read_shard(shape)
        if device.type == "cpu" or stored.is_cuda or stored.nbytes < 1 << 20:
            return stored.to(device, copy=was_preloaded)
        target = torch.empty_like(stored, device=device)
        for copy in self._start_copy(target, stored):
            copy.result()
        return target

    def preload(self, prefixes: tuple[str, ...], shard: Shard, device: torch.device) -> None:
        """Read the streamed tensors under these prefixes in one batch, unless an earlier batch had them.

        Every rank of `shard` must call this with the same prefixes, since they share the reading.
        """
        if get_ident() != self._thread:  # only the building thread's calls come in one order on every rank
            return
        listed = self._streamed_names
        batch: dict[str, StreamedTensor] = {}
        for prefix in prefixes:
            start, stop = bisect_left(listed, prefix), bisect_left(listed, prefix + chr(sys.maxunicode))
            batch |= {name: self._streamed.pop(name) for name in listed[start:stop] if name in self._streamed}
        if batch:
            # What was skipped under other prefixes is dropped, since it keeps its whole batch in memory.
            self._preloaded = {key: each for key, each in self._preloaded.items() if key.startswith(prefixes)}
            self._preloaded.update(zip(batch, read_batch(list(batch.values()), shard, device), strict=True))

    def skip(self, name: str) -> None:
        """Allow the checkpoint to hold this tensor, though the model does not use it."""
        self._unused.discard(name)
        self.plan.skipped_names.add(name)

    def skip_matching(self, pattern: str) -> None:
        self.plan.skipped_patterns.append(pattern)
        self._unused = {name for name in self._unused if not re.search(pattern, name)}

    def forget(self, name: str) -> None:
        """Act from now on as if the checkpoint did not hold this tensor."""
        self.skip(name)
        self._tensors = {key: tensor for key, tensor in self._tensors.items() if key != name}

    def wait(self) -> None:
        """Wait until every `fill` so far has finished."""
        while self._pending_copies:
            self._pending_copies.pop().result()

    def close(self) -> None:
        """Wait for the copies, and refuse a checkpoint that has tensors which the model did not ask for."""
        self.wait()
        self._threads.shutdown()
        self._tensors, self._streamed, self._preloaded = {}, {}, {}
        if self._unused:
            raise ConfigError(
                f"the checkpoint of {self._model} has {len(self._unused)} tensors that its config does not "
                f"account for, such as {min(self._unused)}"
            )

    def shape_error(self, name: str, found: Sequence[int], expected: Sequence[int]) -> ConfigError:
        return ConfigError(
            f"{name} in {self._model} has shape {list(found)}, but the config implies {list(expected)}"
        )

    def _claim(self, name: str, shape: Sequence[Dim] | None) -> Tensor | StreamedTensor:
        """Check a tensor's shape, mark it as used, and return all of it, with nothing read yet."""
        if name not in self._tensors:
            raise ConfigError(f"the checkpoint of {self._model} has no tensor {name}")
        lazy = self._tensors[name]
        tensor = self._preloaded.pop(name, lazy) if isinstance(lazy, StreamedTensor) else lazy()
        if shape is not None and not has_shape(tensor, shape):
            raise self.shape_error(name, tensor.shape, list(map(full_size, shape)))
        self._unused.discard(name)
        return tensor

    def _start_copy(self, target: Tensor, stored: Tensor) -> list[Future[None]]:
        return [self._threads.submit(_copy, *chunk) for chunk in _chunks(target, stored)]


class DummyCheckpoint(Checkpoint):
    """Random weights for --load-format dummy. It holds any tensor that a model asks for."""

    def __init__(self, seed: int, online_quantizer: OnlineQuantizer | None = None) -> None:
        super().__init__("dummy", {}, online_quantizer=online_quantizer)
        self._seed = seed

    def __contains__(self, name: str) -> bool:
        return True

    def fill(self, target: Tensor, name: str, shape: Sequence[Dim]) -> None:
        generator = torch.Generator(target.device).manual_seed(self._seed + zlib.crc32(name.encode()))
        is_norm_weight = len(shape) == 1 and name.endswith("weight")
        target.normal_(mean=1.0 if is_norm_weight else 0.0, std=0.02, generator=generator)
        self.plan.random_names.add(name)


def meta_tensor(stored: Callable[[], Tensor]) -> Tensor:
    """Return a tensor with a stored one's shape and dtype, and no values."""
    described = stored if isinstance(stored, StreamedTensor) else stored()
    return torch.empty(described.shape, dtype=described.dtype, device="meta")


def has_shape(tensor: Tensor | StreamedTensor, shape: Sequence[Dim]) -> bool:
    """Return whether a whole, unsharded tensor has this shape. A scalar counts as [1]."""
    return list(tensor.shape or [1]) == (list(map(full_size, shape)) or [1])


def check_unquantized(name: str, stored: torch.dtype, wanted: torch.dtype) -> None:
    if wanted.is_floating_point and (stored.itemsize == 1 or not stored.is_floating_point):
        raise ConfigError(f"{name} holds {stored}, but has no scales that paceline reads")


def _chunks(target: Tensor, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    target, stored = torch.atleast_1d(target, stored)
    rows = max(CHUNK_BYTES // stored[0].nbytes, 1)
    return zip(target.split(rows), stored.split(rows), strict=True)


@torch.inference_mode()
def _stream(target: Tensor, stored: StreamedTensor, shape: Sequence[Dim]) -> None:
    for chunk in _chunks(target, stored.read_shard(shape).view(target.shape)):
        _copy(*chunk)


@torch.inference_mode()
def _copy(target: Tensor, stored: Tensor) -> None:
    # Pinning is the slow part, and unlike the driver's own staging it runs on all our threads at once.
    target.copy_(stored.contiguous().pin_memory() if target.is_cuda else stored)
