"""Attention to an encoder's outputs, whose keys and values lie in the paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear
from paceline.layers.rope import unrotated_table
from paceline.step import MAX_STEP_TOKENS
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.jobs import JOB_WIDTH, AttentionJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.tiles import attention_tiles


@dataclass(frozen=True)
class CrossSpec(CacheSpec):
    tokens: int = 0  # what each row holds, however long it grows


class WholeView:
    """Makes causal attention see everything: each token is a job of its own, at the last position."""

    def __init__(self, spec: CrossSpec, source: Source) -> None:
        narrow, _ = attention_tiles(spec.head_size, source.dtype.itemsize, source.config.batch_invariant)
        self.spec, self.tile = spec, narrow._replace(split_programs=0, tma=False)
        self.cos_sin = unrotated_table(spec.head_size, spec.tokens, source.device)
        self.indices = torch.arange(MAX_STEP_TOKENS, dtype=torch.int32, device=source.device)
        self.last = torch.full_like(self.indices, spec.tokens - 1)
        self.jobs = self.indices.new_ones(MAX_STEP_TOKENS, JOB_WIDTH)
        self.jobs[:, 0], self.jobs[:, 2] = self.indices, 0


class CrossAttention(Attention):
    def __init__(self, view: WholeView, keys_and_values: Linear) -> None:
        super().__init__(view.spec.kv_heads, view.spec, view.cos_sin, view.spec.head_size**-0.5)
        self._view, self._keys_and_values = view, keys_and_values

    def store(self, encoded: Tensor, rows: Tensor, tables: Tensor) -> None:
        """Fill one row's blocks. `rows` repeats it for each of the encoder's outputs."""
        tokens = PagedTokens(rows, self._view.indices[: len(rows)], tables[self.group])
        projected = self._keys_and_values(encoded)
        ops.rope_and_cache(projected, self.cache, tokens, self.cos_sin, cache_scales=self.cache_scales)

    def __call__(self, queries: Tensor, batch: Batch) -> Tensor:
        count, view = len(queries), self._view
        return ops.paged_attention(
            queries.view(count, self.heads, -1),
            self.cache,
            batch.groups[self.group]._replace(positions=view.last[:count]),
            self.scale,
            jobs=[AttentionJobs(view.tile, view.jobs[:count])],
            cache_scales=self.cache_scales,
        )
