"""A second pool, in host memory. It keeps what the device's pool evicts, under the same keys."""

from collections.abc import Hashable

from paceline.core.kv_cache.block_pool import BlockPool
from paceline.step import Moves


class OffloadingPool(BlockPool):
    """A block of the host's pool is called a slot. `find` gives its number negated."""

    def __init__(self, size: int, slots: int) -> None:
        super().__init__(size)
        self.host = BlockPool(slots)
        self._moves = Moves([], [])

    def in_use(self, block: int) -> bool:
        return block > 0 and super().in_use(block)

    def find(self, key: Hashable) -> int | None:
        slot = self.host.find(key)
        return super().find(key) or (slot and -slot)

    def take(self) -> int:
        if (key := self.key_of(next(iter(self._free)))) is not None and (slot := self.save(key)):
            self.host.release([slot])
        return super().take()

    def claim(self, tables: list[dict[int, int]]) -> None:
        absent = [(table, index, -block) for table in tables for index, block in table.items() if block < 0]
        # Hold every hit first, since making room for one could evict another.
        super().claim([{index: block for index, block in table.items() if block > 0} for table in tables])
        for _, _, slot in absent:
            self.host.share(slot)
        for table, index, slot in absent:
            table[index] = self.take()
            self.publish(table[index], self.host.key_of(slot))
            self._moves.loads.append((table[index], slot))

    def save(self, key: Hashable) -> int | None:
        """Hold a slot that has this key's block after the next moves, if there is the block and the room."""
        if slot := self.host.find(key):
            self.host.share(slot)
        elif (block := super().find(key)) and self.host.free:
            slot = self.host.take()
            self.host.share(slot)  # once more, for the move
            self.host.publish(slot, key)
            self._moves.saves.append((block, slot))
        return slot

    def take_moves(self) -> Moves | None:
        if not any(self._moves):
            return None
        moves, self._moves = self._moves, Moves([], [])
        self.host.release(slot for _, slot in moves.saves + moves.loads[::-1])  # a prefix outlives the rest
        return moves

    def forget_keys(self) -> None:
        super().forget_keys()
        self.host.forget_keys()
