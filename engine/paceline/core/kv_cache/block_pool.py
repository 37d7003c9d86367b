"""Reference-counted blocks, and the prefix cache: a free block is found by its key until it is reused."""

from collections import OrderedDict
from collections.abc import Iterable

from paceline.step import Swaps

BlockKey = tuple[int, bytes]  # a group, and a hash of what decides the block's contents
BlockTable = dict[int, int]  # one request's blocks in one group, by their index in the sequence


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * (num_blocks + 1)
        self._free = OrderedDict.fromkeys(range(1, num_blocks + 1))  # the next to be evicted comes first
        self._blocks_by_key: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks that no request holds."""
        return len(self._free)

    def in_use(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def find(self, key: BlockKey) -> int | None:
        return self._blocks_by_key.get(key)

    def key_of(self, block: int) -> BlockKey | None:
        return self._keys.get(block)

    def take(self) -> int:
        """Allocate a block, evicting the least recently used cached one if no blank one is left."""
        block, _ = self._free.popitem(last=False)
        if block in self._keys:
            del self._blocks_by_key[self._keys.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a reference to a block."""
        self._free.pop(block, None)
        self._ref_counts[block] += 1

    def claim(self, tables: list[BlockTable]) -> None:
        """Add a reference to every block of a prefix cache hit."""
        for table in tables:
            for block in table.values():
                self.share(block)

    def release(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each block. Of those that become free, the first is evicted first."""
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._free[block] = None
                if block not in self._keys:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: BlockKey) -> None:
        """Enter a block in the prefix cache, unless another already has its key."""
        if self._blocks_by_key.setdefault(key, block) == block:
            self._keys[block] = key
        else:  # a hybrid recomputed it to take a snapshot, which is of no use once this is evicted
            self.touch([key])

    def touch(self, keys: Iterable[BlockKey]) -> None:
        """Make the free blocks with these keys the last to be evicted."""
        for block in filter(None, map(self._blocks_by_key.get, keys)):
            if block in self._free:
                self._free.move_to_end(block)

    def discard(self, keys: Iterable[BlockKey]) -> None:
        """Take the free blocks with these keys out of the prefix cache, and make them the next to be used."""
        for block in filter(None, map(self._blocks_by_key.get, keys)):
            if block in self._free:
                del self._blocks_by_key[self._keys.pop(block)]
                self._free.move_to_end(block, last=False)

    def take_swaps(self) -> Swaps | None:
        """Return the copies that must run before the next step. Only an offloading pool has any."""
        return None

    def reset_prefix_cache(self) -> None:
        self._blocks_by_key.clear()
        self._keys.clear()
