"""Reads a safetensors file: the length of its header in 8 bytes, the header in JSON, and then the tensors.

The library's own reader cannot read from a bucket. It also leaks memory with each tensor that it maps, which
adds up over a trainer's weight updates.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import msgspec
import torch
from torch import Tensor, UntypedStorage

from paceline.config import ConfigError
from paceline.weights.files import unreadable
from paceline.weights.streamed import LocalFile, RangedFile, StreamedTensor, read_bytes

MAX_HEADER_BYTES = 100 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


def map_safetensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a function for each tensor, which maps it into memory. A write never reaches the file."""
    try:
        tensors = _read_header(file := LocalFile(path))
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    memory = cast(UntypedStorage, UntypedStorage.from_file(str(path), shared=False, nbytes=file.size))
    return {name: partial(_mapped_tensor, memory, tensor) for name, tensor in tensors.items()}


def stream_safetensors(file: RangedFile) -> dict[str, StreamedTensor]:
    try:
        return _read_header(file)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"cannot read {file.name}: {error}") from None


def _mapped_tensor(memory: UntypedStorage, stored: StreamedTensor) -> Tensor:
    own_bytes = memory[stored.offset : stored.offset + stored.nbytes]
    return torch.empty(0, dtype=stored.dtype, device="cpu").set_(own_bytes).view(stored.shape)


def _read_header(file: RangedFile) -> dict[str, StreamedTensor]:
    """Return the tensors in the file's order. They must fill it, with no gap or overlap."""
    length = int.from_bytes(read_bytes(file, 0, 8), "little")
    if length > min(file.size - 8, MAX_HEADER_BYTES):
        raise _damaged("its header is longer than the file")
    text = read_bytes(file, 8, length)
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        entries = {name: _decode_entry(entry) for name, entry in header.items() if name != "__metadata__"}
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(error) from None
    tensors, start = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise ValueError(f"{name} has the dtype {entry.dtype}, which paceline does not read")
        end = start + math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        if min(entry.shape, default=0) < 0 or entry.data_offsets != (start, end):
            raise _damaged(f"the offsets of {name} do not fit its shape and its neighbours")
        tensors[name] = StreamedTensor(file, 8 + length + start, entry.shape, DTYPES[entry.dtype])
        start = end
    if 8 + length + start != file.size:
        raise _damaged("it goes on after its last tensor")
    return tensors


def _damaged(cause: object) -> ValueError:
    return ValueError(f"it is truncated or damaged ({cause})")
