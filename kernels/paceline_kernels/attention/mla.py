"""What `rope` does for latent attention, where all heads share one key and only its last part rotates."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_reference


def cache_latent_reference(
    keys: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    norm: Norm,
    interleaved: bool,
) -> None:
    """Cache `keys`, [tokens, latent + rotary], with the latent normalised and the rest rotated.

    `cache` is [blocks, 1, 1, block size, latent + rotary]. `queries`, [tokens, heads, rotary], are rotated
    into `out`. A rotated pair is read from neighbours if `interleaved`, and always written half apart.
    """
    latent, block_size = len(norm.weight), cache.shape[3]
    cos, sin = cos_sin[tokens.positions, None].chunk(2, dim=-1)
    x = torch.cat([queries, keys[:, None, latent:]], dim=1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(keys.dtype)
    out.copy_(rotated[:, :-1])
    blocks = tokens.block_table[tokens.request_slots, tokens.positions // block_size]
    entries = torch.cat([rms_norm_reference(keys[:, :latent], norm), rotated[:, -1]], dim=-1)
    cache[blocks, 0, 0, tokens.positions % block_size] = entries


@jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    HALF: tl.constexpr,
    BR: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    r = tl.arange(0, BR)[None, :]
    live &= r < HALF
    cos, sin = tl.load(angles + r, r < HALF), tl.load(angles + HALF + r, r < HALF)
    low = tl.load(source + (2 * r if INTERLEAVED else r), live).to(tl.float32)
    high = tl.load(source + (2 * r + 1 if INTERLEAVED else HALF + r), live).to(tl.float32)
    tl.store(target + r, low * cos - high * sin, live)
    tl.store(target + HALF + r, high * cos + low * sin, live)


@jit
def _cache_latent(
    keys: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    cos_sin: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    table_width: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, head = tl.program_id(1).to(tl.int64), tl.program_id(0) * BH + tl.arange(0, BH)[:, None]
    position = tl.load(positions + token)
    block = tl.load(block_table + tl.load(rows + token) * table_width + position // BLOCK_SIZE).to(tl.int64)
    angles = cos_sin + position * ROTARY
    pdl_wait(HOPPER)
    query, target = (
        queries + token * QUERY_STRIDE + head * HEAD_STRIDE,
        out + (token * HEADS + head) * (D + ROTARY),
    )
    _rotate(query, target, angles, head < HEADS, ROTARY // 2, BR, INTERLEAVED)
    if tl.program_id(0) == 0:
        key, d = keys + token * KEY_STRIDE, tl.arange(0, BD)
        slot = cache + (block * BLOCK_SIZE + position % BLOCK_SIZE) * (D + ROTARY)
        _rotate(key + D, slot + D, angles, tl.full((1, 1), 1, tl.int1), ROTARY // 2, BR, INTERLEAVED)
        x = tl.load(key + d, d < D, 0.0).to(tl.float32)
        tl.store(slot + d, x * tl.rsqrt(tl.sum(x * x) / D + eps) * tl.load(gain + d, d < D), d < D)


def cache_latent_triton(
    keys: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    norm: Norm,
    interleaved: bool,
) -> None:
    """`out` is the last part of a contiguous [tokens, heads, latent + rotary]."""
    (count, heads, rotary), latent, heads_a_program = queries.shape, len(norm.weight), 16
    launch(
        _cache_latent,
        (ceil_div(heads, heads_a_program), count),
        *(keys, queries, out, cache, *tokens, cos_sin, *norm, tokens.block_table.shape[1]),
        *(keys.stride(0), *queries.stride()[:2], heads, cache.shape[3], latent, rotary, interleaved),
        *(heads_a_program, power_of_two(latent), power_of_two(rotary // 2)),
    )
