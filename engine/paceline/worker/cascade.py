"""Cascade attention: sequences that share a long prefix decode against it together, so it is read once."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.step import Limits, SchedulerOutput, run_offsets
from paceline.worker.inputs import BatchShape
from paceline.worker.kv_cache import BlockTableId
from paceline.worker.shared_prefixes import PrefixFinder, PrefixGroup
from paceline_kernels.attention.jobs import AttentionJobs, JobPlanner, PrefixJobs
from paceline_kernels.attention.shared_prefix import SharedPrefix, max_prefix_jobs, prefix_tables


class Cascade:
    """Serves the full-attention layers of one shape. `groups` are their entries of a batch's metadata."""

    def __init__(self, planner: JobPlanner, groups: set[int], finder: PrefixFinder) -> None:
        self._planner, self._groups, self._finder = planner, groups, finder
        # The last tables, and all that they were made from.
        self._tables: Sequence[np.ndarray] = ()
        self._prefix_groups: list[PrefixGroup] = []
        self._sizes = b"", 0

    @classmethod
    def of(
        cls,
        layers: Sequence[Attention],
        metadata: Sequence[tuple[BlockTableId, JobPlanner | None]],
        limits: Limits,
    ) -> Self | None:
        """Return None if no layer can attend so."""
        full = sorted({layer.metadata_index for layer in layers if layer.spec.group.kind == "full"})
        table_id, planner = metadata[full[0]] if full else (None, None)
        if not (table_id and planner and planner.prefix_tile):
            return None
        groups = {group for group in full if metadata[group][1] == planner}
        return cls(planner, groups, PrefixFinder(limits, table_id.group))

    def max_jobs(self, shape: BatchShape) -> int:
        return max_prefix_jobs(self._planner, shape.num_logits)

    def lay_out(self, step: SchedulerOutput, shape: BatchShape) -> Sequence[np.ndarray]:
        """Return the tables for a step that runs in `shape`, or nothing if too little is shared."""
        if not (groups := self._finder.update(step)):
            return ()
        sizes = step.query_lens.tobytes(), self.max_jobs(shape)
        if groups is not self._prefix_groups or sizes != self._sizes:
            self._prefix_groups, self._sizes = groups, sizes
            self._tables = self._make_tables(step, groups, self.max_jobs(shape))
        return self._tables

    def _make_tables(
        self, step: SchedulerOutput, groups: list[PrefixGroup], max_jobs: int
    ) -> Sequence[np.ndarray]:
        starts, prefixes = step.query_starts, []
        for length, sequences in groups:
            tokens, run_lens = starts[sequences], step.query_lens[sequences]
            if step.num_drafts is not None:
                tokens = tokens.repeat(run_lens) + run_offsets(run_lens)
            prefixes.append(SharedPrefix(length, tokens))
        return prefix_tables(self._planner, prefixes, int(step.query_lens.sum()), max_jobs)

    def attach(self, jobs: list[Sequence[AttentionJobs]], table: Tensor, by_token: Tensor) -> None:
        """Give the tables to these layers' decode launches, which come first."""
        assert self._planner.prefix_tile
        for group in self._groups:
            decode, *prefill = jobs[group]
            jobs[group] = (
                decode._replace(prefixes=PrefixJobs(self._planner.prefix_tile, table, by_token)),
                *prefill,
            )
