"""Causal attention over the paged KV cache, for any mix of decode and prefill."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.attention.fp8 import queries_for_fp8
from paceline_kernels.attention.jobs import AttentionJobs
from paceline_kernels.attention.prefill import prefill_attention
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.shared_prefix import NUM_SPLITS, PREFIX_LEN, add_prefix, attend_to_prefixes
from paceline_kernels.attention.softmax import (
    LOG2_E,
    LSE_WIDTH,
    NO_SCORE,
    cap_scores,
    merge_splits,
    softmax_step,
)
from paceline_kernels.attention.tiles import mla_group_size
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.workspace import current_workspace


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
    kv_lora_rank: int = 0,
    chunk_size: int | None = None,
    lookahead: Tensor | None = None,
) -> Tensor:
    """Attend `queries`, [tokens, heads, head size], to the cache. Return [tokens, heads * head size].

    A token attends to itself and to every earlier token of its sequence, unless one of these limits it:
    `window`, a sliding window that counts the token itself, or `chunk_size`, chunked local attention, where
    it sees only the tokens with its own `position // chunk_size`. `lookahead`, [tokens] in int32, lets each
    token also see so many later ones, as in an image with bidirectional attention. Those must be cached, and
    no token may see further than the next one of its sequence does.

    `jobs` tell the Triton kernel how to divide the work; the result does not depend on them. `soft_cap`
    bounds the scores with a tanh. `sinks` give each head one more score, whose value is zero. `cache_scales`
    multiply an FP8 cache's keys and values. With `kv_lora_rank` this is MLA: the cache holds only keys, of
    one KV head, and the first `kv_lora_rank` elements of a key are also its value.
    """
    block_size = cache.shape[3]
    slots, query_lens = (
        each.tolist() for each in tokens.request_slots.unique_consecutive(return_counts=True)
    )
    last_positions = tokens.positions if lookahead is None else tokens.positions + lookahead
    by_sequence = (each.split(query_lens) for each in (queries, tokens.positions, last_positions))
    outputs = []
    for slot, seq_queries, positions, last_visible in zip(slots, *by_sequence, strict=True):
        first_visible = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
        if chunk_size:
            first_visible = first_visible.maximum(positions - positions % chunk_size)
        start, end = int(first_visible[0]), int(last_visible[-1]) + 1
        key_positions = torch.arange(start, end, device=cache.device)
        visible = (key_positions >= first_visible[:, None]) & (key_positions <= last_visible[:, None])

        blocks = cache[tokens.block_table[slot, start // block_size : ceil_div(end, block_size)]]
        context = (
            blocks.permute(1, 2, 0, 3, 4).flatten(2, 3).narrow(2, start % block_size, end - start).float()
        )
        if cache_scales is not None:
            context = context * cache_scales.view(2, 1, 1, 1)
        keys, values = (context[0], context[0, ..., :kv_lora_rank]) if kv_lora_rank else context

        # t: token, k: KV head, g: query head of its group, n: key, d: element of a head.
        grouped_queries = seq_queries.float().unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,knd->kgtn", grouped_queries, keys) * scale
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        scores = scores.masked_fill(~visible, -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            lse = lse.logaddexp(sinks.float().view(len(keys), -1, 1, 1))
        outputs.append(torch.einsum("kgtn,knd->tkgd", (scores - lse).exp(), values).flatten(1))
    return torch.cat(outputs).to(queries.dtype)


@jit
def _paged_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_descriptor: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    jobs: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    by_token: tl.tensor,
    prefix_partials: tl.tensor,
    sinks: tl.tensor,
    lookahead: tl.tensor,
    cache_scales: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    prefetch_programs: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MLA_ROPE_SIZE: tl.constexpr,
    DECODE_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    PREFIX_MEMBERS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """FlashAttention over a paged cache, with split-KV. One program runs one job for one KV head.

    The tile's BLOCK_M rows are the job's (token, query head) pairs, which all share their keys. The program
    walks its part of the context BLOCK_N keys at a time, never across a cache block, with an online softmax
    in base 2. A split job stores its output and log-sum-exp in `partials`, and the last split to arrive
    merges them. If the job's sequence shares a prefix, it starts at that prefix's end: see shared_prefix.py.

    Under MLA a key has HEAD_SIZE + MLA_ROPE_SIZE elements, of which the first HEAD_SIZE are also its value.
    NUM_KV_HEADS then counts groups of query heads, which all read the same key.
    """
    MLA: tl.constexpr = MLA_ROPE_SIZE > 0
    job, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    first_token, num_tokens = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    split, num_splits = tl.load(jobs + 4 * job + 2), tl.load(jobs + 4 * job + 3)
    if num_tokens == 0:
        if job == 0:  # the next kernel waits for this one alone, so it must not end before its predecessor
            pdl_wait(HOPPER)
        return

    # This split's keys are [kv_start, kv_end).
    blocks = block_table + tl.load(request_slots + first_token) * table_stride
    first_position = tl.load(positions + first_token)
    seq_len = first_position + num_tokens
    if lookahead is not None:
        seq_len += tl.load(lookahead + first_token + num_tokens - 1)
    kv_start = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    if CHUNK_SIZE is not None:
        kv_start = tl.maximum(kv_start, first_position // CHUNK_SIZE * CHUNK_SIZE // BLOCK_N * BLOCK_N)
    if by_token is not None:
        kv_start = tl.load(by_token + 4 * first_token + PREFIX_LEN)
        prefix_splits = tl.load(by_token + 4 * first_token + NUM_SPLITS, split == 0, 0)
    split_keys = tl.cdiv(tl.cdiv(seq_len - kv_start, BLOCK_N), num_splits) * BLOCK_N
    kv_start += split * split_keys
    kv_end = tl.minimum(kv_start + split_keys, seq_len)
    block = tl.load(blocks + kv_start // BLOCK_SIZE, kv_start < kv_end, 0)

    row, n, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    token, head = row // GROUP_SIZE, kv_head * GROUP_SIZE + row % GROUP_SIZE
    query_mask = (token < num_tokens)[:, None] & (d < HEAD_SIZE)
    position = (first_position + token)[:, None]
    last_visible = position
    if lookahead is not None:
        last_visible += tl.load(lookahead + first_token + token, token < num_tokens, 0)[:, None]
    token = (first_token + token).to(tl.int64)
    VALUE_ROWS: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE  # from a key's row of the cache to its value's
    if HOPPER and not MLA and partials is not None:  # noqa: SIM102 (Triton folds only the outer one)
        if (tl.program_id(0) < prefetch_programs) & (kv_start < kv_end):
            cache_row = (block * 2 * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + kv_start % BLOCK_SIZE
            width = tl.minimum(split_keys, BLOCK_SIZE - kv_start % BLOCK_SIZE) * HEAD_SIZE
            prefetch_rows(cache + cache_row.to(tl.int64) * HEAD_SIZE, VALUE_ROWS * HEAD_SIZE, 2, width, 2, 32)
    pdl_wait(HOPPER)
    query = queries + (token * query_stride + head * (HEAD_SIZE + MLA_ROPE_SIZE))[:, None]
    q = tl.load(query + d, query_mask, 0.0)
    if MLA:
        r = tl.arange(0, BLOCK_ROPE)[None, :]
        q_rope = tl.load(
            query + HEAD_SIZE + r, (row // GROUP_SIZE < num_tokens)[:, None] & (r < MLA_ROPE_SIZE), 0.0
        )
    if cache_scales is not None:
        q, key_scale = queries_for_fp8(q, tl.load(cache_scales))
        value_scale = tl.load(cache_scales + 1)

    row_max = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
    row_sum, acc = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_max, row_sum = tl.where(split == 0, sink, row_max), tl.where(split == 0, 1.0, row_sum)
    if by_token is not None:
        row_max, row_sum, acc = add_prefix(
            row_max,
            row_sum,
            acc,
            prefix_partials,
            entries=by_token + 4 * token,
            head=head,
            mask=row // GROUP_SIZE < num_tokens,
            num_splits=prefix_splits,
            NUM_HEADS=NUM_KV_HEADS * GROUP_SIZE,
            MEMBERS_PER_JOB=PREFIX_MEMBERS,
        )
    for start in range(kv_start, kv_end, BLOCK_N):
        cache_row = (block if MLA else block * 2 * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        # Read the block table one iteration ahead, so that the loads below never wait for it.
        block = tl.load(blocks + (start + BLOCK_N) // BLOCK_SIZE, start + BLOCK_N < kv_end, 0)
        if cache_descriptor is not None:  # this reads past the context, where the cache is stale but finite
            k, v = cache_descriptor.load([cache_row, 0]), cache_descriptor.load([cache_row + VALUE_ROWS, 0])
        elif MLA:
            keys = cache + (cache_row.to(tl.int64) + n[:, None]) * (HEAD_SIZE + MLA_ROPE_SIZE)
            k = tl.load(keys + d, (start + n < kv_end)[:, None] & (d < HEAD_SIZE), 0.0)
            k_rope = tl.load(keys + HEAD_SIZE + r, (start + n < kv_end)[:, None] & (r < MLA_ROPE_SIZE), 0.0)
            v = k
        else:
            keys = cache + cache_row.to(tl.int64) * HEAD_SIZE + (n[:, None] * HEAD_SIZE + d)
            written = (start + n < kv_end)[:, None] & (d < HEAD_SIZE)
            k, v = tl.load(keys, written, 0.0), tl.load(keys + VALUE_ROWS * HEAD_SIZE, written, 0.0)
        if cache_scales is not None:
            k, v = k.to(q.dtype), v.to(q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if MLA:
            scores = tl.dot(q_rope, k_rope.T, scores, input_precision="ieee")
        if cache_scales is not None:
            scores *= key_scale
        scores = cap_scores(scores, SOFT_CAP)
        if WINDOW is not None:
            scores = tl.where(position - (start + n)[None, :] < WINDOW, scores, -float("inf"))
        if CHUNK_SIZE is not None:
            scores = tl.where(
                (start + n)[None, :] >= position // CHUNK_SIZE * CHUNK_SIZE, scores, -float("inf")
            )
        if start + BLOCK_N - 1 > first_position:  # earlier keys need no causal mask
            scores = tl.where((start + n)[None, :] <= last_visible, scores, -float("inf"))
        row_max, row_sum, acc = softmax_step(row_max, row_sum, acc, scores, v, scale)

    row_sum = tl.maximum(row_sum, 1e-30)  # a split may hold no key that this row sees
    acc *= ((1 if cache_scales is None else value_scale) / row_sum)[:, None]
    if partials is None or num_splits == 1:
        tl.store(out + ((token * NUM_KV_HEADS * GROUP_SIZE + head) * HEAD_SIZE)[:, None] + d, acc, query_mask)
    else:
        PARTIAL_SIZE: tl.constexpr = DECODE_TOKENS * GROUP_SIZE * (BLOCK_D + LSE_WIDTH)
        num_rows = GROUP_SIZE if DECODE_TOKENS == 1 else num_tokens * GROUP_SIZE
        partial = partials + tl.program_id(0) * PARTIAL_SIZE + row * (BLOCK_D + LSE_WIDTH)
        tl.store(partial[:, None] + d, acc, (row < num_rows)[:, None])
        tl.store(partial + BLOCK_D, row_max + tl.log2(row_sum), row < num_rows)
        tl.debug_barrier()
        first_program = (job - split) * NUM_KV_HEADS + kv_head
        if tl.atomic_add(arrivals + first_program, 1) == num_splits - 1:
            tl.store(arrivals + first_program, 0)
            merged = merge_splits(
                partials + first_program * PARTIAL_SIZE,
                num_splits,
                split_stride=NUM_KV_HEADS * PARTIAL_SIZE,
                num_rows=num_rows,
                BLOCK_R=MERGE_ROWS,
                BLOCK_D=BLOCK_D,
            )
            merged_row = tl.arange(0, MERGE_ROWS)[:, None]
            out_row = (first_token.to(tl.int64) * NUM_KV_HEADS + kv_head) * GROUP_SIZE + merged_row
            if DECODE_TOKENS > 1:  # the other KV heads' rows lie between one token's and the next's
                out_row += merged_row // GROUP_SIZE * ((NUM_KV_HEADS - 1) * GROUP_SIZE)
            tl.store(out + (out_row * HEAD_SIZE + d), merged, (merged_row < num_rows) & (d < HEAD_SIZE))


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
    kv_lora_rank: int = 0,
    chunk_size: int | None = None,
    lookahead: Tensor | None = None,
) -> Tensor:
    num_tokens, num_heads, key_size = queries.shape
    _, _, num_kv_heads, block_size, head_size = cache.shape
    if kv_lora_rank:
        num_kv_heads, head_size = num_heads // mla_group_size(num_heads), kv_lora_rank
    group_size, block_d = num_heads // num_kv_heads, max(power_of_two(head_size), 16)
    out = queries.new_empty(num_tokens, num_heads * head_size)
    for tile, table, prefixes in jobs:
        if tile.cuda:
            prefill_attention(
                queries,
                cache,
                tokens,
                tile,
                table,
                out,
                scale=scale,
                window=window,
                chunk_size=chunk_size,
                lookahead=lookahead,
                soft_cap=soft_cap,
                sinks=sinks,
                cache_scales=cache_scales,
            )
            continue
        num_programs, block_n = table.shape[0] * num_kv_heads, min(tile.block_n, block_size)
        split_rows = tile.decode_tokens * group_size
        partials = arrivals = cache_descriptor = None
        if tile.split_programs:
            split_programs = min(num_programs, 2 * tile.split_programs)  # see `JobPlanner.decode_jobs`
            partials = queries.new_empty(
                split_programs, split_rows, block_d + LSE_WIDTH.value, dtype=torch.float32
            )
            arrivals = current_workspace(queries.device).arrivals
        if tile.tma:
            cache_descriptor = TensorDescriptor.from_tensor(cache.view(-1, head_size), [block_n, block_d])
        prefix_partials = prefixes and attend_to_prefixes(
            queries, cache, tokens, prefixes, scale, soft_cap, cache_scales
        )
        launch(
            _paged_attention,
            (num_programs,),
            # Inputs and output.
            queries=queries,
            query_stride=queries.stride(0),
            cache=cache,
            cache_descriptor=cache_descriptor,
            cache_scales=cache_scales,
            out=out,
            # Where the tokens are, and how the work is divided.
            request_slots=tokens.request_slots,
            positions=tokens.positions,
            block_table=tokens.block_table,
            table_stride=tokens.block_table.shape[1],
            jobs=table,
            # Scores and masks.
            scale=scale * LOG2_E.value,
            sinks=sinks,
            lookahead=lookahead,
            SOFT_CAP=soft_cap and soft_cap / scale,
            WINDOW=window,
            CHUNK_SIZE=chunk_size,
            # Shapes.
            NUM_KV_HEADS=num_kv_heads,
            GROUP_SIZE=group_size,
            BLOCK_SIZE=block_size,
            HEAD_SIZE=head_size,
            MLA_ROPE_SIZE=key_size - head_size,
            # Split-KV.
            partials=partials,
            arrivals=arrivals,
            DECODE_TOKENS=tile.decode_tokens,
            MERGE_ROWS=power_of_two(split_rows),
            # Shared prefixes.
            by_token=prefixes and prefixes.by_token,
            prefix_partials=prefix_partials,
            PREFIX_MEMBERS=0 if prefix_partials is None else prefix_partials.shape[1],
            # Tiling.
            BLOCK_M=tile.block_m,
            BLOCK_N=block_n,
            BLOCK_D=block_d,
            BLOCK_ROPE=max(power_of_two(key_size - head_size), 16),
            prefetch_programs=tile.prefetch_programs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=tile.max_registers or None,
        )
    return out
