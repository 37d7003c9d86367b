"""Causal attention over the paged cache, for any mix of query lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import AttentionJobs, latent_group
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import arrival_counters, ceil_div, launch, power_of_two

# Below any score, yet finite: a query that has seen only masked keys must not subtract infinities.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


def paged_attention_reference(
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
    """Return [tokens, heads * head size]. A token sees itself and the `window` - 1 tokens before it, or all.

    `jobs` tells the kernel how to divide the work; the result does not depend on it. Scores approach
    `soft_cap` along a tanh. `sinks` gives each head one more score, whose value is zero.
    `cache_scales` multiply an FP8 cache's keys and values. A latent cache has one part and one head:
    the first `latent` numbers of each key are also its value, and the result has that many a head.
    """
    block_size = cache.shape[3]
    rows, counts = (column.tolist() for column in tokens.rows.unique_consecutive(return_counts=True))
    outputs = []
    for row, own, positions in zip(rows, queries.split(counts), tokens.positions.split(counts), strict=True):
        reach = window or int(positions[-1]) + 1
        start, end = max(int(positions[0]) - reach + 1, 0), int(positions[-1]) + 1
        blocks = cache[tokens.block_table[row, start // block_size : ceil_div(end, block_size)]]
        context = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3).narrow(2, start % block_size, end - start)
        distance = positions[:, None] - torch.arange(start, end, device=cache.device)
        context = context.float() if cache_scales is None else context.float() * cache_scales.view(2, 1, 1, 1)
        keys, values = (context[0], context[0, ..., :latent]) if latent else context
        scores = torch.einsum("tkgd,knd->kgtn", own.float().unflatten(1, (len(keys), -1)), keys) * scale
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        scores = scores.masked_fill((distance < 0) | (distance >= reach), -torch.inf)
        log_mass = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_mass = log_mass.logaddexp(sinks.float().view(len(keys), -1, 1, 1))
        outputs.append(torch.einsum("kgtn,knd->tkgd", (scores - log_mass).exp(), values).flatten(1))
    return torch.cat(outputs).to(queries.dtype)


@jit
def _merge_splits(
    partials: tl.tensor,
    splits: tl.tensor,
    stride: tl.tensor,
    GROUP: tl.constexpr,
    BG: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tensor:
    """Average the splits' outputs, each weighted by its share of the softmax."""
    BS: tl.constexpr = max(4096 // (BG * BD), 1)
    head, d = tl.arange(0, BG)[None, :, None], tl.arange(0, BD)[None, None, :]
    peak = tl.full((1, BG, 1), NO_SCORE, tl.float32)
    mass, total = tl.zeros((1, BG, 1), tl.float32), tl.zeros((1, BG, BD), tl.float32)
    for first in range(0, splits, BS):
        split = first + tl.arange(0, BS)[:, None, None]
        part, inside = partials + split * stride + head * (BD + 4), (split < splits) & (head < GROUP)
        log_mass = tl.load(part + BD, inside, NO_SCORE, cache_modifier=".cg")
        outputs = tl.load(part + d, inside, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_mass, 0, keep_dims=True))
        weights, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
        total = total * decay + tl.sum(weights * outputs, 0, keep_dims=True)
        peak = new_peak
    return (total / mass).reshape(BG, BD)


