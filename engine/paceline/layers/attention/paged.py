"""Self-attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.step import KVCacheGroup
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.jobs import JobPlanner
from paceline_kernels.attention.tiles import attention_planner
from paceline_kernels.norm import Norm

# What checkpoints call the scales of an FP8 cache's keys and values.
SCALE_NAMES = [(f"{of}_scale", f"{of}_proj.{of}_scale", f"{of}_proj.output_scale", "kv_scale") for of in "kv"]


@dataclass(frozen=True)
class CacheSpec:
    """What a layer caches for each token, and for how long."""

    kv_heads: int
    head_size: int
    window: int | None = None  # sliding window attention: a token sees this many, itself included
    kv_lora_rank: int = 0  # MLA: no values are cached, since they are this many of each key's elements
    chunk_size: int | None = None  # chunked attention: a token sees only its own chunk of positions

    @property
    def group(self) -> KVCacheGroup:
        if self.window:
            return KVCacheGroup("sliding_window", self.window)
        if self.chunk_size:
            return KVCacheGroup("chunked", self.chunk_size)
        return KVCacheGroup("mla" if self.kv_lora_rank else "full")

    def page_shape(self, block_size: int) -> tuple[int, ...]:
        """Return the shape of one layer's part of a block: keys and values, heads, tokens, head size."""
        return 1 if self.kv_lora_rank else 2, self.kv_heads, block_size, self.head_size


@dataclass(eq=False)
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
    # An earlier layer with the same spec, whose cache this one reads. It is then called with queries alone.
    kv_sharing_target: "Attention | None" = None
    # Variants of RoPE and of the cache write, which `rope_and_cache_reference` describes.
    rotary_dim: int | None = None
    interleaved: bool = False
    normalize_values: bool = False
    keys_as_values: bool = False
    query_scales: Tensor | None = None
    has_output_gate: bool = False  # each query head is followed by a sigmoid gate on that head's output
    bidirectional_images: bool = False  # whether an image's tokens also see the later ones of that image
    # The worker sets these: the layer's pages, and which of a batch's attention metadata is its own.
    cache: Tensor = field(init=False)
    metadata_index: int = field(init=False)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        images = batch.images if self.bidirectional_images else None
        return self.attend_ahead(qkv, batch, images.lookahead if images else None)

    def attend_ahead(self, qkv: Tensor, batch: Batch, lookahead: Tensor | None) -> Tensor:
        """Attend, with each token also seeing the `lookahead` tokens after it."""
        tokens = batch.groups[self.metadata_index]
        queries = ops.rope_and_cache(
            qkv,
            self.cache,
            tokens,
            self.cos_sin if batch.cos_sin is None else batch.cos_sin,
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            cache_scales=self.cache_scales,
            per_token=batch.cos_sin is not None,
            queries_only=self.kv_sharing_target is not None,
            rotary_dim=self.rotary_dim,
            interleaved=self.interleaved,
            normalize_values=self.normalize_values,
            keys_as_values=self.keys_as_values,
            query_scales=self.query_scales,
            gated=self.has_output_gate,
        )
        output = ops.paged_attention(
            queries,
            self.cache,
            tokens,
            self.scale,
            window=self.spec.window,
            chunk_size=self.spec.chunk_size,
            jobs=batch.jobs[self.metadata_index],
            soft_cap=self.soft_cap,
            sinks=self.sinks,
            lookahead=lookahead,
            cache_scales=self.cache_scales,
        )
        if not self.has_output_gate:
            return output
        heads = qkv.view(len(qkv), -1, self.spec.head_size)
        return ops.sigmoid_gate(output, heads[:, 1 : 2 * self.heads : 2])

    def job_planner(
        self, dtype: torch.dtype, batch_invariant: bool, max_decode_len: int
    ) -> JobPlanner | None:
        """Return what divides this layer's work among the kernel's programs, if it needs the step's jobs."""
        return attention_planner(
            num_heads=self.heads,
            num_kv_heads=self.spec.kv_heads,
            head_size=self.spec.head_size,
            element_size=dtype.itemsize,
            cache_element_size=self.cache.itemsize,
            invariant=batch_invariant,
            max_decode_len=max_decode_len,
        )

    def load_scales(self, source: Source) -> None:
        """Load the checkpoint's scales for an FP8 cache, if it has any."""
        stored = [[name for name in names if name in source] for names in SCALE_NAMES]
        source.skip(*stored[0], *stored[1])
        if source.config.kv_cache_dtype == "auto" or source.config.load_format == "dummy":
            return
        scales = [source.stored(names[0], 1).item() if names else 1.0 for names in stored]
        if not all(0 < scale < torch.inf for scale in scales):
            raise ConfigError(f"the cache scales in {source.prefix[:-1]} must be positive, not {scales}")
        self.cache_scales = torch.tensor(scales, dtype=torch.float32, device=source.device)
