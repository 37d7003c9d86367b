"""KV cache offloading: a pool in host memory keeps what the device's pool evicts, under the same keys."""

from paceline.core.kv_cache.block_pool import BlockKey, BlockPool, BlockTable
from paceline.step import Swaps


class OffloadingPool(BlockPool):
    """`find` gives a block that is only on the host as its negated number there, and `claim` swaps it in."""

    def __init__(self, num_blocks: int, num_host_blocks: int) -> None:
        super().__init__(num_blocks)
        self.host = BlockPool(num_host_blocks)
        self._swaps = Swaps([], [])

    def in_use(self, block: int) -> bool:
        return block > 0 and super().in_use(block)

    def find(self, key: BlockKey) -> int | None:
        host_block = self.host.find(key)
        return super().find(key) or (host_block and -host_block)

    def take(self) -> int:
        evicted_key = self.key_of(next(iter(self._free)))
        if evicted_key is not None and (host_block := self.save(evicted_key)):
            self.host.release([host_block])
        return super().take()

    def claim(self, tables: list[BlockTable]) -> None:
        on_host = [(table, index, -block) for table in tables for index, block in table.items() if block < 0]
        # Hold every hit first, since making room for one could evict another.
        super().claim([{index: block for index, block in table.items() if block > 0} for table in tables])
        for _, _, host_block in on_host:
            self.host.share(host_block)
        for table, index, host_block in on_host:
            table[index] = self.take()
            key = self.host.key_of(host_block)
            assert key
            self.publish(table[index], key)
            self._swaps.to_device.append((table[index], host_block))

    def save(self, key: BlockKey) -> int | None:
        """Return a host block that holds this key once the pending swaps have run, with a reference taken.

        Return None if the key is not cached, or if the host has no room.
        """
        if host_block := self.host.find(key):
            self.host.share(host_block)
        elif (block := super().find(key)) and self.host.num_free_blocks:
            host_block = self.host.take()
            self.host.share(host_block)  # the swap has a reference of its own
            self.host.publish(host_block, key)
            self._swaps.to_host.append((block, host_block))
        return host_block

    def take_swaps(self) -> Swaps | None:
        if not any(self._swaps):
            return None
        swaps, self._swaps = self._swaps, Swaps([], [])
        # Reversed, so that a prefix is evicted after what follows it.
        self.host.release(host_block for _, host_block in swaps.to_host + swaps.to_device[::-1])
        return swaps

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self.host.reset_prefix_cache()
