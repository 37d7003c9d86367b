"""Rotary attention over the paged cache."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm

# What checkpoints call the scales of an FP8 cache's keys and values.
SCALE_NAMES = [(f"{of}_scale", f"{of}_proj.{of}_scale", f"{of}_proj.output_scale", "kv_scale") for of in "kv"]


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps for each token, and for how long. Layers alike share a block table."""

    kv_heads: int
    head_size: int
    window: int | None = None
    latent: int = 0  # if set, no values are kept: they are so many of each key's numbers


@dataclass
class Attention:
    heads: int
    spec: CacheSpec
    cos_sin: Tensor
    scale: float
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None
    cache_scales: Tensor | None = None  # of the keys and the values, if the cache is FP8
    # The worker sets these, once it has sized the cache.
    cache: Tensor = field(init=False)
    group: int = field(init=False)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        tokens, spec, cache, scales = batch.groups[self.group], self.spec, self.cache, self.cache_scales
        per_token, cos_sin = (False, self.cos_sin) if batch.cos_sin is None else (True, batch.cos_sin)
        queries = ops.rope_and_cache(
            qkv, cache, tokens, cos_sin, self.query_norm, self.key_norm, scales, per_token
        )
        return ops.paged_attention(
            queries, cache, tokens, self.scale, spec.window, batch.jobs, self.soft_cap, self.sinks, scales
        )

    def load_scales(self, source: Source) -> None:
        """Take the scales that the checkpoint has for an FP8 cache."""
        stored = [[name for name in names if name in source] for names in SCALE_NAMES]
        source.skip(*stored[0], *stored[1])
        if source.config.kv_cache_dtype == "auto" or source.config.load_format == "dummy":
            return
        scales = [source.stored(names[0], 1).item() if names else 1.0 for names in stored]
        if not all(0 < scale < torch.inf for scale in scales):
            raise ConfigError(f"the cache scales in {source.prefix[:-1]} must be positive, not {scales}")
        self.cache_scales = torch.tensor(scales, dtype=torch.float32, device=source.device)
