"""Tokenises chat prompts a message at a time, so that a new turn costs only its own text.

A tokenizer first splits its text at added tokens, and never merges across one. So a prompt that is cut just
before such a token, like `<|im_start|>`, gives the same ids piece by piece as it does whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from itertools import pairwise

from paceline.frontend.tokenizer import Tokenizer

MAX_CACHED_BYTES = 64 * 2**20
_ENTRY_BYTES = 320  # of the objects around one piece
_Key = tuple[str | None, str]  # a cache salt and a piece of text


class PromptEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, sample: str, max_bytes: int = MAX_CACHED_BYTES) -> None:
        """Prompts are cut at the added tokens in `sample`, a conversation that the template has written."""
        self._tokenizer = tokenizer
        boundaries = tokenizer.hard_boundaries(sample)
        self._boundary = re.compile("|".join(map(re.escape, boundaries))) if boundaries else None
        self._cache: OrderedDict[_Key, array[int]] = OrderedDict()  # the least recently used first
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def encode(self, text: str, cache_salt: str | None = None) -> list[int]:
        """Return the ids of `text`. The salt keeps a hit's speed from telling of another's prompt."""
        cuts = [match.start() for match in self._boundary.finditer(text, 1)] if self._boundary else []
        keys = [(cache_salt, text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]
        with self._lock:
            found = {key: self._touch(key) for key in keys if key in self._cache}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            encoded = self._tokenizer.encode_batch([piece for _, piece in missing], add_special_tokens=False)
            new = {key: array("I", ids) for key, ids in zip(missing, encoded, strict=True)}
            self._store(new)
            found |= new
        ids = array("I")
        for key in keys:
            ids += found[key]
        return ids.tolist()

    def _touch(self, key: _Key) -> "array[int]":
        self._cache.move_to_end(key)
        return self._cache[key]

    def _store(self, new: "dict[_Key, array[int]]") -> None:
        with self._lock:
            for key, ids in new.items():
                if key not in self._cache:
                    self._cache[key] = ids
                    self._free_bytes -= _size(key, ids)
            while self._free_bytes < 0:
                self._free_bytes += _size(*self._cache.popitem(last=False))


def _size(key: _Key, ids: "array[int]") -> int:
    salt, text = key
    return _ENTRY_BYTES + len(salt or "") + len(text) * (1 if text.isascii() else 4) + len(ids) * ids.itemsize
