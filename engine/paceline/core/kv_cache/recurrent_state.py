"""The state of recurrent layers, and prefix caching for it by snapshots.

A running request owns `group.span` blocks, whatever its length. A snapshot is its state at a block boundary,
which the layers write to as many further blocks while they pass that position. The snapshot is then found
and evicted like any other cached blocks, and a request that hits it starts from a copy.

Snapshots are large, so they are taken only if blocks are free, and only where reuse is likely:

- where a prompt branches off a prefix that attention has cached, such as after a system prompt. A model
  without attention remembers the hashes of its recent prompts for this;
- at the end of a prompt, before its generation prompt;
- at each block boundary of a reply. Each of these replaces the one before, so the last is at its end.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.core.kv_cache.block_pool import BlockKey, BlockPool, BlockTable
from paceline.core.kv_cache.manager import CacheManager
from paceline.core.sequence import Sequence
from paceline.step import MAX_OPEN_SNAPSHOTS, KVCacheGroup, Limits, NewBlocks, SchedulerOutput, StateUpdates

NEVER = np.iinfo(np.int32).max
MAX_REMEMBERED_BLOCKS = 1 << 16


class OpenSnapshot(NamedTuple):
    """A snapshot that steps may still write: the token before it could be a draft that gets rejected."""

    position: int
    blocks: list[int]


@dataclass
class SnapshotPlan:
    """One running request's snapshots."""

    sequence: Sequence
    promised: dict[int, bytes]  # those of its prompt that are yet to be published: prefix hashes, by position
    reply_start: int  # the position of its reply's first
    open: dict[int, OpenSnapshot] = field(default_factory=dict)  # by their row of the worker's table
    prompt_keys: list[BlockKey] = field(default_factory=list)  # of those that it has published
    reply_keys: list[BlockKey] = field(default_factory=list)

    def next_position(self, after: int, block_size: int) -> int:
        in_reply = max(self.reply_start, after + block_size)
        return min((position for position in self.promised if position > after), default=in_reply)

    def open_positions(self) -> list[int]:
        return [self.open[row].position if row in self.open else 0 for row in range(MAX_OPEN_SNAPSHOTS)]