@jit
def _paged_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    jobs: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    sinks: tl.tensor,
    cache_scales: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    table_width: tl.tensor,
    prefetching: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    BG: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A latent key is D + ROTARY numbers. KV_HEADS then counts groups of heads, which all read that key."""
    job, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first, count = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    split, splits = tl.load(jobs + 4 * job + 2), tl.load(jobs + 4 * job + 3)
    if count == 0:
        if job == 0:  # the next kernel waits for this one alone, so it must not end before its predecessor
            pdl_wait(HOPPER)
        return
    blocks = block_table + tl.load(rows + first) * table_width
    first_position = tl.load(positions + first)
    end = first_position + count
    low = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0) // BN * BN
    share = tl.cdiv(tl.cdiv(end - low, BN), splits) * BN
    low += split * share
    high = tl.minimum(low + share, end)
    block = tl.load(blocks + low // BLOCK_SIZE, low < high, 0)

    # A tile's rows are (token, head) pairs: the heads of a group share their keys.
    pair, n, d = tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BD)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    live = (token < count)[:, None] & (d < D)
    position = (first_position + token)[:, None]
    token = (first + token).to(tl.int64)
    if HOPPER and not ROTARY and partials is not None and (tl.program_id(0) < prefetching) & (low < high):
        line = (block * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + low % BLOCK_SIZE
        width = tl.minimum(share, BLOCK_SIZE - low % BLOCK_SIZE) * D
        prefetch_rows(cache + line.to(tl.int64) * D, KV_HEADS * BLOCK_SIZE * D, 2, width, 2, 32)
    pdl_wait(HOPPER)
    query = queries + (token * query_stride + head * (D + ROTARY))[:, None]
    q = tl.load(query + d, live, 0.0)
    if ROTARY:
        r = tl.arange(0, BR)[None, :]
        rotary_q = tl.load(query + D + r, (pair // GROUP < count)[:, None] & (r < ROTARY), 0.0)
    if cache_scales is not None:
        key_scale, value_scale = tl.load(cache_scales), tl.load(cache_scales + 1)

    peak = tl.full((BM,), NO_SCORE, tl.float32)
    mass, total = tl.zeros((BM,), tl.float32), tl.zeros((BM, BD), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        peak, mass = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, mass)
    for start in range(low, high, BN):
        line = (block if ROTARY else block * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        # Read a step ahead, so that the loads below never wait for it.
        block = tl.load(blocks + (start + BN) // BLOCK_SIZE, start + BN < high, 0)
        if pages is not None:  # this reads past the context, where the cache is stale but finite
            keys, values = pages.load([line, 0]), pages.load([line + KV_HEADS * BLOCK_SIZE, 0])
        elif ROTARY:
            tile = cache + (line.to(tl.int64) + n[:, None]) * (D + ROTARY)
            keys = tl.load(tile + d, (start + n < high)[:, None] & (d < D), 0.0)
            rotary_keys = tl.load(tile + D + r, (start + n < high)[:, None] & (r < ROTARY), 0.0)
            values = keys
        else:
            tile = cache + line.to(tl.int64) * D + (n[:, None] * D + d)
            written = (start + n < high)[:, None] & (d < D)
            keys, values = (
                tl.load(tile, written, 0.0),
                tl.load(tile + KV_HEADS * BLOCK_SIZE * D, written, 0.0),
            )
        if cache_scales is not None:
            keys, values = keys.to(q.dtype), values.to(q.dtype)
        scores = tl.dot(q, keys.T, input_precision="ieee")
        if ROTARY:
            scores = tl.dot(rotary_q, rotary_keys.T, scores, input_precision="ieee")
        if cache_scales is not None:
            scores *= key_scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if WINDOW is not None:
            scores = tl.where(position - (start + n)[None, :] < WINDOW, scores, -float("inf"))
        if start + BN - 1 > first_position:
            scores = tl.where((start + n)[None, :] <= position, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak = new_peak

    mass = tl.maximum(mass, 1e-30)  # a split may be empty
    total *= ((1 if cache_scales is None else value_scale) / mass)[:, None]
    if partials is None or splits == 1:
        tl.store(out + ((token * KV_HEADS * GROUP + head) * D)[:, None] + d, total, live)
    else:
        SIZE: tl.constexpr = GROUP * (BD + 4)
        own = partials + tl.program_id(0) * SIZE + pair * (BD + 4)
        tl.store(own[:, None] + d, total, (pair < GROUP)[:, None])
        tl.store(own + BD, peak + tl.log2(mass), pair < GROUP)
        tl.debug_barrier()
        leader = (job - split) * KV_HEADS + kv_head
        if tl.atomic_add(arrivals + leader, 1) == splits - 1:
            tl.store(arrivals + leader, 0)
            merged = _merge_splits(partials + leader * SIZE, splits, KV_HEADS * SIZE, GROUP, BG, BD)
            member = tl.arange(0, BG)[:, None]
            at = ((first.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member) * D + d
            tl.store(out + at, merged, (member < GROUP) & (d < D))


def paged_attention_triton(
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
    count, heads, key_size = queries.shape
    _, _, kv_heads, block_size, _ = cache.shape
    kv_heads, head_size = (heads // latent_group(heads), latent) if latent else (kv_heads, key_size)
    rotary = key_size - head_size
    group, padded_size = heads // kv_heads, max(power_of_two(head_size), 16)
    out = queries.new_empty(count, heads * head_size)
    for tile, table in jobs:
        programs = len(table) * kv_heads
        partials = arrivals = None
        if tile.split_programs:
            partials = queries.new_empty(programs, group, padded_size + 4, dtype=torch.float32)
            arrivals = arrival_counters(queries.device)
        keys = min(tile.keys, block_size)
        pages = (
            TensorDescriptor.from_tensor(cache.view(-1, head_size), [keys, padded_size]) if tile.tma else None
        )
        launch(
            _paged_attention,
            (programs,),
            *(queries, cache, pages, *tokens, table, out, partials, arrivals, sinks, cache_scales),
            *(scale * LOG2_E.value, queries.stride(0), tokens.block_table.shape[1], tile.prefetching),
            *(window, soft_cap and soft_cap / scale, kv_heads, group, block_size, head_size, rotary),
            *(power_of_two(group), tile.pairs, keys, padded_size, max(power_of_two(rotary), 16)),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers or None,
        )
    return out
