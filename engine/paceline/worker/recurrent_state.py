"""Where a hybrid model's recurrent states lie in the KV cache's blocks, and the copies between them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.layers.copies import upload
from paceline.layers.recurrent.base import RecurrentLayer, StatePart
from paceline.step import StateUpdates
from paceline_kernels.recurrent.state import Paged

MAX_COPY_BYTES = 256 << 20  # a copy passes through a temporary tensor


class StateLayout:
    """A state is a list of blocks. Each holds pages of one shape, layer after layer."""

    def __init__(self, layers: Sequence[RecurrentLayer], max_decode_len: int) -> None:
        self._parts = {layer: layer.plan_state(max_decode_len) for layer in layers}
        # How many pages a state has of each shape, which is given as a part of one page.
        self._num_pages: Counter[StatePart] = Counter()
        for parts in self._parts.values():
            for part in parts:
                self._num_pages[_one_page(part)] += part.num_pages
        self.min_block_bytes = max(map(_page_bytes, self._num_pages), default=0)

    def num_blocks(self, block_bytes: int) -> int:
        """Return how many blocks of this size one state takes."""
        return sum(self._blocks_for(page, block_bytes) for page in self._num_pages)

    def fit_in(self, num_blocks: int) -> bool:
        """Raise `min_block_bytes` until a state takes at most so many blocks. Return whether it can."""
        largest = max(_page_bytes(page) * count for page, count in self._num_pages.items())
        sizes = range(self.min_block_bytes, largest)
        self.min_block_bytes += bisect_left(sizes, True, key=lambda size: self.num_blocks(size) <= num_blocks)
        return self.num_blocks(self.min_block_bytes) <= num_blocks

    def bind(self, blocks: Tensor) -> None:
        """Give each layer its pages of the pool, which is [blocks, bytes]."""
        block_bytes, first_block, unused = blocks.shape[1], 0, {}
        for page in self._num_pages:
            per_block = block_bytes // _page_bytes(page)
            words = blocks.view(page.dtype)
            pages = words[0, : per_block * math.prod(page.page_shape)].view(per_block, *page.page_shape)
            # Kernels are compiled for the stride, so the pool of dummy runs must have the real pool's.
            pages = pages.as_strided((len(blocks), *pages.shape), (words.shape[1], *pages.stride()))
            unused[page] = Paged(pages, first_block * per_block)
            first_block += self._blocks_for(page, block_bytes)
        for layer, parts in self._parts.items():
            own = []
            for part in parts:
                own.append(unused[_one_page(part)])
                unused[_one_page(part)] = own[-1]._replace(first=own[-1].first + part.num_pages)
            layer.bind_state(own)

    def _blocks_for(self, page: StatePart, block_bytes: int) -> int:
        return -(-self._num_pages[page] // (block_bytes // _page_bytes(page)))


def apply_state_updates(pool: Tensor, updates: StateUpdates) -> None:
    """Clear and copy blocks of a pool that is [columns, blocks, column size]."""
    if not (updates.cleared or updates.restores):
        return
    words = pool.view(torch.uint8).view(torch.int64)  # wide words copy faster
    if updates.cleared:
        words.index_fill_(1, upload(np.array(updates.cleared), pool), 0)
    if updates.restores:
        pairs = upload(np.array(updates.restores).T.copy(), pool)
        for sources, targets in pairs.split(max(MAX_COPY_BYTES // words[:, 0].nbytes, 1), dim=1):
            words.index_copy_(1, targets, words.index_select(1, sources))


def _one_page(part: StatePart) -> StatePart:
    return part._replace(num_pages=1)


def _page_bytes(part: StatePart) -> int:
    return math.prod(part.page_shape) * part.dtype.itemsize
