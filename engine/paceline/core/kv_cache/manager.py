"""Each row's blocks: one table for each group of layers, all drawn from one pool, with prefix reuse."""

import numpy as np

from paceline.core.kv_cache.block_pool import BlockPool
from paceline.core.kv_cache.offload import OffloadingPool
from paceline.core.sequence import Sequence
from paceline.step import BlockGrant, CacheLayout, Limits


class BlockTables:
    def __init__(self, limits: Limits, layout: CacheLayout, prefix_caching: bool) -> None:
        self.offload = OffloadingPool(layout.blocks, layout.host_blocks) if layout.host_blocks else None
        self.pool = self.offload or BlockPool(layout.blocks)
        self.capacity = np.zeros(limits.rows, np.int32)  # tokens that each row has room for
        self.sealed = np.zeros(limits.rows, np.int32)  # whole blocks known to be written
        self._size = limits.block_size
        self._windows = layout.windows
        self._cross_blocks = layout.cross_blocks(limits.block_size)
        self._prefix_caching = prefix_caching and bool(layout.windows)
        # By row, then group: {index in the table: block}. Entries behind a window are gone.
        self._tables: list[list[dict[int, int]]] = [[] for _ in range(limits.rows)]
        self._cross: dict[int, list[int]] = {}  # by row. They are filled on admission, and never shared.
        self._grants: list[BlockGrant] = []

    def take_grants(self) -> list[BlockGrant]:
        grants, self._grants = self._grants, []
        return grants

    def open(self, row: int, sequence: Sequence) -> int | None:
        """Give the row its cached prefix and return that length, or None if the rest would not fit."""
        length = len(sequence.tokens)
        hit, tables = self._longest_prefix(sequence)
        revived = sum(not self.pool.in_use(block) for table in tables for block in table.values())
        if (self._blocks_for(length) - hit) * len(tables) + revived + self._cross_blocks > self.pool.free:
            return None
        absent = (index for table in tables for index, block in table.items() if block < 0)
        sequence.loaded_tokens = (hit - min(absent, default=hit)) * self._size
        self.pool.claim(tables)
        for group, table in enumerate(tables):
            if table:
                self._grants.append(BlockGrant(group, row, hit - len(table), list(table.values())))
        if self._cross_blocks:
            self._cross[row] = [self.pool.take() for _ in range(self._cross_blocks)]
            self._grants.append(BlockGrant(len(tables), row, 0, self._cross[row]))
        self._tables[row], self.capacity[row], self.sealed[row] = tables, hit * self._size, hit
        return hit * self._size

    def grow(self, row: int, tokens: int) -> bool:
        """Make room for so many tokens, if the pool can."""
        indices = range(int(self.capacity[row]) // self._size, self._blocks_for(tokens))
        if len(indices) * len(self._windows) > self.pool.free:
            return False
        for group, table in enumerate(self._tables[row]):
            blocks = [self.pool.take() for _ in indices]
            table.update(zip(indices, blocks, strict=True))
            self._grants.append(BlockGrant(group, row, indices.start, blocks))
        self.capacity[row] = indices.stop * self._size
        return True

    def seal(self, row: int, sequence: Sequence, blocks: int) -> None:
        """The row's first `blocks` blocks are written: publish them, and free those behind a window."""
        before = int(self.sealed[row])
        for group, table in enumerate(self._tables[row]):
            if self._prefix_caching:
                keys = sequence.block_keys(blocks, self._size)
                for index in range(before, blocks):
                    self.pool.publish(table[index], (group, keys[index]))
            behind = range(self._first_read(group, before), self._first_read(group, blocks))
            self.pool.release(table.pop(index) for index in behind)
        self.sealed[row] = blocks

    def close(self, row: int) -> None:
        for table in self._tables[row]:
            self.pool.release(reversed(table.values()))  # a prefix outlives what follows it
        self.pool.release(self._cross.pop(row, ()))
        self._tables[row] = []
        self._grants = [grant for grant in self._grants if grant.row != row]

    def prefix_keys(self, sequence: Sequence) -> list[tuple[int, bytes]]:
        """What the pool must find for the sequence to compute only its last block."""
        hit = (len(sequence.tokens) - 1) // self._size
        keys, groups = sequence.block_keys(hit, self._size), range(len(self._windows))
        return [(group, key) for group in groups for key in keys[self._first_read(group, hit) : hit]]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _first_read(self, group: int, blocks: int) -> int:
        """The first block that the token after `blocks` whole blocks attends to."""
        window = self._windows[group]
        return 0 if window is None else max(blocks * self._size - window + 1, 0) // self._size

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, list[dict[int, int]]]:
        """The most blocks that every group can serve. The last token is always left to compute."""
        reuse = self._prefix_caching and not sequence.scores_prompt
        hit = (len(sequence.tokens) - 1) // self._size if reuse else 0
        keys = sequence.block_keys(hit, self._size)
        tables: list[dict[int, int]] = []
        while len(tables) < len(self._windows):
            group, table = len(tables), {}
            for index in range(self._first_read(group, hit), hit):
                block = self.pool.find((group, keys[index]))
                if block is None:
                    hit, tables = index, []
                    break
                table[index] = block
            else:
                tables.append(table)
        return hit, tables
