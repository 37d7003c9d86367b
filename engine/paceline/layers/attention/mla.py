"""Multi-head latent attention (MLA), which caches one short vector a token in place of keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear
from paceline_kernels import ops
from paceline_kernels.attention.jobs import JobPlanner
from paceline_kernels.attention.tiles import mla_planner
from paceline_kernels.norm import Norm


@dataclass(eq=False, kw_only=True)
class MLAttention(Attention):
    """MLA in two forms, which give the same result.

    Decode and short chunks take the absorbed form, where the up-projections apply to the queries and the
    output. Long chunks take the expanded form, where they apply to the cache: see `ExpansionPlanner`.
    """

    latent_norm: Norm
    query_up: Linear | None  # if the queries too arrive as a latent, which `query_norm` normalises
    kv_up: Tensor  # [heads, qk_nope_head_dim + v_head_dim, kv_lora_rank]

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        """Each row of `projected` is a token's queries, then its KV latent, then its RoPE key."""
        tokens, key_size, kv_lora_rank = (
            batch.groups[self.metadata_index],
            self.spec.head_size,
            self.spec.kv_lora_rank,
        )
        queries, keys = projected[:, :-key_size], projected[:, -key_size:]
        if self.query_up:
            queries = self.query_up(queries.contiguous(), norm=self.query_norm)
        q_nope, q_rope = queries.unflatten(1, (self.heads, -1)).tensor_split(
            [kv_lora_rank - key_size], dim=-1
        )
        absorbed = keys.new_empty(len(keys), self.heads, key_size)
        rotated = absorbed[..., kv_lora_rank:]
        ops.mla_rope_and_cache(
            keys, q_rope, rotated, self.cache, tokens, self.cos_sin, self.latent_norm, self.interleaved
        )
        out = self._attend_absorbed(q_nope, absorbed, batch)
        if batch.expanded:  # it comes second, since the absorbed form's jobs may overlap its tokens
            ops.expanded_attention(
                q_nope, rotated, self.cache, tokens, self.kv_up, self.scale, out, batch.expanded
            )
        return out.flatten(1)

    def _attend_absorbed(self, q_nope: Tensor, absorbed: Tensor, batch: Batch) -> Tensor:
        """Return [tokens, heads, v_head_dim]. Each query of `absorbed` has only its rotated part so far."""
        kv_lora_rank, runs = self.spec.kv_lora_rank, batch.expanded.absorbed if batch.expanded else None
        key_up, value_up = self.kv_up.tensor_split([q_nope.shape[2]], dim=1)
        ops.per_head_linear(q_nope, key_up, absorbed[..., :kv_lora_rank], runs)
        latents = ops.paged_attention(
            absorbed,
            self.cache,
            batch.groups[self.metadata_index],
            self.scale,
            jobs=batch.jobs[self.metadata_index],
            kv_lora_rank=kv_lora_rank,
        )
        out = absorbed.new_empty(len(absorbed), self.heads, value_up.shape[1])
        ops.per_head_linear(latents.unflatten(1, (self.heads, kv_lora_rank)), value_up.mT, out, runs)
        return out

    def job_planner(self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int) -> JobPlanner:
        return mla_planner(self.heads, dtype.itemsize, max_decode_len)
