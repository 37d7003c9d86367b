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
    """MLA in its absorbed form: the up-projections apply to the queries and the output, not to the cache."""

    latent_norm: Norm
    query_up: Linear | None  # if the queries too arrive as a latent, which `query_norm` normalises
    key_up: Tensor  # [heads, qk_nope_head_dim, kv_lora_rank]
    value_up: Tensor  # [heads, v_head_dim, kv_lora_rank]

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        """Each row of `projected` is a token's queries, then its KV latent, then its RoPE key."""
        tokens, key_size, kv_lora_rank = batch.groups[self.group], self.spec.head_size, self.spec.kv_lora_rank
        queries, keys = projected[:, :-key_size], projected[:, -key_size:]
        if self.query_up:
            queries = self.query_up(queries.contiguous(), norm=self.query_norm)
        q_nope, q_rope = queries.unflatten(1, (self.heads, -1)).tensor_split(
            [kv_lora_rank - key_size], dim=-1
        )
        absorbed = keys.new_empty(len(keys), self.heads, key_size)
        torch.bmm(q_nope.transpose(0, 1), self.key_up, out=absorbed[..., :kv_lora_rank].transpose(0, 1))
        ops.mla_rope_and_cache(
            keys,
            q_rope,
            absorbed[..., kv_lora_rank:],
            self.cache,
            tokens,
            self.cos_sin,
            self.latent_norm,
            self.interleaved,
        )
        latents = ops.paged_attention(
            absorbed,
            self.cache,
            tokens,
            self.scale,
            jobs=batch.jobs[self.group],
            kv_lora_rank=kv_lora_rank,
        )
        values = torch.bmm(latents.unflatten(1, (self.heads, kv_lora_rank)).transpose(0, 1), self.value_up.mT)
        return values.transpose(0, 1).flatten(1)

    def job_planner(self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int) -> JobPlanner:
        return mla_planner(self.heads, dtype.itemsize, max_decode_len)
