"""Cross-attention to an encoder's outputs, whose keys and values lie in the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear
from paceline.layers.rope import identity_rope_table
from paceline.step import MAX_STEP_TOKENS, KVCacheGroup
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.jobs import JOB_WIDTH, AttentionJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.tiles import attention_tiles


@dataclass(frozen=True)
class CrossSpec(CacheSpec):
    tokens: int = 0  # the encoder's outputs for each request

    @property
    def group(self) -> KVCacheGroup:
        return KVCacheGroup("cross", self.tokens)


class CrossAttentionMetadata:
    """Fixed metadata that makes the causal kernel attend to all of the encoder's outputs.

    Every query is a job of its own, and is said to lie at the encoder's last position.
    """

    def __init__(self, spec: CrossSpec, source: Source) -> None:
        decode_tile, _ = attention_tiles(spec.head_size, source.dtype.itemsize, source.config.batch_invariant)
        self.spec, self.tile = spec, decode_tile._replace(split_programs=0, tma=False)
        self.cos_sin = identity_rope_table(spec.head_size, spec.tokens, source.device)
        self.indices = torch.arange(MAX_STEP_TOKENS, dtype=torch.int32, device=source.device)
        self.last_positions = torch.full_like(self.indices, spec.tokens - 1)
        self.jobs = self.indices.new_ones(MAX_STEP_TOKENS, JOB_WIDTH)
        self.jobs[:, 0], self.jobs[:, 2] = self.indices, 0


class CrossAttention(Attention):
    def __init__(self, view: CrossAttentionMetadata, kv_proj: Linear) -> None:
        super().__init__(view.spec.kv_heads, view.spec, view.cos_sin, view.spec.head_size**-0.5)
        self._view, self._kv_proj = view, kv_proj

    def store(self, encoded: Tensor, request_slots: Tensor, block_table: Tensor) -> None:
        """Cache one request's keys and values. `request_slots` repeats its slot for each encoder output."""
        tokens = PagedTokens(request_slots, self._view.indices[: len(request_slots)], block_table)
        projected = self._kv_proj(encoded)
        ops.rope_and_cache(projected, self.cache, tokens, self.cos_sin, cache_scales=self.cache_scales)

    def __call__(self, queries: Tensor, batch: Batch) -> Tensor:
        count, view = len(queries), self._view
        return ops.paged_attention(
            queries.view(count, self.heads, -1),
            self.cache,
            batch.groups[self.group]._replace(positions=view.last_positions[:count]),
            self.scale,
            jobs=[AttentionJobs(view.tile, view.jobs[:count])],
            cache_scales=self.cache_scales,
        )

    def job_planner(self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int) -> None:
        return None