class RecurrentStateManager(CacheManager):
    is_by_position = False

    def __init__(self, group_id: int, group: KVCacheGroup, pool: BlockPool, limits: Limits) -> None:
        super().__init__(group_id, group, pool, limits)
        self._plans: dict[int, SnapshotPlan] = {}  # by slot; none without prefix caching
        self._next_snapshot = np.full(limits.max_num_seqs, NEVER, np.int32)  # a position, by slot
        self._promised: set[bytes] = set()  # the prefix hashes of all plans
        self._recent_prefixes: OrderedDict[bytes, None] = OrderedDict()  # hashes, the oldest first
        self._updates = StateUpdates([], [], {})

    def max_blocks(self, length: int) -> int:
        return 2 * self.group.span  # the state, and a snapshot that it starts from or must finish

    def num_blocks_to_admit(self, sequence: Sequence, hit: int, reused: int, length: int) -> int:
        return self.group.span

    def new_indices(self, length: int, new_length: int) -> range:
        return range(0)

    def reused_indices(self, hit: int) -> range:
        return range(self.group.span if hit else 0)

    def reused_keys(self, hashes: list[bytes], hit: int) -> list[BlockKey]:
        return [self._key(hashes[hit - 1], index) for index in self.reused_indices(hit)]

    def find_longest_hit(self, hashes: list[bytes], longest: int) -> tuple[int, BlockTable]:
        for hit in range(longest, 0, -1):
            if self.pool.find(self._key(hashes[hit - 1], 0)):
                blocks = [block for key in self.reused_keys(hashes, hit) if (block := self.pool.find(key))]
                if len(blocks) == self.group.span:
                    return hit, dict(enumerate(blocks))
        return 0, {}

    def admit(self, slot: int, sequence: Sequence, hit: BlockTable) -> NewBlocks:
        self.tables[slot] = {}
        own = self.allocate(slot, range(self.group.span))
        self._updates.restores.extend(zip(hit.values(), own.blocks, strict=False))
        self._updates.snapshot_positions[slot] = [0] * MAX_OPEN_SNAPSHOTS
        return own

    def publish(self, slot: int, hashes: list[bytes], indices: range) -> None:
        """Do nothing. Unlike keys and values, a snapshot cannot be read in the step that writes it."""

    def commit(self, slot: int, num_computed_blocks: int) -> None:
        """Publish the snapshots that no later step writes."""
        if not (plan := self._plans.get(slot)):
            return
        block_size = self.limits.block_size
        for row, (position, blocks) in list(plan.open.items()):
            if (length := position // block_size) > num_computed_blocks:
                continue
            del plan.open[row]
            keys = self.reused_keys(plan.sequence.block_hashes(length, block_size), length)
            for block, key in zip(blocks, keys, strict=True):
                self.pool.publish(block, key)
            self.pool.release(blocks)
            if position in plan.promised:
                self._promised.discard(plan.promised.pop(position))
                plan.prompt_keys += keys
            else:
                self.pool.discard(plan.reply_keys)
                plan.reply_keys = [key for key in map(self.pool.key_of, blocks) if key]

    def free(self, slot: int) -> None:
        super().free(slot)
        self._next_snapshot[slot] = NEVER
        if plan := self._plans.pop(slot, None):
            self._promised.difference_update(plan.promised.values())
            self.pool.release(block for snapshot in plan.open.values() for block in snapshot.blocks)
            self.pool.touch(plan.prompt_keys + plan.reply_keys)  # to last as long as its keys and values

    def is_promised(self, sequence: Sequence, hit: int) -> bool:
        """Return whether a running request is about to snapshot more of the sequence than `hit` blocks."""
        if not self._promised:
            return False
        longest = (len(sequence.tokens) - 1) // self.limits.block_size
        hashes = sequence.block_hashes(longest, self.limits.block_size)
        return not self._promised.isdisjoint(hashes[hit:longest])

    def remember_prompt(self, sequence: Sequence) -> int:
        """Return how many blocks a prompt has in common with recent ones, and count it among them."""
        length = (len(sequence.request.prompt) - 1) // self.limits.block_size
        hashes, recent = sequence.block_hashes(length, self.limits.block_size)[:length], self._recent_prefixes
        common = next((index for index, each in enumerate(hashes) if each not in recent), length)
        for each in reversed(hashes):  # so that a prefix outlasts what follows it
            recent[each] = None
            recent.move_to_end(each)
        while len(recent) > MAX_REMEMBERED_BLOCKS:
            recent.popitem(last=False)
        return common

    def plan_snapshots(self, slot: int, sequence: Sequence, hit: int, branch: int) -> None:
        """Plan a new request's snapshots. It hit `hit` blocks, and leaves earlier prompts after `branch`."""
        block_size, request = self.limits.block_size, sequence.request
        prompt_end = (len(request.prompt) - max(request.generation_prompt_len, 1)) // block_size
        promised = {
            length * block_size: sequence.block_hashes(length, block_size)[length - 1]
            for length in (branch, prompt_end)
            if length > hit
        }
        reply_start = -(-len(sequence.tokens) // block_size) * block_size
        self._plans[slot] = plan = SnapshotPlan(sequence, promised, reply_start)
        self._promised.update(promised.values())
        self._next_snapshot[slot] = plan.next_position(hit * block_size, block_size)

    def add_to_step(self, step: SchedulerOutput) -> StateUpdates:
        """Open the snapshots that a step may reach. Call it once the step has its own blocks."""
        for index in (step.seq_lens >= self._next_snapshot[step.slots]).nonzero()[0].tolist():
            slot = int(step.slots[index])
            while (position := int(self._next_snapshot[slot])) <= step.seq_lens[index]:
                self._open_snapshot(step, slot, position)
                self._next_snapshot[slot] = self._plans[slot].next_position(position, self.limits.block_size)
        updates, self._updates = self._updates, StateUpdates([], [], {})
        self.pool.release(source for source, _ in updates.restores)
        return updates

    def _open_snapshot(self, step: SchedulerOutput, slot: int, position: int) -> None:
        plan, span = self._plans[slot], self.group.span
        row = next((row for row in range(MAX_OPEN_SNAPSHOTS) if row not in plan.open), None)
        has_one_of_reply = any(each.position >= plan.reply_start for each in plan.open.values())
        if row is None or has_one_of_reply or self.pool.num_free_blocks < span:
            self._promised.discard(plan.promised.pop(position, b""))
            return
        plan.open[row] = OpenSnapshot(position, [self.pool.take() for _ in range(span)])
        step.new_blocks.append(NewBlocks(self.group_id, slot, (1 + row) * span, plan.open[row].blocks))
        self._updates.snapshot_positions[slot] = plan.open_positions()

    def _key(self, prefix_hash: bytes, index: int) -> BlockKey:
        return self.group_id, prefix_hash + b"%d" % index
