"""Finds the decoding sequences that share a prefix, from the blocks that they share (cascade attention)."""

from typing import NamedTuple

import numpy as np

from paceline.step import Limits, SchedulerOutput

MIN_PREFIX_TOKENS = 512
# Attending together takes one more launch, which pays if a step is spared reading so many keys.
MIN_SAVED_TOKENS = 16384


class PrefixGroup(NamedTuple):
    length: int  # in tokens
    sequences: np.ndarray  # their indices in the step

    @property
    def saved_tokens(self) -> int:
        return self.length * (len(self.sequences) - 1)


class PrefixFinder:
    """Keeps the host's copy of one full-attention group's block table."""

    def __init__(self, limits: Limits, group: int) -> None:
        self._group, self._block_size = group, limits.block_size
        self._table = np.zeros((limits.max_num_seqs, -(-limits.max_model_len // limits.block_size)), np.int32)
        self._min_blocks = min(-(-MIN_PREFIX_TOKENS // limits.block_size), self._table.shape[1])
        self._slots = b""
        self._groups: list[PrefixGroup] = []

    def update(self, step: SchedulerOutput) -> list[PrefixGroup]:
        """Take in a step's blocks. Return its groups of decoding sequences, the most worthwhile first.

        It returns the same list for as long as the groups cannot have changed.
        """
        for group, slot, start, blocks in step.new_blocks:
            if group == self._group:
                if start == 0:
                    self._table[slot] = 0
                self._table[slot, start : start + len(blocks)] = blocks
        # Only a request's admission shares blocks, so the same sequences have the same groups.
        slots = np.where(step.is_decode, step.slots, -1)
        if step.new_requests or slots.tobytes() != self._slots:
            self._slots, self._groups = slots.tobytes(), self._find_groups(step)
        return self._groups

    def _find_groups(self, step: SchedulerOutput) -> list[PrefixGroup]:
        blocks = np.where(step.is_decode, self._table[step.slots, self._min_blocks - 1], 0)
        groups = [
            group
            for sequences in _same_block(np.arange(len(blocks)), blocks)
            for group in self._best_split(step, sequences)
        ]
        if sum(group.saved_tokens for group in groups) < MIN_SAVED_TOKENS:
            return []
        return sorted(groups, key=lambda group: -group.saved_tokens)

    def _best_split(
        self, step: SchedulerOutput, sequences: np.ndarray, max_depth: int = 3
    ) -> list[PrefixGroup]:
        """Return these sequences as one group, or as smaller ones with longer prefixes if that saves more."""
        rows = self._table[
            step.slots[sequences], : int(step.seq_lens[sequences].min()) // self._block_size + 1
        ]
        is_shared = (rows[:, self._min_blocks :] == rows[0, self._min_blocks :]).all(0)
        is_shared &= rows[0, self._min_blocks :] != 0
        num_blocks = self._min_blocks + int(np.append(is_shared, False).argmin())
        whole = PrefixGroup(num_blocks * self._block_size, sequences)
        if not max_depth or len(sequences) == 2 or num_blocks == self._table.shape[1]:
            return [whole]
        branches = _same_block(sequences, self._table[step.slots[sequences], num_blocks])
        parts = [group for branch in branches for group in self._best_split(step, branch, max_depth - 1)]
        return parts if sum(group.saved_tokens for group in parts) > whole.saved_tokens else [whole]


def _same_block(sequences: np.ndarray, blocks: np.ndarray) -> list[np.ndarray]:
    """Group the sequences by their block, where several have the same one. Block 0 stands for none."""
    values, counts = np.unique(blocks, return_counts=True)
    return [sequences[blocks == block] for block in values[(counts > 1) & (values != 0)]]
