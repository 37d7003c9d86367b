"""Apply rotary position embeddings (RoPE) to a step's queries and keys, and write the paged KV cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_reference

FP8_MAX = tl.constexpr(448.0)
HEADS_PER_PROGRAM = 16
PAIRS_PER_PROGRAM = 1024  # so a program takes fewer heads if they are wide


class PagedTokens(NamedTuple):
    """Where a step's tokens are in the KV cache. A sequence's tokens are adjacent and in order. All int32."""

    request_slots: Tensor  # [tokens]: each token's row of the block table
    positions: Tensor  # [tokens]
    block_table: Tensor  # [request slots, blocks]


def rope_and_cache_reference(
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
    """Cache the rotated keys and the values, and return the rotated queries, [tokens, heads, head size].

    `qkv` may be overwritten. `cache` is [blocks, 2, KV heads, block size, head size]. `cos_sin` is
    [positions, head size] in float32, cosines first; with `per_token` it has a row for each token instead.
    The norms apply to each head before it is rotated. An FP8 cache holds keys and values divided by the two
    float32 `cache_scales`, and saturates.

    `queries_only` is for a layer that shares another's cache: `qkv` holds only queries, and nothing is
    cached.

    Frequency i turns element i of a head's first half with element i of its second. With `rotary_dim`, those
    are the halves of the first so many elements, and the table's further frequencies must turn nothing. With
    `interleaved`, it turns elements 2i and 2i + 1.

    `normalize_values` gives the values the keys' norm without its weight. With `keys_as_values`, `qkv` holds
    no values: they are the keys before their norm and rotation. `query_scales`, [positions] in float32,
    multiply the queries. If `gated`, each query head is followed by as many elements of attention's output
    gate, which are left alone.
    """
    _, _, num_kv_heads, block_size, head_size = cache.shape
    heads = qkv.view(len(qkv), -1, head_size)
    cos, sin = (cos_sin if per_token else cos_sin[tokens.positions])[:, None].chunk(2, dim=-1)

    low, high = _pairs(head_size, rotary_dim or head_size, interleaved)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        x = rms_norm_reference(x.float(), norm) if norm else x.float()
        rotated = torch.empty_like(x)
        rotated[..., low] = x[..., low] * cos - x[..., high] * sin
        rotated[..., high] = x[..., high] * cos + x[..., low] * sin
        return rotated

    first_key = heads.shape[1] - (0 if queries_only else 1 if keys_as_values else 2) * num_kv_heads
    queries = rotate(heads[:, : first_key : 1 + gated], query_norm)
    if query_scales is not None:
        queries *= query_scales[tokens.positions, None, None]
    if queries_only:
        return queries.to(qkv.dtype)
    keys, values = heads[:, first_key : first_key + num_kv_heads], heads[:, -num_kv_heads:]
    if normalize_values:
        assert key_norm
        values = rms_norm_reference(values, Norm(torch.ones_like(key_norm.weight), key_norm.eps))
    entries = torch.stack([rotate(keys, key_norm).to(qkv.dtype), values], dim=1)
    if cache_scales is not None:
        largest = torch.finfo(cache.dtype).max
        entries = (entries / cache_scales[:, None, None]).clamp(-largest, largest).to(cache.dtype)
    blocks = tokens.block_table[tokens.request_slots, tokens.positions // block_size]
    cache[blocks, :, :, tokens.positions % block_size] = entries
    return queries.to(qkv.dtype)


def _pairs(head_size: int, rotary_dim: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return, for each frequency, the two elements of a head that it turns."""
    elements = torch.arange(head_size)
    if interleaved:
        return elements[0::2], elements[1::2]
    turning, fixed = elements[:rotary_dim].view(2, -1), elements[rotary_dim:].view(2, -1)
    low, high = torch.cat([turning, fixed], dim=1)
    return low, high


@jit
def _finite(values: tl.tensor) -> tl.tensor:
    """Zero what is not finite. Attention weights stale values by zero, which would not cancel a NaN."""
    return tl.where(tl.abs(values.to(tl.float32)) < float("inf"), values, 0.0).to(values.dtype)


@jit
def _to_fp8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.clamp(values.to(tl.float32) / scale, -FP8_MAX, FP8_MAX).to(tl.float8e4nv)


