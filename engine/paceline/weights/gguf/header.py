"""Parse the header of a GGUF file: its settings and its table of tensors.

We do not use the `gguf` package, because it builds arrays for each token of the vocabulary, which would add
many seconds to every start.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from paceline.config import ConfigError
from paceline.weights.files import unreadable

# The types of a setting, by GGUF's number. Those of scalars map to their `struct` format.
SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
MAGIC = b"GGUF"
LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 64 << 20  # bounds the work that a damaged length can cause
# By ggml's number: a type's name, and the values and bytes in each of its blocks.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    30: ("BF16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
}
UNSUPPORTED_TYPES = {  # only so that a refusal can name them
    10: "Q2_K",
    11: "Q3_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
}


class TensorInfo(NamedTuple):
    type: str
    shape: tuple[int, ...]
    offset: int  # from Header.data_start
    size: int  # in bytes


def is_gguf(model: str) -> bool:
    return model.endswith(".gguf")


class Header:
    """A file's `settings` by key and its `tensors` by name. A damaged file raises ConfigError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = len(MAGIC)
        try:
            length = path.stat().st_size
            with (
                path.open("rb") as file,
                mmap.mmap(
                    file.fileno(), min(length, MAX_HEADER_BYTES), access=mmap.ACCESS_READ
                ) as self._data,
            ):
                if self._data[: len(MAGIC)] != MAGIC or self._read_numbers("I")[0] not in (2, 3):
                    raise unreadable(path, "it is not a little-endian GGUF file of version 2 or 3")
                num_tensors, num_settings = self._read_count(), self._read_count()
                self.settings = dict(self._read_setting() for _ in range(num_settings))
                self.tensors = dict(self._read_tensor_info() for _ in range(num_tensors))
                padding = -self._offset % self.settings.get("general.alignment", 32)
                self.data_start = self._offset + padding
        except OSError as error:
            raise unreadable(path, error.strerror) from error
        except ConfigError:
            raise
        except (struct.error, ValueError, LookupError, ArithmeticError, TypeError, RecursionError) as error:
            raise unreadable(
                path, f"its header is truncated or damaged, or over {MAX_HEADER_BYTES >> 20} MiB"
            ) from error
        if self.settings.get("split.count", 1) > 1:
            raise ConfigError(f"{path} is one of several parts; join them with llama-gguf-split --merge")
        for name, info in self.tensors.items():
            if self.data_start + info.offset + info.size > length:
                raise ConfigError(f"{path} is truncated: it ends before the end of {name}")

    def require(self, key: str) -> Any:
        if key not in self.settings:
            raise ConfigError(f"{self.path} has no setting {key}")
        return self.settings[key]

    def read_floats(self, name: str) -> list[float]:
        info = self.tensors[name]
        with self.path.open("rb") as file:
            file.seek(self.data_start + info.offset)
            return list(struct.unpack(f"<{info.size // 4}f", file.read(info.size)))

    def _read_numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        numbers = struct.unpack_from(layout, self._data, self._offset)
        self._offset += struct.calcsize(layout)
        return numbers

    def _read_count(self) -> int:
        (count,) = LENGTH.unpack_from(self._data, self._offset)
        self._offset += LENGTH.size
        if count > len(self._data) - self._offset:
            raise ValueError("the count exceeds the bytes that are left")
        return count

    def _read_string(self) -> str:
        size = self._read_count()
        self._offset += size
        return self._data[self._offset - size : self._offset].decode(errors="replace")

    def _read_setting(self) -> tuple[str, Any]:
        key = self._read_string()
        (kind,) = self._read_numbers("I")
        return key, self._read_value(kind)

    def _read_value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self._read_string() if kind == STRING else self._read_numbers(SCALAR_FORMATS[kind])[0]
        (kind,), count = self._read_numbers("I"), self._read_count()
        if kind in SCALAR_FORMATS:
            return list(self._read_numbers(SCALAR_FORMATS[kind], count))
        return [self._read_value(kind) for _ in range(count)]

    def _read_tensor_info(self) -> tuple[str, TensorInfo]:
        name = self._read_string()
        (ndim,) = self._read_numbers("I")
        shape = self._read_numbers("Q", ndim)[::-1]  # ggml lists the innermost dimension first
        (number,) = self._read_numbers("I")
        (offset,) = self._read_numbers("Q")
        if number not in TENSOR_TYPES:
            known = ", ".join(name for name, _, _ in TENSOR_TYPES.values())
            found = UNSUPPORTED_TYPES.get(number, number)
            raise ConfigError(f"{name} in {self.path} has the type {found}; paceline reads {known}")
        type_name, block_values, block_bytes = TENSOR_TYPES[number]
        if shape[-1] % block_values or not all(shape):
            raise ValueError("a row must be whole blocks")
        return name, TensorInfo(type_name, shape, offset, size=math.prod(shape) // block_values * block_bytes)
