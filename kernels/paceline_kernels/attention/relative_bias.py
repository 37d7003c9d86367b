"""Causal attention over the paged KV cache, with T5's relative position bias added to the scores."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import launch, power_of_two

MAX_BLOCK_N = 32


def relative_bias_attention_reference(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    scale: float,
    bias: Tensor,
    buckets: Tensor,
    cache_scales: Tensor | None = None,
) -> Tensor:
    """Attend `queries`, [tokens, heads, head size], to the cache. Return [tokens, heads * head size].

    Every head has keys and values of its own. The score of a key `d` positions before its query gains
    `bias[buckets[d], head]`. `buckets` is int32, with an entry for each distance that occurs. `cache_scales`
    multiply an FP8 cache's keys and values.
    """
    block_size = cache.shape[3]
    slots, query_lens = (
        each.tolist() for each in tokens.request_slots.unique_consecutive(return_counts=True)
    )
    outputs = []
    for slot, seq_queries, positions in zip(
        slots, queries.split(query_lens), tokens.positions.split(query_lens), strict=True
    ):
        key_positions = torch.arange(int(positions[-1]) + 1, device=cache.device)
        blocks = tokens.block_table[slot, key_positions // block_size]
        context = cache[blocks, :, :, key_positions % block_size].float()
        if cache_scales is not None:
            context = context * cache_scales.view(2, 1, 1)
        keys, values = context.unbind(1)

        # t: token, n: key, h: head, d: element of a head.
        distances = positions[:, None] - key_positions
        scores = torch.einsum("thd,nhd->tnh", seq_queries.float(), keys) * scale
        scores += bias[buckets[distances.clamp(min=0)]]
        weights = scores.masked_fill(distances[..., None] < 0, -torch.inf).softmax(1)
        outputs.append(torch.einsum("tnh,nhd->thd", weights, values).flatten(1))
    return torch.cat(outputs).to(queries.dtype)


@jit
def _relative_bias_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    bias: tl.tensor,
    buckets: tl.tensor,
    cache_scales: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program takes one head of one token, and walks its keys BLOCK_N at a time with an online softmax.

    No head shares its keys, and a decoder's prompt is a token or two, so there is nothing for tensor cores to
    reuse. Every sum is in float32 and has one order, whatever the batch.
    """
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks = block_table + tl.load(request_slots + token) * table_stride
    position = tl.load(positions + token)
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    pdl_wait(HOPPER)
    q = (
        tl.load(queries + token * query_stride + head * HEAD_SIZE + d, d < HEAD_SIZE, 0.0).to(tl.float32)
        * scale
    )
    if cache_scales is not None:
        q *= tl.load(cache_scales)

    row_max = tl.full((1,), -float("inf"), tl.float32)  # every tile has a visible key, so it becomes finite
    row_sum, acc = tl.zeros((1,), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, position + 1, BLOCK_N):
        block = tl.load(blocks + start // BLOCK_SIZE).to(tl.int64)
        first_row = (block * 2 * NUM_HEADS + head) * BLOCK_SIZE + start % BLOCK_SIZE
        keys = cache + (first_row + n[:, None]) * HEAD_SIZE + d[None, :]
        distance = position - start - n
        written = (distance >= 0)[:, None] & (d < HEAD_SIZE)[None, :]
        k = tl.load(keys, written, 0.0).to(tl.float32)
        v = tl.load(keys + NUM_HEADS * BLOCK_SIZE * HEAD_SIZE, written, 0.0).to(tl.float32)
        bucket = tl.load(buckets + distance, distance >= 0, 0)
        scores = tl.sum(k * q[None, :], 1) + tl.load(bias + bucket * NUM_HEADS + head).to(tl.float32)
        scores = tl.where(distance >= 0, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0, keep_dims=True))
        p, rescale = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 0, keep_dims=True)
        acc = acc * rescale + tl.sum(p[:, None] * v, 0)
        row_max = new_max

    if cache_scales is not None:
        acc *= tl.load(cache_scales + 1)
    tl.store(out + (token * NUM_HEADS + head) * HEAD_SIZE + d, acc / row_sum, d < HEAD_SIZE)


def relative_bias_attention_triton(
    queries: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    scale: float,
    bias: Tensor,
    buckets: Tensor,
    cache_scales: Tensor | None = None,
) -> Tensor:
    (num_tokens, num_heads, head_size), block_size = queries.shape, cache.shape[3]
    out = queries.new_empty(num_tokens, num_heads * head_size)
    launch(
        _relative_bias_attention,
        (num_tokens, num_heads),
        # Inputs and output.
        queries=queries,
        query_stride=queries.stride(0),
        cache=cache,
        cache_scales=cache_scales,
        out=out,
        # Where the tokens are.
        request_slots=tokens.request_slots,
        positions=tokens.positions,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        # Scores.
        scale=scale,
        bias=bias,
        buckets=buckets,
        # Shapes and tiling.
        NUM_HEADS=num_heads,
        BLOCK_SIZE=block_size,
        HEAD_SIZE=head_size,
        BLOCK_N=min(MAX_BLOCK_N, block_size),
        BLOCK_D=power_of_two(head_size),
        num_warps=2,
    )
    return out
