"""Stored tensors that cannot be mapped into memory, as in a bucket. Only the bytes of a shard are read."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.files import unreadable
from paceline.weights.shards import Dim, Shard, ShardedDim, local_size, shard_tensor

MIN_RUN_BYTES = 256 << 10  # a request for less costs more than the bytes that it saves
EXCHANGE_BYTES = 32 << 20  # that a rank sends in one all-gather, which bounds the device memory that it needs


class RangedFile(Protocol):
    name: str
    size: int

    def read_ranges(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer with the bytes from its offset on."""


class LocalFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise unreadable(path, "it is not a file")
        self.name, self.size = str(path), path.stat().st_size

    def read_ranges(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        with Path(self.name).open("rb") as file:
            for offset, buffer in ranges:
                file.seek(offset)
                if file.readinto(buffer) != len(buffer):
                    raise ConfigError(f"cannot read {self.name}: it is truncated")


@dataclass(frozen=True)
class StreamedTensor:
    """A contiguous tensor at `offset` in a file. Calling it reads all of it."""

    file: RangedFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.offset + self.nbytes > self.file.size:
            raise ConfigError(f"cannot read {self.file.name}: it is truncated")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self) -> Tensor:
        return self.read_shard(())

    def rows(self, start: int, stop: int) -> "StreamedTensor":
        offset = self.offset + start * self.nbytes // self.shape[0]
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def read_shard(self, shape: Sequence[Dim]) -> Tensor:
        """Read this rank's part. An axis whose runs are too short to ask for is read whole, and then cut."""
        ranged = list(shape[: self._num_ranged_axes(shape)])
        sizes = (*map(local_size, ranged), *self.shape[len(ranged) :])
        data = torch.empty(math.prod(sizes) * self.dtype.itemsize, dtype=torch.uint8)
        buffer, ranges = data.numpy().data, []
        for offset, length in self._runs(ranged):
            ranges.append((self.offset + offset, buffer[:length]))
            buffer = buffer[length:]
        self.file.read_ranges(ranges)
        return shard_tensor(data.view(self.dtype).view(sizes), [*sizes[: len(ranged)], *shape[len(ranged) :]])

    def is_split_by_column(self, shape: Sequence[Dim]) -> bool:
        """Return whether every rank would have to read all of the tensor, to keep some of each row."""
        return not self._num_ranged_axes(shape) and any(isinstance(dim, ShardedDim) for dim in shape)

    def read_together(self, shape: Sequence[Dim], shard: Shard, device: torch.device) -> Tensor:
        """Read an equal share of the bytes, and get the rest from the other ranks, which call this too."""
        size = -(-self.nbytes // shard.tp_size)
        start = min(size * shard.tp_rank, self.nbytes)
        own = torch.zeros(size, dtype=torch.uint8)
        self.file.read_ranges([(self.offset + start, own[: self.nbytes - start].numpy().data)])
        shares = torch.empty(shard.tp_size, size, dtype=torch.uint8, device=device)
        dist.all_gather(list(shares), own.to(device), shard.tp_group)
        return shard_tensor(shares.flatten()[: self.nbytes].view(self.dtype).view(self.shape), shape)

    def _num_ranged_axes(self, shape: Sequence[Dim]) -> int:
        """Return how many axes, from the first, the requests select along."""
        count = 0
        for axis, dim in enumerate(shape):
            if isinstance(dim, ShardedDim):
                run = min(map(len, dim.ranges)) * math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
                count = axis + 1 if not axis or run >= MIN_RUN_BYTES else count
        return count

    def _runs(self, ranged: Sequence[Dim]) -> list[tuple[int, int]]:
        """Return the offset and the length in bytes of each contiguous piece, in order."""
        if not ranged:
            return [(0, self.nbytes)]
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(ranged))]
        *outer, last = (dim.ranges if isinstance(dim, ShardedDim) else (range(dim),) for dim in ranged)
        return [
            (sum(map(int.__mul__, (*indices, part.start), strides)), len(part) * strides[-1])
            for indices in product(*([index for part in parts for index in part] for parts in outer))
            for part in last
        ]


def read_batch(tensors: Sequence[StreamedTensor], shard: Shard, device: torch.device) -> list[Tensor]:
    """Read whole tensors into host memory, with all their requests in flight together.

    The ranks of `shard` all call this. Each reads an equal share of the bytes, and gets the rest from the
    others by way of `device`.
    """
    aligned_sizes = (-(-each.nbytes // 8) * 8 for each in tensors)  # so that any dtype can view its bytes
    *starts, total = accumulate(aligned_sizes, initial=0)
    share = -(-total // shard.tp_size)
    data = torch.empty(shard.tp_size * share, dtype=torch.uint8)
    memory, ranges = data.numpy().data, defaultdict(list)
    for tensor, start in zip(tensors, starts, strict=True):
        begin = max(start, share * shard.tp_rank)
        end = min(start + tensor.nbytes, share * (shard.tp_rank + 1))
        if begin < end:
            ranges[tensor.file].append((tensor.offset + begin - start, memory[begin:end]))
    for file, own_ranges in ranges.items():
        file.read_ranges(own_ranges)
    if shard.tp_size > 1:
        for shares in data.view(shard.tp_size, share).split(EXCHANGE_BYTES, dim=1):
            gathered = torch.empty(shares.shape, dtype=torch.uint8, device=device)
            dist.all_gather(list(gathered), shares[shard.tp_rank].to(device), shard.tp_group)
            shares.copy_(gathered)
    return [
        data[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=True)
    ]


def read_bytes(file: RangedFile, offset: int, length: int) -> bytearray:
    """Read so many bytes, or as many as the file has from `offset` on."""
    data = bytearray(max(min(length, file.size - offset), 0))
    file.read_ranges([(offset, memoryview(data))])
    return data
