"""The C kernels that write and read the paged cache, with the signatures of their twins."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import AttentionJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cpu.calls import _address, _kernel
from paceline_kernels.norm import Norm

_NO_WINDOW = 1 << 31


def _paged(cache: Tensor, scales: Tensor | None, tokens: PagedTokens) -> tuple[int, ...]:
    """attention.c's Paged, up to its counts of heads and tokens."""
    rows, positions, table = tokens
    indices = _address(rows, torch.int32), _address(positions, torch.int32), _address(table, torch.int32)
    stored = torch.float32 if scales is None else torch.float8_e4m3fn
    return _address(cache, stored), _address(scales), *indices, table.shape[1], *cache.shape[1:]


def rope_and_cache_cpu(
    qkv: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    cache_scales: Tensor | None = None,
    per_token: bool = False,
) -> Tensor:
    qkv, (count, width), (_, _, kv_heads, _, head_size) = qkv.contiguous(), qkv.shape, cache.shape
    heads = width // head_size - 2 * kv_heads
    queries = qkv.new_empty((count, heads, head_size))
    (query_gain, query_eps), (key_gain, key_eps) = query_norm or (None, 0.0), key_norm or (None, 0.0)
    _kernel("rope_and_cache", 18, 2)(
        *_paged(cache, cache_scales, tokens),
        *(heads, count, _address(qkv), _address(cos_sin), _address(query_gain), _address(key_gain)),
        *(queries.data_ptr(), per_token, query_eps, key_eps),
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
    latent: int = 0,
) -> Tensor:
    queries, (count, heads, head_size) = queries.contiguous(), queries.shape
    out = queries.new_empty((count, heads * head_size))
    _kernel("paged_attention", 16, 2)(
        *_paged(cache, cache_scales, tokens),
        *(heads, count, _address(queries), _address(sinks), out.data_ptr()),
        *(window or _NO_WINDOW, scale, soft_cap or 0),
    )
    return out.view(count, heads, -1)[..., :latent].flatten(1) if latent else out
