"""T5's self-attention, in which a learned bias for each distance takes the place of position embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline_kernels import ops


def distance_buckets(num_distances: int, num_buckets: int, max_distance: int) -> Tensor:
    """Return the bucket of each distance from 0 on, in int32.

    Half of the buckets hold one distance each. The rest widen geometrically, up to `max_distance`.
    """
    distances, num_exact = torch.arange(num_distances, device="cpu"), num_buckets // 2
    share = (distances.clamp(min=num_exact) / num_exact).log() / math.log(max_distance / num_exact)
    far = (num_exact + (share * (num_buckets - num_exact)).long()).clamp(max=num_buckets - 1)
    return far.where(distances >= num_exact, distances).int()


@dataclass(eq=False, kw_only=True)
class RelativeBiasAttention(Attention):
    bias: Tensor  # [buckets, heads]
    buckets: Tensor  # by distance

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        tokens = batch.groups[self.metadata_index]
        queries = ops.rope_and_cache(qkv, self.cache, tokens, self.cos_sin, cache_scales=self.cache_scales)
        return ops.relative_bias_attention(
            queries, self.cache, tokens, self.scale, self.bias, self.buckets, self.cache_scales
        )

    def job_planner(self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int) -> None:
        return None
