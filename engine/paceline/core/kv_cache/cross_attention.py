"""The cache of an encoder's outputs. It has a fixed size, is filled on admission, and is never shared."""

from paceline.core.kv_cache.block_pool import BlockTable
from paceline.core.kv_cache.manager import CacheManager
from paceline.step import NewBlocks


class CrossAttentionManager(CacheManager):
    def max_blocks(self, length: int) -> int:
        return -(-self.group.span // self.limits.block_size)

    def admit(self, slot: int, hit: BlockTable) -> NewBlocks:
        self.tables[slot] = {}
        return self.allocate(slot, range(self.max_blocks(0)))

    def num_blocks_to_admit(self, hit: int, reused: int, length: int) -> int:
        return self.max_blocks(length)

    def reused_indices(self, hit: int) -> range:
        return range(0)

    def new_indices(self, length: int, new_length: int) -> range:
        return range(0)

    def publish(self, slot: int, hashes: list[bytes], indices: range) -> None:
        pass
