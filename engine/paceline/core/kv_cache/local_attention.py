"""The caches of layers that attend only to recent tokens. A request holds no block that it has passed."""

from abc import abstractmethod
from itertools import takewhile

from paceline.core.kv_cache.full_attention import FullAttentionManager


class LocalAttentionManager(FullAttentionManager):
    """No token attends to more than `group.span` tokens, itself included."""

    @abstractmethod
    def first_attended(self, position: int) -> int:
        """Return the first position that the token at `position` attends to."""

    def max_blocks(self, length: int) -> int:
        limits = self.limits
        in_flight = limits.queue_depth * (limits.max_drafts + 1)
        behind = self.group.span - 1
        # Blocks are freed as of the last block boundary, which a step may start up to a block beyond.
        ahead = limits.block_size - 1 + max(limits.max_num_batched_tokens, in_flight)
        return min(length, -(-behind // limits.block_size) + -(-ahead // limits.block_size))

    def reused_indices(self, hit: int) -> range:
        return range(self._first_needed_block(hit), hit)

    def commit(self, slot: int, num_computed_blocks: int) -> None:
        """Free the blocks that no later token reads."""
        table, first = self.tables[slot], self._first_needed_block(num_computed_blocks)
        skipped = list(takewhile(lambda index: index < first, table))
        self.pool.release(map(table.pop, skipped))

    def _first_needed_block(self, num_computed_blocks: int) -> int:
        block_size = self.limits.block_size
        return self.first_attended(num_computed_blocks * block_size) // block_size


class SlidingWindowManager(LocalAttentionManager):
    def first_attended(self, position: int) -> int:
        return max(position - self.group.span + 1, 0)


class ChunkedAttentionManager(LocalAttentionManager):
    """Positions are cut into chunks of `group.span`, and a token attends only within its own."""

    def first_attended(self, position: int) -> int:
        return position - position % self.group.span
