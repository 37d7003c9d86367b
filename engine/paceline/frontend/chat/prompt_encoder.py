"""Tokenises chat prompts a message at a time, so that a new turn costs only its own text.

A tokenizer first splits its text at added tokens, and never merges across one. So a prompt that is cut just
before such a token, like `<|im_start|>`, gives the same ids piece by piece as it does whole.
"""

import re
import threading
from collections import OrderedDict

from paceline.frontend.tokenizer import Tokenizer

MAX_CACHED_BYTES = 64 * 2**20
# Room for about ten times the text that the KV cache holds. Older text must be prefilled again, beside which
# tokenising costs nothing, and a larger cache would go on filling for hours.
CACHED_BYTES_PER_KV_TOKEN = 128
MIN_PIECE_CHARACTERS = 512  # each piece costs a look-up, and the last one is tokenised again
_ENTRY_BYTES = 320  # of the objects around one piece
_Ids = tuple[int, ...]
_Key = tuple[str | None, str]  # a cache salt and a piece of text


class PromptEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, sample: str, max_bytes: int = MAX_CACHED_BYTES) -> None:
        """Prompts are cut at the added tokens in `sample`, a conversation that the template has written."""
        self._tokenizer = tokenizer
        boundaries = tokenizer.hard_boundaries(sample)
        self._boundary = re.compile("|".join(map(re.escape, boundaries))) if boundaries else None
        self._cache: OrderedDict[_Key, _Ids] = OrderedDict()  # the least recently used first
        # All pieces share one object for each id, so that a prompt's list is quick to make and to free.
        self._ids = list(range(tokenizer.size))
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def encode(self, text: str, cache_salt: str | None = None) -> list[int]:
        """Return the ids of `text`. The salt keeps a hit's speed from telling of another's prompt."""
        keys = [(cache_salt, piece) for piece in self._split(text)]
        with self._lock:
            found = list(map(self._touch, keys))
        new: dict[_Key, _Ids] = {}
        if missing := list({key: None for key, ids in zip(keys, found, strict=True) if ids is None}):
            encoded = self._tokenizer.encode_batch([piece for _, piece in missing], add_special_tokens=False)
            new = {
                key: tuple([self._ids[id] for id in ids]) for key, ids in zip(missing, encoded, strict=True)
            }
            self._store(new)
        ids: list[int] = []
        for key, cached in zip(keys, found, strict=True):
            ids += new[key] if cached is None else cached
        return ids

    def _split(self, text: str) -> list[str]:
        pieces, start = [], 0
        while self._boundary and (match := self._boundary.search(text, start + MIN_PIECE_CHARACTERS)):
            pieces.append(text[start : match.start()])
            start = match.start()
        return [*pieces, text[start:]]

    def _touch(self, key: _Key) -> _Ids | None:
        if (ids := self._cache.get(key)) is not None:
            self._cache.move_to_end(key)
        return ids

    def _store(self, new: dict[_Key, _Ids]) -> None:
        with self._lock:
            for key, ids in new.items():
                if key not in self._cache:
                    self._cache[key] = ids
                    self._free_bytes -= _size(key, ids)
            while self._free_bytes < 0:
                self._free_bytes += _size(*self._cache.popitem(last=False))


def _size(key: _Key, ids: _Ids) -> int:
    salt, text = key
    return _ENTRY_BYTES + len(salt or "") + len(text) * (1 if text.isascii() else 4) + 8 * len(ids)
