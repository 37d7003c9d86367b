"""The settings and the table of tensors at the start of a GGUF file.

The `gguf` package makes arrays of each token of the vocabulary, which takes it many seconds at every start.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from paceline.config import ConfigError
from paceline.weights.files import unreadable

SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")
MOST_BYTES = 64 << 20  # of a header, which bounds the work that a damaged length can cause
# By ggml's number: a type's name, and the values and bytes in each of its blocks.
TYPES = {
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
UNREAD = {10: "Q2_K", 11: "Q3_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL"}
UNREAD |= {21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"}


class Entry(NamedTuple):
    type: str
    shape: tuple[int, ...]
    offset: int  # from Header.data_start
    size: int  # in bytes


def is_gguf(model: str) -> bool:
    return model.endswith(".gguf")


class Header:
    def __init__(self, path: Path) -> None:
        self.path, self._at = path, 4
        try:
            length = path.stat().st_size
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), min(length, MOST_BYTES), access=mmap.ACCESS_READ) as self._data,
            ):
                if self._data[:4] != b"GGUF" or self._numbers("I")[0] not in (2, 3):
                    raise unreadable(path, "it is not a little-endian GGUF file of version 2 or 3")
                tensors, settings = self._count(), self._count()
                self.settings = {self._string(): self._value(*self._numbers("I")) for _ in range(settings)}
                self.tensors = dict(self._entry() for _ in range(tensors))
                self.data_start = self._at + -self._at % self.settings.get("general.alignment", 32)
        except OSError as error:
            raise unreadable(path, error.strerror) from error
        except ConfigError:
            raise
        except (struct.error, ValueError, LookupError, ArithmeticError, TypeError, RecursionError) as error:
            raise unreadable(
                path, f"its header is truncated or damaged, or over {MOST_BYTES >> 20} MiB"
            ) from error
        if self.settings.get("split.count", 1) > 1:
            raise ConfigError(f"{path} is one of several parts; join them with llama-gguf-split --merge")
        for name, entry in self.tensors.items():
            if self.data_start + entry.offset + entry.size > length:
                raise ConfigError(f"{path} is truncated: it ends before the end of {name}")

    def need(self, key: str) -> Any:
        if key not in self.settings:
            raise ConfigError(f"{self.path} has no setting {key}")
        return self.settings[key]

    def floats(self, name: str) -> list[float]:
        entry = self.tensors[name]
        with self.path.open("rb") as file:
            file.seek(self.data_start + entry.offset)
            return list(struct.unpack(f"<{entry.size // 4}f", file.read(entry.size)))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        numbers = struct.unpack_from(layout, self._data, self._at)
        self._at += struct.calcsize(layout)
        return numbers

    def _count(self) -> int:
        (count,) = LENGTH.unpack_from(self._data, self._at)
        self._at += LENGTH.size
        if count > len(self._data) - self._at:
            raise ValueError("so many cannot follow")
        return count

    def _string(self) -> str:
        size = self._count()
        self._at += size
        return self._data[self._at - size : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self._string() if kind == STRING else self._numbers(SCALARS[kind])[0]
        (kind,), count = self._numbers("I"), self._count()
        if kind in SCALARS:
            return list(self._numbers(SCALARS[kind], count))
        return [self._value(kind) for _ in range(count)]

    def _entry(self) -> tuple[str, Entry]:
        name, shape = self._string(), self._numbers("Q", *self._numbers("I"))[::-1]
        (number,), (offset,) = self._numbers("I"), self._numbers("Q")
        if number not in TYPES:
            known = ", ".join(name for name, _, _ in TYPES.values())
            raise ConfigError(
                f"{name} in {self.path} has the type {UNREAD.get(number, number)}; paceline reads {known}"
            )
        kind, values, size = TYPES[number]
        if shape[-1] % values or not all(shape):
            raise ValueError("a row must be whole blocks")
        return name, Entry(kind, shape, offset, math.prod(shape) // values * size)
