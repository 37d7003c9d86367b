"""RoPE and the cache write for multi-head latent attention (MLA).

All heads share one key: a compressed latent, followed by a short part that is rotated.
`paged.py` and `mla_absorb.py` attend in the absorbed form, and `mla_prefill.py` in the expanded form.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.attention.rope import HEADS_PER_PROGRAM, PagedTokens
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.norm import Norm, rms_norm_reference


def mla_rope_and_cache_reference(
    keys: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    norm: Norm,
    interleaved: bool,
) -> None:
    """Cache `keys`, [tokens, kv_lora_rank + rope size], with the latent normalised and the rest rotated.

    `cache` is [blocks, 1, 1, block size, kv_lora_rank + rope size]. `queries`, [tokens, heads, rope size],
    are rotated into `out`. RoPE reads its pairs from neighbouring elements if `interleaved`, and always
    writes them half a vector apart.
    """
    kv_lora_rank, block_size = len(norm.weight), cache.shape[3]
    cos, sin = cos_sin[tokens.positions, None].chunk(2, dim=-1)
    x = torch.cat([queries, keys[:, None, kv_lora_rank:]], dim=1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(keys.dtype)
    out.copy_(rotated[:, :-1])
    blocks = tokens.block_table[tokens.request_slots, tokens.positions // block_size]
    entries = torch.cat([rms_norm_reference(keys[:, :kv_lora_rank], norm), rotated[:, -1]], dim=-1)
    cache[blocks, 0, 0, tokens.positions % block_size] = entries


@jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    cos_sin: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    r = tl.arange(0, BLOCK_ROPE)[None, :]
    mask &= r < HALF
    cos, sin = tl.load(cos_sin + r, r < HALF), tl.load(cos_sin + HALF + r, r < HALF)
    low = tl.load(source + (2 * r if INTERLEAVED else r), mask).to(tl.float32)
    high = tl.load(source + (2 * r + 1 if INTERLEAVED else HALF + r), mask).to(tl.float32)
    tl.store(target + r, low * cos - high * sin, mask)
    tl.store(target + HALF + r, high * cos + low * sin, mask)


@jit
def _mla_rope_and_cache(
    keys: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    table_stride: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program rotates BLOCK_H query heads of one token. A token's first program also caches its key."""
    KEY_SIZE: tl.constexpr = KV_LORA_RANK + ROPE_SIZE
    HALF: tl.constexpr = ROPE_SIZE // 2
    token, head = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    position = tl.load(positions + token)
    blocks = block_table + tl.load(request_slots + token) * table_stride
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    angles = cos_sin + position * ROPE_SIZE
    pdl_wait(HOPPER)
    query = queries + token * QUERY_STRIDE + head * HEAD_STRIDE
    rotated_query = out + (token * NUM_HEADS + head) * KEY_SIZE
    _rotate(query, rotated_query, angles, head < NUM_HEADS, HALF, BLOCK_ROPE, INTERLEAVED)
    if tl.program_id(0) == 0:
        key, d = keys + token * KEY_STRIDE, tl.arange(0, BLOCK_D)
        entry = cache + (block * BLOCK_SIZE + position % BLOCK_SIZE) * KEY_SIZE
        one_row = tl.full((1, 1), 1, tl.int1)
        _rotate(key + KV_LORA_RANK, entry + KV_LORA_RANK, angles, one_row, HALF, BLOCK_ROPE, INTERLEAVED)
        mask = d < KV_LORA_RANK
        latent = tl.load(key + d, mask, 0.0).to(tl.float32)
        tl.store(
            entry + d,
            latent * tl.rsqrt(tl.sum(latent * latent) / KV_LORA_RANK + eps) * tl.load(norm_weight + d, mask),
            mask,
        )


def mla_rope_and_cache_triton(
    keys: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    cos_sin: Tensor,
    norm: Norm,
    interleaved: bool,
) -> None:
    """`out` must be the last columns of a contiguous [tokens, heads, kv_lora_rank + rope size]."""
    num_tokens, num_heads, rope_size = queries.shape
    kv_lora_rank = len(norm.weight)
    launch(
        _mla_rope_and_cache,
        (ceil_div(num_heads, HEADS_PER_PROGRAM), num_tokens),
        # Inputs and outputs.
        keys=keys,
        KEY_STRIDE=keys.stride(0),
        queries=queries,
        QUERY_STRIDE=queries.stride(0),
        HEAD_STRIDE=queries.stride(1),
        out=out,
        cache=cache,
        # Where the tokens are.
        request_slots=tokens.request_slots,
        positions=tokens.positions,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        # The latent's norm, and RoPE.
        norm_weight=norm.weight,
        eps=norm.eps,
        cos_sin=cos_sin,
        INTERLEAVED=interleaved,
        # Shapes and tiling.
        NUM_HEADS=num_heads,
        BLOCK_SIZE=cache.shape[3],
        KV_LORA_RANK=kv_lora_rank,
        ROPE_SIZE=rope_size,
        BLOCK_H=HEADS_PER_PROGRAM,
        BLOCK_D=power_of_two(kv_lora_rank),
        BLOCK_ROPE=power_of_two(rope_size // 2),
    )
