"""Runs a model's encoder, and caches its latest outputs by content."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.layers.attention.encoder_only import Prompts, any_shape_attention
from paceline.layers.copies import upload
from paceline.layers.towers import MediaEncoder
from paceline.messages import Media

ENCODER_CACHE_BYTES = 512 << 20

Key = tuple[str, bytes]  # a request's cache salt, and an item's own key


class EncoderCache:
    """An LRU cache. Requests keep their media, so an output that was evicted too soon is computed again."""

    def __init__(self, encoder: MediaEncoder, like: Tensor, invariant: bool) -> None:
        self.encoder, self._like = encoder, like
        self._batch_size = encoder.max_batch_size if like.is_cuda and not invariant else 1
        self._batch_tokens = 0 if invariant else encoder.max_batch_tokens
        self._results: OrderedDict[Key, Tensor] = OrderedDict()  # the next to be dropped comes first
        self._bytes = 0

    def fetch(self, items: list[tuple[str, Media]]) -> list[Tensor]:
        """Return the embeddings of each (cache salt, item), encoding those that are not cached."""
        missing: dict[object, dict[Key, Media]] = {}  # by shape
        for salt, item in items:
            if (salt, item.key) not in self._results:
                missing.setdefault((item.shape, item.grid), {})[salt, item.key] = item
        for alike in missing.values():
            keys = list(alike)
            for batch in self.batches([item.length for item in alike.values()]):
                self._add({key: alike[key] for key in keys[batch]})
        for salt, item in items:
            self._results.move_to_end((salt, item.key))
        results = [self._results[salt, item.key] for salt, item in items]
        while self._bytes > ENCODER_CACHE_BYTES:
            self._bytes -= self._results.popitem(last=False)[1].nbytes
        return results

    def batches(self, lengths: list[int]) -> Iterator[slice]:
        """Divide items of these lengths into runs that the encoder may take at once."""
        first = tokens = 0
        for index, length in enumerate(lengths):
            tokens += length
            if index - first >= self._batch_size and tokens > self._batch_tokens:
                yield slice(first, index)
                first, tokens = index, length
        if lengths:
            yield slice(first, len(lengths))

    def clear(self) -> None:
        self._results.clear()
        self._bytes = 0

    def dummy_run(self) -> Sequence[Tensor]:
        """Encode the largest batch that there can be, and return its items' embeddings."""
        largest = self.encoder.largest
        if self.encoder.kind == "text":
            return self._encode_text([[0] * largest.length] * self._batch_size)
        values = self._like.new_zeros(self._batch_size, *largest.shape, dtype=torch.float32)
        return self._encode(values, largest.grid)

    def _add(self, items: dict[Key, Media]) -> None:
        first = next(iter(items.values()))
        if self.encoder.kind == "text":
            encoded = self._encode_text([item.token_ids for item in items.values()])
        else:
            values = np.stack([np.frombuffer(item.values, np.float32) for item in items.values()])
            encoded = self._encode(upload(values.reshape(-1, *first.shape), self._like), first.grid)
        for key, vectors in zip(items, encoded, strict=True):
            self._results[key] = vectors.clone()  # a view would keep its neighbours alive
            self._bytes += vectors.nbytes

    def _encode(self, values: Tensor, grid: tuple[int, ...]) -> Sequence[Tensor]:
        with any_shape_attention(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.encoder.encode(values.to(self._like.dtype), grid).unbind()

    def _encode_text(self, texts: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        ids, lengths = np.concatenate(texts), list(map(len, texts))
        prompts = Prompts(ids, np.zeros_like(ids), np.array(lengths), self._like)
        with any_shape_attention():
            return self.encoder.encode(prompts).split(lengths)
