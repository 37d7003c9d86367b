"""The interface of a cache group's manager."""

from abc import ABC, abstractmethod

from paceline.core.kv_cache.block_pool import BlockKey, BlockPool, BlockTable
from paceline.core.sequence import Sequence
from paceline.step import KVCacheGroup, Limits, NewBlocks


class CacheManager(ABC):
    """Keeps one group's block table for every running request.

    Lengths are in whole blocks: a sequence of `length` has the indices 0 to `length` - 1.
    """

    is_by_position = True  # whether a table's entry i holds the sequence's block i

    def __init__(self, group_id: int, group: KVCacheGroup, pool: BlockPool, limits: Limits) -> None:
        self.group_id, self.group, self.pool, self.limits = group_id, group, pool, limits
        self.tables: dict[int, BlockTable] = {}  # by slot

    @abstractmethod
    def max_blocks(self, length: int) -> int:
        """Return the most blocks that a request holds at once while it grows to `length`."""

    @abstractmethod
    def reused_indices(self, hit: int) -> range:
        """Return the blocks that must be cached for a request to skip its first `hit`."""

    @abstractmethod
    def new_indices(self, length: int, new_length: int) -> range:
        """Return the blocks to allocate for a request to grow from `length` to `new_length`."""

    @abstractmethod
    def publish(self, slot: int, hashes: list[bytes], indices: range) -> None:
        """Enter blocks that are full, or that a scheduled step fills, in the prefix cache."""

    def reused_keys(self, hashes: list[bytes], hit: int) -> list[BlockKey]:
        """Return the keys of the blocks in `reused_indices`."""
        return [(self.group_id, hashes[index]) for index in self.reused_indices(hit)]

    def commit(self, slot: int, num_computed_blocks: int) -> None:  # noqa: B027
        """Note that no later step computes the first `num_computed_blocks` blocks again."""

    def num_blocks_to_admit(self, sequence: Sequence, hit: int, reused: int, length: int) -> int:
        """Return the free blocks that a request needs to get from `hit` to `length`, beside `reused` ones."""
        return min(len(self.new_indices(hit, length)), self.max_blocks(length) - reused)

    def admit(self, slot: int, sequence: Sequence, hit: BlockTable) -> NewBlocks | None:
        """Start a request's table with its prefix cache hit, which the caller has claimed."""
        self.tables[slot] = hit
        return NewBlocks(self.group_id, slot, min(hit), list(hit.values())) if hit else None

    def find_longest_hit(self, hashes: list[bytes], longest: int) -> tuple[int, BlockTable]:
        """Return the longest prefix, up to `longest`, that this group can skip, and the blocks it reuses."""
        table: BlockTable = {}
        while True:
            for index in self.reused_indices(longest):
                if (block := self.pool.find((self.group_id, hashes[index]))) is None:
                    longest, table = index, {}  # every longer prefix needs this block too
                    break
                table[index] = block
            else:
                return longest, table

    def allocate(self, slot: int, indices: range) -> NewBlocks:
        blocks = [self.pool.take() for _ in indices]
        self.tables[slot].update(zip(indices, blocks, strict=True))
        return NewBlocks(self.group_id, slot, indices.start, blocks)

    def free(self, slot: int) -> None:
        # Reversed, so that a prefix is evicted after what follows it.
        self.pool.release(reversed(self.tables.pop(slot).values()))
