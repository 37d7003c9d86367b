"""The cache of layers that attend to the whole sequence. MLA's differs only in the shape of its pages."""

from paceline.core.kv_cache.manager import CacheManager


class FullAttentionManager(CacheManager):
    def max_blocks(self, length: int) -> int:
        return length

    def reused_indices(self, hit: int) -> range:
        return range(hit)

    def new_indices(self, length: int, new_length: int) -> range:
        return range(length, new_length)

    def publish(self, slot: int, hashes: list[bytes], indices: range) -> None:
        table = self.tables[slot]
        for index in indices:
            self.pool.publish(table[index], (self.group_id, hashes[index]))
