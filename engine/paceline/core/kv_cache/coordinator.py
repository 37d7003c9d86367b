"""The scheduler's view of the KV cache: every group's manager, acting together on one pool."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from paceline.core.kv_cache.block_pool import BlockKey, BlockPool, BlockTable
from paceline.core.kv_cache.cross_attention import CrossAttentionManager
from paceline.core.kv_cache.full_attention import FullAttentionManager
from paceline.core.kv_cache.local_attention import ChunkedAttentionManager, SlidingWindowManager
from paceline.core.kv_cache.manager import CacheManager
from paceline.core.kv_cache.offload import OffloadingPool
from paceline.core.kv_cache.recurrent_state import RecurrentStateManager
from paceline.core.sequence import Sequence
from paceline.step import KVCacheConfig, Limits, NewBlocks, SchedulerOutput

MANAGERS: dict[str, type[CacheManager]] = {
    "full": FullAttentionManager,
    "mla": FullAttentionManager,
    "sliding_window": SlidingWindowManager,
    "chunked": ChunkedAttentionManager,
    "cross": CrossAttentionManager,
    "recurrent": RecurrentStateManager,
}


class PrefixHit(NamedTuple):
    num_tokens: int
    num_host_tokens: int  # of those, the tokens from the first block that had to be swapped in


class KVCacheCoordinator:
    def __init__(self, limits: Limits, config: KVCacheConfig, enable_prefix_caching: bool) -> None:
        num_blocks, num_host_blocks = config.num_blocks, config.num_host_blocks
        self.offload = OffloadingPool(num_blocks, num_host_blocks) if num_host_blocks else None
        self.pool = self.offload or BlockPool(num_blocks)
        self.managers = [
            MANAGERS[group.kind](group_id, group, self.pool, limits)
            for group_id, group in enumerate(config.groups)
        ]
        # A hybrid model has one such group. It alone takes snapshots, which requests may wait for.
        self.recurrent = next(
            (each for each in self.managers if isinstance(each, RecurrentStateManager)), None
        )
        self.capacity = np.zeros(limits.max_num_seqs, np.int32)  # tokens that each slot has blocks for
        self.num_committed = np.zeros(limits.max_num_seqs, np.int32)  # blocks, as of each slot's `commit`
        self._num_published = [0] * limits.max_num_seqs
        self._block_size = limits.block_size
        self._caches_prefixes = enable_prefix_caching and bool(self.managers)
        self._new_blocks: list[NewBlocks] = []
        self._to_clear: dict[int, list[int]] = {}  # by slot, a hybrid's new attention blocks

    def longest_sequence(self, at_most: int) -> int:
        """Return how many tokens, up to `at_most`, one request may have if it gets the whole pool."""
        lengths = range(1, self._blocks_for(at_most) + 1)
        fitting = bisect_right(lengths, self.pool.num_blocks, key=self.max_blocks)
        return min(fitting * self._block_size, at_most)

    def max_blocks(self, length: int) -> int:
        """Return the most blocks that a request holds at once while it grows to `length` blocks."""
        return sum(manager.max_blocks(length) for manager in self.managers)

    def add_to_step(self, step: SchedulerOutput) -> None:
        """Add to a step what the worker must do to the cache."""
        step.new_blocks, self._new_blocks = self._new_blocks, []
        if self.recurrent:
            step.state_updates = self.recurrent.add_to_step(step)
            while self._to_clear:
                step.state_updates.cleared.extend(self._to_clear.popitem()[1])
        step.swaps = self.pool.take_swaps()

    def awaits_snapshot(self, sequence: Sequence) -> bool:
        """Return whether the sequence would skip more of its prompt if it waited for a running request."""
        if (
            not self.recurrent
            or not self.recurrent.is_promised(sequence, 0)
            or sequence.needs_prompt_logprobs
        ):
            return False
        return self.recurrent.is_promised(sequence, self._find_longest_hit(sequence, self.managers)[0])

    def looks_up(self, sequence: Sequence) -> bool:
        """Return whether the sequence may reuse a cached prefix."""
        return self._caches_prefixes and not sequence.needs_prompt_logprobs

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return self._find_longest_hit(sequence, self.managers)[0] * self._block_size

    def admit(self, slot: int, sequence: Sequence) -> PrefixHit | None:
        """Give the slot the sequence's cached prefix, or return None if the rest of it would not fit."""
        hit, tables = self._find_longest_hit(sequence, self.managers)
        length = self._blocks_for(len(sequence.tokens))
        needed = sum(not self.pool.in_use(block) for table in tables for block in table.values())
        for manager, table in zip(self.managers, tables, strict=True):
            needed += manager.num_blocks_to_admit(sequence, hit, len(table), length)
        if needed > self.pool.num_free_blocks:
            return None
        if self.recurrent and self._caches_prefixes:
            attention = [manager for manager in self.managers if manager is not self.recurrent]
            if attention:
                branch = self._find_longest_hit(sequence, attention)[0]
            else:
                branch = self.recurrent.remember_prompt(sequence)
            self.recurrent.plan_snapshots(slot, sequence, hit, branch)
        on_host = (
            index if manager.is_by_position else 0
            for manager, table in zip(self.managers, tables, strict=True)
            for index, block in table.items()
            if block < 0
        )
        first_on_host = min(on_host, default=hit)
        self.pool.claim(tables)
        for manager, table in zip(self.managers, tables, strict=True):
            if new_blocks := manager.admit(slot, sequence, table):
                self._new_blocks.append(new_blocks)
        self.capacity[slot] = hit * self._block_size
        self.num_committed[slot] = self._num_published[slot] = hit
        return PrefixHit(hit * self._block_size, (hit - first_on_host) * self._block_size)

    def allocate(self, slot: int, num_tokens: int) -> bool:
        """Give the slot blocks for `num_tokens` tokens in all. Return False if the pool has too few."""
        length, new_length = int(self.capacity[slot]) // self._block_size, self._blocks_for(num_tokens)
        wanted = [manager.new_indices(length, new_length) for manager in self.managers]
        if sum(map(len, wanted)) > self.pool.num_free_blocks:
            return False
        for manager, indices in zip(self.managers, wanted, strict=True):
            if indices:
                self._new_blocks.append(manager.allocate(slot, indices))
                if self.recurrent:
                    self._to_clear.setdefault(slot, []).extend(self._new_blocks[-1].blocks)
        self.capacity[slot] = new_length * self._block_size
        return True

    def publish(self, slot: int, sequence: Sequence, num_tokens: int) -> None:
        """Enter the full blocks of the slot's first `num_tokens` tokens in the prefix cache.

        The step that computes them only has to be scheduled. Steps run in order, and within a step each
        layer writes its cache before it reads it, so a request of the very same step may reuse them.
        """
        indices = range(self._num_published[slot], num_tokens // self._block_size)
        if self._caches_prefixes and indices:
            hashes = sequence.block_hashes(indices.stop, self._block_size)
            for manager in self.managers:
                manager.publish(slot, hashes, indices)
            self._num_published[slot] = indices.stop

    def commit(self, slot: int, sequence: Sequence, num_tokens: int) -> None:
        """Note that no later step computes the slot's first `num_tokens` again, and free what none reads."""
        num_blocks = num_tokens // self._block_size
        if num_blocks > self.num_committed[slot]:
            self.publish(slot, sequence, num_tokens)
            for manager in self.managers:
                manager.commit(slot, num_blocks)
            self.num_committed[slot] = num_blocks

    def free(self, slot: int) -> None:
        for manager in self.managers:
            manager.free(slot)
        self._new_blocks = [each for each in self._new_blocks if each.slot != slot]
        self._to_clear.pop(slot, None)

    def prefix_keys(self, sequence: Sequence) -> list[BlockKey]:
        """Return the keys that the pool must have for the sequence to compute only its last block."""
        hit = self._longest_possible_hit(sequence)
        hashes = sequence.block_hashes(hit, self._block_size)
        return [key for manager in self.managers for key in manager.reused_keys(hashes, hit)]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _longest_possible_hit(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - 1) // self._block_size  # the last token must be computed, for logits

    def _find_longest_hit(
        self, sequence: Sequence, managers: list[CacheManager]
    ) -> tuple[int, list[BlockTable]]:
        """Return the most blocks that every group can skip, and the blocks that each reuses for that."""
        hit = self._longest_possible_hit(sequence) if self.looks_up(sequence) else 0
        hashes = sequence.block_hashes(hit, self._block_size)
        tables: list[BlockTable] = []
        while len(tables) < len(managers):
            own_hit, table = managers[len(tables)].find_longest_hit(hashes, hit)
            if own_hit < hit and tables:  # the earlier groups may need other blocks for a shorter prefix
                tables = []
            else:
                tables.append(table)
            hit = own_hit
        return hit, tables
