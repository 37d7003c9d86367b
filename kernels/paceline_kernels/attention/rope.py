"""Rotate a step's queries and keys, and write its keys and values to the paged cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_reference

LARGEST_FP8 = tl.constexpr(448.0)


class PagedTokens(NamedTuple):
    """Where a step's tokens live. Those of one row are adjacent and in order. All are int32."""

    rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    block_table: Tensor  # [rows, blocks a row]


def rope_and_cache_reference(
    qkv: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    cache_scales: Tensor | None = None,
    per_token: bool = False,
) -> Tensor:
    """Return the rotated queries, [tokens, heads, head size]. `qkv` may be overwritten.

    `cache` is [blocks, 2, KV heads, block size, head size]. `cos_sin` is [positions, head size] in float32,
    cosines first, or with `per_token` has a row for each token. The norms apply to each head before it is
    rotated. An FP8 cache holds keys and values divided by the two float32 `cache_scales`, and saturates.
    """
    _, _, kv_heads, block_size, head_size = cache.shape
    heads = qkv.view(len(qkv), -1, head_size)
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = (cos_sin if per_token else cos_sin[tokens.positions])[:, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        low, high = (rms_norm_reference(x.float(), norm) if norm else x).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)

    entries = torch.stack([rotate(keys, key_norm), values], dim=1)
    if cache_scales is not None:
        largest = torch.finfo(cache.dtype).max
        entries = (entries / cache_scales[:, None, None]).clamp(-largest, largest).to(cache.dtype)
    blocks = tokens.block_table[tokens.rows, tokens.positions // block_size]
    cache[blocks, :, :, tokens.positions % block_size] = entries
    return rotate(queries, query_norm)


@jit
def _finite(values: tl.tensor) -> tl.tensor:
    """Attention gives stale values a weight of zero, which would not cancel a former owner's NaN."""
    return tl.where(tl.abs(values.to(tl.float32)) < float("inf"), values, 0.0).to(values.dtype)


@jit
def _to_fp8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.clamp(values.to(tl.float32) / scale, -LARGEST_FP8, LARGEST_FP8).to(tl.float8e4nv)


@jit
def _rope_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    cos_sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cache_scales: tl.tensor,
    eps: tl.tensor,
    table_width: tl.tensor,
    PER_TOKEN: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token = tl.program_id(1).to(tl.int64)
    head, d = tl.program_id(0) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    HALF: tl.constexpr = D // 2
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    inside = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    position = tl.load(positions + token)
    block = tl.load(block_table + tl.load(rows + token) * table_width + position // BLOCK_SIZE).to(tl.int64)
    if not PER_TOKEN:
        cos = tl.load(cos_sin + position * D + d, d < HALF)
        sin = tl.load(cos_sin + position * D + HALF + d, d < HALF)
    if query_gain is not None:
        gain = tl.where(is_query, query_gain + d, key_gain + d)
        low_gain, high_gain = (
            tl.load(gain, inside).to(tl.float32),
            tl.load(gain + HALF, inside).to(tl.float32),
        )
    pdl_wait(HOPPER)
    if PER_TOKEN:  # an earlier kernel of this step may have made these
        cos, sin = (
            tl.load(cos_sin + token * D + d, d < HALF),
            tl.load(cos_sin + token * D + HALF + d, d < HALF),
        )

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * D + d
    raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low, high = low * scale * low_gain, high * scale * high_gain
    new_low = tl.where(is_value, _finite(raw_low), (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, _finite(raw_high), (high * cos + low * sin).to(raw_low.dtype))
    tl.store(source, new_low, inside & is_query)
    tl.store(source + HALF, new_high, inside & is_query)
    if cache_scales is not None:
        divisor = tl.load(cache_scales + is_value.to(tl.int32))
        new_low, new_high = _to_fp8(new_low, divisor), _to_fp8(new_high, divisor)
    slot = cache + ((block * 2 * KV_HEADS + head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE) * D + d
    tl.store(slot, new_low, inside & ~is_query)
    tl.store(slot + HALF, new_high, inside & ~is_query)


def rope_and_cache_triton(
    qkv: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    cache_scales: Tensor | None = None,
    per_token: bool = False,
) -> Tensor:
    _, _, kv_heads, block_size, head_size = cache.shape
    all_heads, heads_a_program = qkv.shape[1] // head_size, 16
    heads = all_heads - 2 * kv_heads
    query_gain, eps = query_norm or (None, 0.0)
    launch(
        _rope_and_cache,
        (ceil_div(all_heads, heads_a_program), qkv.shape[0]),
        *(qkv, cache, *tokens, cos_sin, query_gain, key_norm and key_norm.weight, cache_scales, eps),
        *(tokens.block_table.shape[1], per_token),
        *(heads, kv_heads, block_size, head_size, heads_a_program, power_of_two(head_size // 2)),
    )
    return qkv.view(-1, all_heads, head_size)[:, :heads]
