"""The C kernels that write and read the paged KV cache, with the signatures of their references."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import AttentionJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cpu.calls import address, c_kernel
from paceline_kernels.norm import Norm

_UNLIMITED = 1 << 31  # a window or chunk that holds every position


def _paged_cache(
    cache: Tensor, scales: Tensor | None, tokens: PagedTokens, num_heads: int, num_kv_heads: int
) -> tuple[int, ...]:
    """Return the fields of `PagedCache` in attention.c."""
    _, num_parts, _, block_size, head_size = cache.shape
    return (
        address(cache, torch.float32 if scales is None else torch.float8_e4m3fn),
        address(scales),
        address(tokens.request_slots, torch.int32),
        address(tokens.positions, torch.int32),
        address(tokens.block_table, torch.int32),
        tokens.block_table.shape[1],
        num_parts,
        num_kv_heads,
        block_size,
        head_size,
        num_heads,
    )


def rope_and_cache_cpu(
    qkv: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    cache_scales: Tensor | None = None,
    per_token: bool = False,
    queries_only: bool = False,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    normalize_values: bool = False,
    keys_as_values: bool = False,
    query_scales: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    qkv = qkv.contiguous()
    (num_tokens, width), head_size = qkv.shape, cache.shape[4]
    num_kv_heads = 0 if queries_only else cache.shape[2]
    num_heads = (width // head_size - (1 if keys_as_values else 2) * num_kv_heads) // (1 + gated)
    queries = qkv.new_empty((num_tokens, num_heads, head_size))
    query_norm_weight, query_eps = query_norm or (None, 0.0)
    key_norm_weight, key_eps = key_norm or (None, 0.0)
    c_kernel("rope_and_cache", integers=24, floats=2)(
        *_paged_cache(cache, cache_scales, tokens, num_heads, num_kv_heads),
        num_tokens,
        address(qkv),
        address(cos_sin),
        address(query_norm_weight),
        address(key_norm_weight),
        address(query_scales),
        queries.data_ptr(),
        per_token,
        rotary_dim or head_size,
        interleaved,
        normalize_values,
        keys_as_values,
        gated,
        query_eps,
        key_eps,
    )
    return queries


def paged_attention_cpu(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    scale: float,
    window: int | None = None,
    jobs: Sequence[AttentionJobs] = (),
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    cache_scales: Tensor | None = None,
    kv_lora_rank: int = 0,
    chunk_size: int | None = None,
    lookahead: Tensor | None = None,
    bias: Tensor | None = None,
    buckets: Tensor | None = None,
) -> Tensor:
    queries = queries.contiguous()
    num_tokens, num_heads, head_size = queries.shape
    out = queries.new_empty((num_tokens, num_heads * head_size))
    c_kernel("paged_attention", integers=20, floats=2)(
        *_paged_cache(cache, cache_scales, tokens, num_heads, cache.shape[2]),
        num_tokens,
        address(queries),
        address(sinks),
        address(lookahead, torch.int32),
        address(bias),
        address(buckets, torch.int32),
        out.data_ptr(),
        window or _UNLIMITED,
        chunk_size or _UNLIMITED,
        scale,
        soft_cap or 0,
    )
    return out.view(num_tokens, num_heads, -1)[..., :kv_lora_rank].flatten(1) if kv_lora_rank else out


def relative_bias_attention_cpu(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    scale: float,
    bias: Tensor,
    buckets: Tensor,
    cache_scales: Tensor | None = None,
) -> Tensor:
    return paged_attention_cpu(
        queries, cache, tokens, scale, cache_scales=cache_scales, bias=bias, buckets=buckets
    )