@jit
def _rope_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    cos_sin: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    cache_scales: tl.tensor,
    query_scales: tl.tensor,
    eps: tl.tensor,
    table_stride: tl.tensor,
    PER_TOKEN: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORMALIZE_VALUES: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    GATED: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """QK-norm, RoPE and the cache write in one pass. One program takes BLOCK_H heads of one token.

    Query, key and value heads are numbered as they lie in `qkv`, and masks tell them apart. Each head is held
    as the low and the high elements of the pairs that RoPE mixes. Keys and values are stored in the cache,
    and queries in place, or in `queries` if gates lie between them.
    """
    token = tl.program_id(1).to(tl.int64)
    head, d = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    HALF: tl.constexpr = HEAD_SIZE // 2
    if INTERLEAVED:
        low_d, high_d = 2 * d, 2 * d + 1
    elif ROTARY_DIM < HEAD_SIZE:  # the elements that do not turn pair up among themselves
        turns = d < ROTARY_DIM // 2
        low_d, high_d = d + tl.where(turns, 0, ROTARY_DIM // 2), d + tl.where(turns, ROTARY_DIM // 2, HALF)
    else:
        low_d, high_d = d, d + HALF
    is_query, is_value = head < NUM_HEADS, head >= NUM_HEADS + NUM_KV_HEADS
    mask = (head < NUM_HEADS + 2 * NUM_KV_HEADS) & (d < HALF)
    position = tl.load(positions + token)
    blocks = block_table + tl.load(request_slots + token) * table_stride
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    if not PER_TOKEN:
        cos = tl.load(cos_sin + position * HEAD_SIZE + d, d < HALF)
        sin = tl.load(cos_sin + position * HEAD_SIZE + HALF + d, d < HALF)
    if query_norm_weight is not None:
        norm_weight = tl.where(is_query, query_norm_weight, key_norm_weight)
        low_weight = tl.load(norm_weight + low_d, mask).to(tl.float32)
        high_weight = tl.load(norm_weight + high_d, mask).to(tl.float32)
    pdl_wait(HOPPER)
    if PER_TOKEN:  # an earlier kernel of this step may have computed these
        cos = tl.load(cos_sin + token * HEAD_SIZE + d, d < HALF)
        sin = tl.load(cos_sin + token * HEAD_SIZE + HALF + d, d < HALF)

    source_head = head
    if KEYS_AS_VALUES:
        source_head -= tl.where(is_value, NUM_KV_HEADS, 0)
    if GATED:
        source_head += tl.minimum(head, NUM_HEADS)
    source = qkv + (token * QKV_HEADS + source_head) * HEAD_SIZE
    raw_low, raw_high = tl.load(source + low_d, mask, 0.0), tl.load(source + high_d, mask, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        low, high = low * inverse_rms, high * inverse_rms
        if NORMALIZE_VALUES:
            raw_low, raw_high = low.to(raw_low.dtype), high.to(raw_low.dtype)
        low, high = low * low_weight, high * high_weight
    if query_scales is not None:
        scale = tl.where(is_query, tl.load(query_scales + position), 1.0)
        low, high = low * scale, high * scale
    new_low = tl.where(is_value, _finite(raw_low), (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, _finite(raw_high), (high * cos + low * sin).to(raw_low.dtype))
    query = queries + (token * NUM_HEADS + head) * HEAD_SIZE if GATED else source
    tl.store(query + low_d, new_low, mask & is_query)
    tl.store(query + high_d, new_high, mask & is_query)
    if NUM_KV_HEADS > 0:
        if cache_scales is not None:
            divisor = tl.load(cache_scales + is_value.to(tl.int32))
            new_low, new_high = _to_fp8(new_low, divisor), _to_fp8(new_high, divisor)
        cache_row = (block * 2 * NUM_KV_HEADS + head - NUM_HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
        entry = cache + cache_row * HEAD_SIZE
        tl.store(entry + low_d, new_low, mask & ~is_query)
        tl.store(entry + high_d, new_high, mask & ~is_query)


def rope_and_cache_triton(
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
    """The queries and keys have a norm each, with one epsilon, or neither has."""
    _, _, num_kv_heads, block_size, head_size = cache.shape
    if queries_only:
        num_kv_heads, key_norm = 0, query_norm
    num_qkv_heads = qkv.shape[1] // head_size
    num_heads = (num_qkv_heads - (1 if keys_as_values else 2) * num_kv_heads) // (1 + gated)
    queries = qkv.new_empty(len(qkv), num_heads, head_size) if gated else None
    query_norm_weight, eps = query_norm or (None, 0.0)
    block_d = power_of_two(head_size // 2)
    block_h = min(HEADS_PER_PROGRAM, PAIRS_PER_PROGRAM // block_d)
    launch(
        _rope_and_cache,
        (ceil_div(num_heads + 2 * num_kv_heads, block_h), qkv.shape[0]),
        # Inputs and outputs.
        qkv=qkv,
        queries=queries,
        cache=cache,
        cache_scales=cache_scales,
        # Where the tokens are.
        request_slots=tokens.request_slots,
        positions=tokens.positions,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        # QK-norm and RoPE.
        query_norm_weight=query_norm_weight,
        key_norm_weight=key_norm and key_norm.weight,
        eps=eps,
        cos_sin=cos_sin,
        query_scales=query_scales,
        PER_TOKEN=per_token,
        ROTARY_DIM=rotary_dim or head_size,
        INTERLEAVED=interleaved,
        NORMALIZE_VALUES=normalize_values,
        KEYS_AS_VALUES=keys_as_values,
        GATED=gated,
        # Shapes and tiling.
        QKV_HEADS=num_qkv_heads,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_SIZE=head_size,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
    )
    return qkv.view(-1, num_qkv_heads, head_size)[:, :num_heads] if queries is None else queries
