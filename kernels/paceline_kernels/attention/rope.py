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
) -> Tensor:
    """Cache the rotated keys and the values, and return the rotated queries, [tokens, heads, head size].

    `qkv` may be overwritten. `cache` is [blocks, 2, KV heads, block size, head size]. `cos_sin` is
    [positions, head size] in float32, cosines first; with `per_token` it has a row for each token instead.
    The norms apply to each head before it is rotated. An FP8 cache holds keys and values divided by the two
    float32 `cache_scales`, and saturates.

    `queries_only` is for a layer that shares another's cache: `qkv` holds only queries, and nothing is
    cached.
    """
    _, _, num_kv_heads, block_size, head_size = cache.shape
    heads = qkv.view(len(qkv), -1, head_size)
    cos, sin = (cos_sin if per_token else cos_sin[tokens.positions])[:, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        low, high = (rms_norm_reference(x.float(), norm) if norm else x).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)

    if queries_only:
        return rotate(heads, query_norm)
    queries, keys, values = heads.split(
        [heads.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1
    )
    entries = torch.stack([rotate(keys, key_norm), values], dim=1)
    if cache_scales is not None:
        largest = torch.finfo(cache.dtype).max
        entries = (entries / cache_scales[:, None, None]).clamp(-largest, largest).to(cache.dtype)
    blocks = tokens.block_table[tokens.request_slots, tokens.positions // block_size]
    cache[blocks, :, :, tokens.positions % block_size] = entries
    return rotate(queries, query_norm)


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
    cache: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    cos_sin: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    cache_scales: tl.tensor,
    eps: tl.tensor,
    table_stride: tl.tensor,
    PER_TOKEN: tl.constexpr,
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
    as two halves, which RoPE mixes. Queries are stored in place, and keys and values in the cache.
    """
    token = tl.program_id(1).to(tl.int64)
    head, d = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    HALF: tl.constexpr = HEAD_SIZE // 2
    is_query, is_value = head < NUM_HEADS, head >= NUM_HEADS + NUM_KV_HEADS
    mask = (head < NUM_HEADS + 2 * NUM_KV_HEADS) & (d < HALF)
    position = tl.load(positions + token)
    blocks = block_table + tl.load(request_slots + token) * table_stride
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    if not PER_TOKEN:
        cos = tl.load(cos_sin + position * HEAD_SIZE + d, d < HALF)
        sin = tl.load(cos_sin + position * HEAD_SIZE + HALF + d, d < HALF)
    if query_norm_weight is not None:
        norm_weight = tl.where(is_query, query_norm_weight + d, key_norm_weight + d)
        low_weight = tl.load(norm_weight, mask).to(tl.float32)
        high_weight = tl.load(norm_weight + HALF, mask).to(tl.float32)
    pdl_wait(HOPPER)
    if PER_TOKEN:  # an earlier kernel of this step may have computed these
        cos = tl.load(cos_sin + token * HEAD_SIZE + d, d < HALF)
        sin = tl.load(cos_sin + token * HEAD_SIZE + HALF + d, d < HALF)

    source = qkv + (token * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE + d
    raw_low, raw_high = tl.load(source, mask, 0.0), tl.load(source + HALF, mask, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        low, high = low * inverse_rms * low_weight, high * inverse_rms * high_weight
    new_low = tl.where(is_value, _finite(raw_low), (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, _finite(raw_high), (high * cos + low * sin).to(raw_low.dtype))
    tl.store(source, new_low, mask & is_query)
    tl.store(source + HALF, new_high, mask & is_query)
    if NUM_KV_HEADS > 0:
        if cache_scales is not None:
            divisor = tl.load(cache_scales + is_value.to(tl.int32))
            new_low, new_high = _to_fp8(new_low, divisor), _to_fp8(new_high, divisor)
        cache_row = (block * 2 * NUM_KV_HEADS + head - NUM_HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
        entry = cache + cache_row * HEAD_SIZE + d
        tl.store(entry, new_low, mask & ~is_query)
        tl.store(entry + HALF, new_high, mask & ~is_query)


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
) -> Tensor:
    """The queries and keys have a norm each, with one epsilon, or neither has."""
    _, _, num_kv_heads, block_size, head_size = cache.shape
    if queries_only:
        num_kv_heads, key_norm = 0, query_norm
    num_qkv_heads = qkv.shape[1] // head_size
    num_heads = num_qkv_heads - 2 * num_kv_heads
    query_norm_weight, eps = query_norm or (None, 0.0)
    launch(
        _rope_and_cache,
        (ceil_div(num_qkv_heads, HEADS_PER_PROGRAM), qkv.shape[0]),
        # Inputs and outputs.
        qkv=qkv,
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
        PER_TOKEN=per_token,
        # Shapes and tiling.
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_SIZE=head_size,
        BLOCK_H=HEADS_PER_PROGRAM,
        BLOCK_D=power_of_two(head_size // 2),
    )
    return qkv.view(-1, num_qkv_heads, head_size)[:, :num_heads]
