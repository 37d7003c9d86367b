"""Choose which of a step's chunks attend in MLA's expanded form, and divide their work into jobs.

The absorbed form costs 3.4 times as much for each query and key. The expanded form first pays to up-project
the chunk's whole context, so it wins once the chunk has enough queries, however long that context is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline_kernels.attention.jobs import JOB_WIDTH, AttentionTile, cut_runs
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import ceil_div

MIN_EXPANDED_TOKENS = 64  # in a chunk
MAX_EXPANDED_KEYS = 1 << 18  # in a step; further chunks stay absorbed
MAX_GRAPH_KEYS = 8192  # a step that expands more runs outside CUDA graphs
KEYS_PER_JOB = 128
ABSORBED_TOKENS_PER_JOB = 32


class ExpandedJobs(NamedTuple):
    """A step's tables, each [jobs, JOB_WIDTH]. A job starts with a token and a count, 0 for padding."""

    tile: AttentionTile
    # A chunk's last token, a count of keys and the first one's position. Job i fills the workspace's rows
    # from i * KEYS_PER_JOB on.
    keys: Tensor
    queries: Tensor  # a run of a chunk's tokens, and the workspace's row of their sequence's first key
    absorbed: Tensor  # runs that cover all the other tokens


def expanded_tile(element_size: int) -> AttentionTile:
    """Return the attention tile. Its `block_n` must divide KEYS_PER_JOB."""
    if element_size == 4:  # float32 has no tensor cores, and its large tiles spill
        return AttentionTile(block_m=16, block_n=16, num_warps=4, num_stages=1)
    if current_gpu().shared_memory > 200 << 10:
        return AttentionTile(block_m=128, block_n=64, num_warps=8, num_stages=3)
    return AttentionTile(block_m=64, block_n=32, num_warps=4, num_stages=2)


@dataclass(frozen=True)
class ExpansionPlanner:
    """Makes the tables of `ExpandedJobs`. Sequences are described as they are to `JobPlanner`."""

    tile: AttentionTile

    def choose(self, query_lens: np.ndarray, seq_lens: np.ndarray, is_prefill: np.ndarray) -> np.ndarray:
        """Return whether each sequence's run is expanded."""
        is_long = is_prefill & (query_lens >= MIN_EXPANDED_TOKENS)
        key_jobs = -(-seq_lens // KEYS_PER_JOB) * is_long
        return is_long & (key_jobs.cumsum() <= MAX_EXPANDED_KEYS // KEYS_PER_JOB)

    def max_jobs(self, num_tokens: int, in_graph: bool = False) -> tuple[int, int, int]:
        """Return a bound on the size of each table."""
        absorbed = ceil_div(num_tokens, ABSORBED_TOKENS_PER_JOB)
        if not (num_chunks := num_tokens // MIN_EXPANDED_TOKENS):
            return 0, 0, absorbed
        num_keys = MAX_GRAPH_KEYS if in_graph else MAX_EXPANDED_KEYS
        return num_keys // KEYS_PER_JOB, num_tokens // self.tile.block_m + num_chunks, absorbed

    def jobs(self, query_lens: np.ndarray, seq_lens: np.ndarray, is_expanded: np.ndarray) -> list[np.ndarray]:
        """Return the three tables for all of a step's sequences. The deepest queries come first."""
        stops, chunk_lens, contexts = (
            each[is_expanded] for each in (query_lens.cumsum(), query_lens, seq_lens)
        )
        chunk, positions, num_keys = cut_runs(contexts, KEYS_PER_JOB)
        keys = _table(stops[chunk] - 1, num_keys, positions)

        first_rows = np.flatnonzero(positions == 0) * KEYS_PER_JOB
        chunk, offsets, job_lens = cut_runs(chunk_lens, self.tile.block_m)
        queries = _table((stops - chunk_lens)[chunk] + offsets, job_lens, first_rows[chunk])
        order = np.argsort(-((contexts - chunk_lens)[chunk] + offsets))

        _, starts, run_lens = cut_runs(query_lens.sum(keepdims=True), ABSORBED_TOKENS_PER_JOB)
        has_absorbed = np.logical_or.reduceat(~is_expanded.repeat(query_lens), starts)
        return [keys, queries[order], _table(starts, run_lens)[has_absorbed]]


def _table(*columns: np.ndarray) -> np.ndarray:
    table = np.zeros((len(columns[0]), JOB_WIDTH), np.int32)
    table[:, : len(columns)] = np.stack(columns, axis=1)
    return table
