"""Latent attention, which caches one short vector a token in place of every head's key and value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear
from paceline_kernels import ops
from paceline_kernels.norm import Norm


@dataclass(kw_only=True)
class MLAttention(Attention):
    """Keys and values are never expanded: their matrices multiply the queries and the result instead."""

    latent_norm: Norm
    query_up: Linear | None  # if the queries too arrive as a latent, which `query_norm` normalises
    key_up: Tensor  # [heads, unrotated part of a key, latent]
    value_up: Tensor  # [heads, value size, latent]
    interleaved: bool

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        """Each row of `projected` is a token's queries, then its latent and its rotary key."""
        tokens, size, latent = batch.groups[self.group], self.spec.head_size, self.spec.latent
        queries, keys = projected[:, :-size], projected[:, -size:]
        if self.query_up:
            queries = self.query_up(queries.contiguous(), norm=self.query_norm)
        plain, rotary = queries.unflatten(1, (self.heads, -1)).tensor_split([latent - size], dim=-1)
        absorbed = keys.new_empty(len(keys), self.heads, size)
        torch.bmm(plain.transpose(0, 1), self.key_up, out=absorbed[..., :latent].transpose(0, 1))
        ops.cache_latent(
            keys,
            rotary,
            absorbed[..., latent:],
            self.cache,
            tokens,
            self.cos_sin,
            self.latent_norm,
            self.interleaved,
        )
        mixed = ops.paged_attention(absorbed, self.cache, tokens, self.scale, jobs=batch.jobs, latent=latent)
        values = torch.bmm(mixed.unflatten(1, (self.heads, latent)).transpose(0, 1), self.value_up.mT)
        return values.transpose(0, 1).flatten(1)
