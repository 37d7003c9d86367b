"""The cache of an encoder's outputs. It is allocated and filled on admission, and is never shared."""

from paceline.core.kv_cache.block_pool import BlockTable
from paceline.core.kv_cache.manager import CacheManager
from paceline.core.sequence import Sequence
from paceline.step import NewBlocks


class CrossAttentionManager(CacheManager):
    def max_blocks(self, length: int) -> int:
        return -(-self.group.span // self.limits.block_size)

    def admit(self, slot: int, sequence: Sequence, hit: BlockTable) -> NewBlocks:
        self.tables[slot] = {}
        return self.allocate(slot, range(self._num_blocks(sequence)))

    def num_blocks_to_admit(self, sequence: Sequence, hit: int, reused: int, length: int) -> int:
        return self._num_blocks(sequence)

    def reused_indices(self, hit: int) -> range:
        return range(0)

    def new_indices(self, length: int, new_length: int) -> range:
        return range(0)

    def publish(self, slot: int, hashes: list[bytes], indices: range) -> None:
        pass

    def _num_blocks(self, sequence: Sequence) -> int:
        media = sequence.request.media
        return -(-(media[0].length if media else self.group.span) // self.limits.block_size)
