"""A key-value store in memory that all front ends share, bounded in bytes and in age.

Values are appended to a ring buffer, so the oldest are overwritten first. A second ring holds each value's
key, place and expiry. Keys are hashed together with their owner, so that one owner cannot name another's.
"""

import copy
import hashlib
import mmap
import multiprocessing
import struct
from time import monotonic

from paceline.config import ConfigError

_KEY_BYTES = 16
# The hashed key, the value's position in all that was ever written, its size, and when it expires.
_ENTRY = struct.Struct(f"{_KEY_BYTES}sQQd")
_MAX_ENTRIES = 2**16


class SharedStore:
    """Make it before the front ends are forked. Memory is taken only as it is written."""

    def __init__(self, max_bytes: int, max_age_seconds: float) -> None:
        self.max_bytes = max_bytes
        self._max_age_seconds = max_age_seconds
        self._owner = b""
        self._lock = multiprocessing.get_context("fork").Lock()
        try:
            self._values = mmap.mmap(-1, max(max_bytes, 1))
        except OSError as error:
            raise ConfigError(f"response_store_bytes cannot be {max_bytes}: {error.strerror}") from None
        self._entries = mmap.mmap(-1, _MAX_ENTRIES * _ENTRY.size)
        self._written = memoryview(mmap.mmap(-1, 16)).cast("Q")  # bytes, and entries

    def owned_by(self, owner: bytes) -> "SharedStore":
        """Return a view of the same memory that sees only what `owner` has put there."""
        view = copy.copy(self)
        view._owner = owner
        return view

    def put(self, key: str, value: bytes) -> None:
        """Keep `value`, unless it is larger than the whole store."""
        if len(value) > self.max_bytes:
            return
        hashed = self._hash(key)
        with self._lock:
            self._remove(hashed)
            position, num_entries = self._written
            if position % len(self._values) + len(value) > self.max_bytes:  # a value never wraps around
                position += -position % len(self._values)
            start = position % len(self._values)
            self._values[start : start + len(value)] = value
            entry = hashed, position, len(value), monotonic() + self._max_age_seconds
            _ENTRY.pack_into(self._entries, num_entries % _MAX_ENTRIES * _ENTRY.size, *entry)
            self._written[0], self._written[1] = position + len(value), num_entries + 1

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if (offset := self._find(self._hash(key))) < 0:
                return None
            _, position, size, expiry = _ENTRY.unpack_from(self._entries, offset)
            if monotonic() >= expiry or self._written[0] - position > self.max_bytes:
                return None
            start = position % len(self._values)
            return self._values[start : start + size]

    def delete(self, key: str) -> None:
        with self._lock:
            self._remove(self._hash(key))

    def _hash(self, key: str) -> bytes:
        return hashlib.sha256(hashlib.sha256(self._owner).digest() + key.encode()).digest()[:_KEY_BYTES]

    def _find(self, hashed: bytes) -> int:
        """Return the offset of a key's entry, or -1."""
        return self._entries.find(hashed, 0, min(self._written[1], _MAX_ENTRIES) * _ENTRY.size)

    def _remove(self, hashed: bytes) -> None:
        if (offset := self._find(hashed)) >= 0:
            self._entries[offset : offset + _KEY_BYTES] = bytes(_KEY_BYTES)
