"""Reference-counted cache blocks. A free block can still be found by its key, until it is reused."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from paceline.step import Moves


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * (size + 1)
        self._free = OrderedDict.fromkeys(range(1, size + 1))  # the next to be reused comes first
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def in_use(self, block: int) -> bool:
        return self._users[block] > 0

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def key_of(self, block: int) -> Hashable | None:
        return self._keys.get(block)

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self._users[block] += 1

    def claim(self, tables: list[dict[int, int]]) -> None:
        """Share the blocks that `find` gave."""
        for table in tables:
            for block in table.values():
                self.share(block)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None
                if block not in self._keys:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: Hashable) -> None:
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def take_moves(self) -> Moves | None:
        """Copies that the worker must be given before any later step. This pool needs none."""
        return None

    def forget_keys(self) -> None:
        self._by_key.clear()
        self._keys.clear()
