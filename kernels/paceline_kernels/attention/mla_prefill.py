"""MLA prefill in the expanded form: up-project the cached latents, and attend to those keys and values.

One launch expands the chunks' contexts from the paged cache into a contiguous workspace, and a second runs
FlashAttention over that. Where all the heads would not fit in WORKSPACE_BYTES, they take turns. Each head
still sees its whole context at once, so no partial results are merged.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.attention.mla_jobs import KEYS_PER_JOB, ExpandedJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.softmax import LOG2_E, NO_SCORE, softmax_step
from paceline_kernels.gpu import current_gpu
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two

WORKSPACE_BYTES = 512 << 20


class ExpandedContext(NamedTuple):
    """The workspace. A row is one key, and its width is padded with zeros to a power of two."""

    keys: Tensor  # [heads, rows, nope size]
    values: Tensor  # [heads, rows, value size]
    rope_keys: Tensor  # [rows, rope size], which all heads share


class ExpansionTile(NamedTuple):
    block_k: int
    num_warps: int
    num_stages: int


def expanded_attention_reference(
    q_nope: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    up_weight: Tensor,
    scale: float,
    out: Tensor,
    jobs: ExpandedJobs,
) -> None:
    """Attend causally into `out`, [tokens, heads, value size], which is contiguous.

    The queries' two parts are each [tokens, heads, size], and the second is rotated. `cache` is as in
    `mla_rope_and_cache_reference`. `up_weight`, [heads, nope size + value size, kv_lora_rank] and contiguous,
    turns a latent into each head's key and value. The Triton kernels write only the tokens of `jobs.queries`.
    """
    slots, query_lens = (
        each.tolist() for each in tokens.request_slots.unique_consecutive(return_counts=True)
    )
    by_sequence = (each.split(query_lens) for each in (q_nope.float(), q_rope.float(), tokens.positions, out))
    for slot, nope, rope, positions, seq_out in zip(slots, *by_sequence, strict=True):
        seq_len = int(positions[-1]) + 1
        context = cache[tokens.block_table[slot, : ceil_div(seq_len, cache.shape[3])]].flatten(0, 3)[:seq_len]
        latents, rope_keys = context.float().tensor_split([up_weight.shape[2]], dim=1)
        keys, values = (latents @ up_weight.float().mT).tensor_split([q_nope.shape[2]], dim=2)
        # t: token, h: head, n: key, d: element of a head.
        scores = torch.einsum("thd,hnd->htn", nope, keys) + torch.einsum("thd,nd->htn", rope, rope_keys)
        is_later = torch.arange(seq_len, device=cache.device) > positions[:, None]
        weights = (scores * scale).masked_fill(is_later, -torch.inf).softmax(-1)
        seq_out.copy_(torch.einsum("htn,hnd->thd", weights, values))


@jit
def _mla_expand(
    cache: tl.tensor,
    weight: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rope_keys: tl.tensor,
    jobs: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    NOPE_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program up-projects BLOCK_M latents for one head. The first head's also copies their RoPE keys.

    Rows past the context become zeros, since attention reads whole tiles.
    """
    head, job, m = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_M)[:, None]
    if tl.load(jobs + 4 * job + 1) == 0:
        pdl_wait(HOPPER)  # the next kernel waits for this one alone
        return
    last_token, position = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 2) + m
    is_cached = position <= tl.load(positions + last_token)
    blocks = block_table + tl.load(request_slots + last_token) * table_stride
    block = tl.load(blocks + position // BLOCK_SIZE, is_cached, 0).to(tl.int64)
    entries = cache + (block * BLOCK_SIZE + position % BLOCK_SIZE) * (KV_LORA_RANK + ROPE_SIZE)
    d, v = tl.arange(0, BLOCK_NOPE), tl.arange(0, BLOCK_V)
    key_up = weight + (head * (NOPE_SIZE + VALUE_SIZE) + d[:, None]) * KV_LORA_RANK
    value_up = weight + (head * (NOPE_SIZE + VALUE_SIZE) + NOPE_SIZE + v[:, None]) * KV_LORA_RANK
    pdl_wait(HOPPER)

    key_acc, value_acc = tl.zeros((BLOCK_M, BLOCK_NOPE), tl.float32), tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    for start in range(0, KV_LORA_RANK, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        latents = tl.load(entries + k, is_cached & (k < KV_LORA_RANK), 0.0)
        key_weight = tl.load(key_up + k, (d[:, None] < NOPE_SIZE) & (k < KV_LORA_RANK), 0.0)
        value_weight = tl.load(value_up + k, (v[:, None] < VALUE_SIZE) & (k < KV_LORA_RANK), 0.0)
        key_acc = tl.dot(latents, key_weight.T, key_acc, input_precision="ieee")
        value_acc = tl.dot(latents, value_weight.T, value_acc, input_precision="ieee")
    row = (head * tl.num_programs(1) + job) * BLOCK_M + m
    tl.store(keys + row * BLOCK_NOPE + d, key_acc)
    tl.store(values + row * BLOCK_V + v, value_acc)
    if head == 0:
        r = tl.arange(0, BLOCK_ROPE)[None, :]
        rope = tl.load(entries + KV_LORA_RANK + r, is_cached & (r < ROPE_SIZE), 0.0)
        tl.store(rope_keys + row * BLOCK_ROPE + r, rope)


@jit(do_not_specialize=["first_head"])
def _expanded_attention(
    q_nope: tl.tensor,
    q_rope: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rope_keys: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    first_head: tl.tensor,
    rows_per_head: tl.tensor,
    NOPE_TOKEN_STRIDE: tl.constexpr,
    NOPE_HEAD_STRIDE: tl.constexpr,
    ROPE_TOKEN_STRIDE: tl.constexpr,
    ROPE_HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NOPE_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program attends BLOCK_M tokens of one head, BLOCK_N keys at a time, with an online softmax."""
    BLOCK_N: tl.constexpr = keys.block_shape[0]
    BLOCK_V: tl.constexpr = values.block_shape[1]
    job = tl.program_id(1)
    first_token, num_tokens = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    if num_tokens == 0:
        pdl_wait(HOPPER)
        return
    first_position, first_rope_row = tl.load(positions + first_token), tl.load(jobs + 4 * job + 2)
    head, first_row = first_head + tl.program_id(0), tl.program_id(0) * rows_per_head + first_rope_row
    m, n = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    d, r = tl.arange(0, keys.block_shape[1]), tl.arange(0, rope_keys.block_shape[1])
    token, is_query = (first_token + m).to(tl.int64), m < num_tokens
    pdl_wait(HOPPER)
    nope_queries = q_nope + token * NOPE_TOKEN_STRIDE + head * NOPE_HEAD_STRIDE
    rope_queries = q_rope + token * ROPE_TOKEN_STRIDE + head * ROPE_HEAD_STRIDE
    nope = tl.load(nope_queries + d, is_query & (d < NOPE_SIZE), 0.0)
    rope = tl.load(rope_queries + r, is_query & (r < ROPE_SIZE), 0.0)

    row_max, row_sum = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    for start in range(0, first_position + num_tokens, BLOCK_N):
        scores = tl.dot(nope, keys.load([first_row + start, 0]).T, input_precision="ieee")
        scores = tl.dot(rope, rope_keys.load([first_rope_row + start, 0]).T, scores, input_precision="ieee")
        value = values.load([first_row + start, 0])
        if start + BLOCK_N - 1 > first_position:  # earlier keys need no causal mask
            scores = tl.where(start + n <= first_position + m, scores, -float("inf"))
        row_max, row_sum, acc = softmax_step(row_max, row_sum, acc, scores, value, scale)
    v = tl.arange(0, BLOCK_V)
    result = acc * (1 / row_sum)[:, None]
    tl.store(out + (token * NUM_HEADS + head) * VALUE_SIZE + v, result, is_query & (v < VALUE_SIZE))


def expansion_tile(element_size: int) -> ExpansionTile:
    if element_size == 4:
        return ExpansionTile(block_k=16, num_warps=16, num_stages=1)
    return ExpansionTile(
        block_k=64 if current_gpu().shared_memory > 200 << 10 else 32, num_warps=8, num_stages=4
    )


def expand_context(
    cache: Tensor,
    tokens: PagedTokens,
    up_weight: Tensor,
    nope_size: int,
    jobs: Tensor,
    context: ExpandedContext,
    tile: ExpansionTile,
) -> None:
    """Fill `context` for the heads of `up_weight`."""
    num_heads, up_size, kv_lora_rank = up_weight.shape
    launch(
        _mla_expand,
        (num_heads, len(jobs)),
        # Inputs and outputs.
        cache=cache,
        weight=up_weight,
        **context._asdict(),
        # Where the keys are.
        jobs=jobs,
        request_slots=tokens.request_slots,
        positions=tokens.positions,
        block_table=tokens.block_table,
        table_stride=tokens.block_table.shape[1],
        # Shapes.
        BLOCK_SIZE=cache.shape[3],
        KV_LORA_RANK=kv_lora_rank,
        NOPE_SIZE=nope_size,
        ROPE_SIZE=cache.shape[4] - kv_lora_rank,
        VALUE_SIZE=up_size - nope_size,
        # Tiling.
        BLOCK_M=KEYS_PER_JOB,
        BLOCK_K=tile.block_k,
        BLOCK_NOPE=context.keys.shape[2],
        BLOCK_ROPE=context.rope_keys.shape[1],
        BLOCK_V=context.values.shape[2],
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def expanded_attention_triton(
    q_nope: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    tokens: PagedTokens,
    up_weight: Tensor,
    scale: float,
    out: Tensor,
    jobs: ExpandedJobs,
) -> None:
    (_, num_heads, nope_size), rope_size, value_size = q_nope.shape, q_rope.shape[2], out.shape[2]
    nope_width, rope_width, value_width = (
        max(power_of_two(n), 16) for n in (nope_size, rope_size, value_size)
    )
    rows, tile = len(jobs.keys) * KEYS_PER_JOB, jobs.tile
    heads_that_fit = max(WORKSPACE_BYTES // (rows * (nope_width + value_width) * out.itemsize), 1)
    heads_per_turn = ceil_div(num_heads, ceil_div(num_heads, heads_that_fit))
    context = ExpandedContext(
        keys=out.new_empty(heads_per_turn, rows, nope_width),
        values=out.new_empty(heads_per_turn, rows, value_width),
        rope_keys=out.new_empty(rows, rope_width),
    )
    descriptors = {
        name: TensorDescriptor.from_tensor(part.flatten(0, -2), [tile.block_n, part.shape[-1]])
        for name, part in context._asdict().items()
    }
    for first_head in range(0, num_heads, heads_per_turn):
        weight = up_weight[first_head : first_head + heads_per_turn]
        expand_context(cache, tokens, weight, nope_size, jobs.keys, context, expansion_tile(out.itemsize))
        launch(
            _expanded_attention,
            (len(weight), len(jobs.queries)),
            # Inputs and output.
            q_nope=q_nope,
            NOPE_TOKEN_STRIDE=q_nope.stride(0),
            NOPE_HEAD_STRIDE=q_nope.stride(1),
            q_rope=q_rope,
            ROPE_TOKEN_STRIDE=q_rope.stride(0),
            ROPE_HEAD_STRIDE=q_rope.stride(1),
            **descriptors,
            rows_per_head=rows,
            out=out,
            scale=scale * LOG2_E.value,
            # Which tokens and heads.
            jobs=jobs.queries,
            positions=tokens.positions,
            first_head=first_head,
            # Shapes and tiling.
            NUM_HEADS=num_heads,
            NOPE_SIZE=nope_size,
            ROPE_SIZE=rope_size,
            VALUE_SIZE=value_size,
            BLOCK_M=tile.block_m,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
