"""Cross-attention to an encoder's outputs, whose keys and values lie in the paged KV cache."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.copies import upload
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
    tokens: int = 0  # the most outputs that the encoder gives a request

    @property
    def group(self) -> KVCacheGroup:
        return KVCacheGroup("cross", self.tokens)


class CrossAttentionMetadata:
    """Fixed buffers that make the causal kernel attend to all of the encoder's outputs.

    Every query is a job of its own, and is said to lie at its encoder's last position.
    """

    def __init__(self, spec: CrossSpec, source: Source) -> None:
        decode_tile, _ = attention_tiles(spec.head_size, source.dtype.itemsize, source.config.batch_invariant)
        self.spec, self.tile = spec, decode_tile._replace(split_programs=0, tma=False)
        self.cos_sin = identity_rope_table(spec.head_size, spec.tokens, source.device)
        tokens = torch.arange(MAX_STEP_TOKENS, dtype=torch.int32, device=source.device)
        self.jobs = tokens.new_ones(MAX_STEP_TOKENS, JOB_WIDTH)
        self.jobs[:, 0], self.jobs[:, 2] = tokens, 0
        self.last_positions = torch.zeros_like(tokens)  # by the step's token
        # There are no more slots than tokens in a step, and then the one for padding, which sees one key.
        self._last_position_of_slot = tokens.new_zeros(MAX_STEP_TOKENS + 1)

    def set_lengths(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        """Note how many outputs the encoder gave the requests in these slots."""
        last_positions = upload((lengths - 1).astype(np.int32), self.jobs)
        self._last_position_of_slot.index_copy_(0, upload(slots.astype(np.int64), self.jobs), last_positions)

    def begin_step(self, batch: Batch) -> None:
        """Look up each token's last position. Call it before the embedding, for the sake of `pdl_wait`."""
        request_slots = batch.groups[0].request_slots
        out = self.last_positions[: len(request_slots)]
        torch.index_select(self._last_position_of_slot, 0, request_slots, out=out)


class CrossAttention(Attention):
    def __init__(self, metadata: CrossAttentionMetadata, kv_proj: Linear, scale: float | None = None) -> None:
        super().__init__(
            metadata.spec.kv_heads, metadata.spec, metadata.cos_sin, scale or metadata.spec.head_size**-0.5
        )
        self.metadata, self._kv_proj = metadata, kv_proj

    def store(self, encoded: Tensor, tokens: PagedTokens) -> None:
        """Cache the keys and values of the encoder's outputs, at the places that `tokens` gives."""
        projected = self._kv_proj(encoded)
        ops.rope_and_cache(projected, self.cache, tokens, self.cos_sin, cache_scales=self.cache_scales)

    def __call__(self, queries: Tensor, batch: Batch) -> Tensor:
        count, metadata = len(queries), self.metadata
        return ops.paged_attention(
            queries.view(count, self.heads, -1),
            self.cache,
            batch.groups[self.metadata_index]._replace(positions=metadata.last_positions[:count]),
            self.scale,
            jobs=[AttentionJobs(metadata.tile, metadata.jobs[:count])],
            cache_scales=self.cache_scales,
        )

    def job_planner(self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int) -> None:
        return None
