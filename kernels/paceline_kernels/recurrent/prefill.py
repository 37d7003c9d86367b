"""Gated DeltaNet in chunks, on tensor cores: for all of each run but its tail.

A step's tokens are cut into chunks at multiples of CHUNK, wherever its sequences start. A segment is a part
of a run that no snapshot divides, and the tokens of a chunk interact only within a segment. With S the state
before those tokens, and G their log-decays summed from the first of them, the deltas U solve a triangular
system (the WY form of the delta rule):

    U = T (V - exp(G) K S'),  T = inverse(I + strictly_lower(beta K K' * D)) beta,  D[i, j] = exp(G[i] - G[j])
    O = exp(G) Q S' + lower(Q K' * D) U
    S = exp(G[last]) S + (exp(G[last] - G) U)' K

Four kernels run: the convolution; T and the scores, for all chunks at once; the scan through each sequence's
chunks; and the gated norm.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.recurrent.gates import gated_norm, softplus
from paceline_kernels.recurrent.pages import (
    Layout,
    find_checkpoint,
    find_ring,
    load_snapshot_positions,
    replay,
    ring_parts,
    state_index_at,
    step_arguments,
    store_checkpoint,
)
from paceline_kernels.recurrent.prefill_conv import convolve_prefill
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import DeltaNetTiles

NORM_ROWS = 16


@jit
def _add_within_segment(
    left: tl.tensor, left_segment: tl.tensor, right: tl.tensor, right_segment: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_segment == right_segment, left + right, right), right_segment


@jit
def invert_unit_lower(lower: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the inverse of I + `lower`, which is strictly lower triangular, by doubling diagonal blocks.

    The inverse of [[A, 0], [C, B]] has -inverse(B) C inverse(A) in the place of C. Unlike a power series,
    this has no large terms that cancel, so 16-bit products are accurate enough.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(DTYPE)
    for level in tl.static_range(1, 7):
        if (1 << level) < CHUNK:
            corners, blocks = tl.where((i ^ j) >> level == 1, lower, 0.0).to(DTYPE), inverse.to(DTYPE)
            left = tl.dot(blocks, corners, input_precision="ieee")
            inverse = tl.dot((-left).to(DTYPE), blocks, inverse, input_precision="ieee")
    return inverse


@jit(do_not_specialize=["num_seqs"])
def _delta_net_solve(
    mixed: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    summed_decays: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    snapshot_positions: tl.tensor,
    num_seqs: tl.tensor,
    CHUNK: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Compute all that does not depend on the state: G, T and the scores. One program takes one chunk of one
    value head. Segments make both matrices block diagonal.
    """
    KEY_WIDTH: tl.constexpr = L.key_heads * L.key_size
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    i, k = tl.arange(0, CHUNK), tl.arange(0, L.block_k)[None, :]
    token = chunk * CHUNK + i
    real = token < tl.load(query_start_loc + num_seqs)
    slot, position = tl.load(request_slots + token, real, 0), tl.load(positions + token, real, 0)
    segment = slot * (L.num_snapshots + 1)
    for each in range(L.num_snapshots):
        segment += (tl.load(snapshot_positions + slot * L.num_snapshots + each) <= position).to(tl.int32)
    segment = tl.where(real, segment, -1)
    visible = (segment[:, None] == segment[None, :]) & (i[:, None] >= i[None, :])
    decay_rate, bias = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    pdl_wait(HOPPER)

    key_head = head // (L.value_heads // L.key_heads)
    query = (
        mixed + token[:, None] * (2 * KEY_WIDTH + L.value_heads * L.value_size) + key_head * L.key_size + k
    )
    mask = real[:, None] & (k < L.key_size)
    queries, keys = tl.load(query, mask, 0.0), tl.load(query + KEY_WIDTH, mask, 0.0)
    beta = tl.sigmoid(tl.load(b + token * L.b_stride + head, real, 0.0).to(tl.float32))
    log_decay = decay_rate * softplus(tl.load(a + token * L.a_stride + head, real, 0.0).to(tl.float32) + bias)
    summed, _ = tl.associative_scan((log_decay, segment), 0, _add_within_segment)
    decays = tl.exp(summed[:, None] - summed[None, :])

    rows = (chunk * L.value_heads + head) * CHUNK + i
    square = rows[:, None] * CHUNK + i[None, :]
    tl.store(summed_decays + rows, summed)
    tl.store(
        scores + square, tl.where(visible, tl.dot(queries, keys.T, input_precision="ieee") * decays, 0.0)
    )
    lower = tl.dot(keys, keys.T, input_precision="ieee") * decays * beta[:, None]
    # No true entry exceeds 1. This keeps one sequence's NaN from reaching the others through the products.
    lower = tl.where(visible & (i[:, None] > i[None, :]) & (tl.abs(lower) < 2), lower, 0.0)
    inverse = invert_unit_lower(lower, tl.float32 if keys.dtype == tl.float32 else tl.float16, CHUNK)
    tl.store(solutions + square, tl.where(visible, inverse * beta[None, :], 0.0))


@jit
def _scan_segment(
    state: tl.tensor,
    mixed: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    summed_decays: tl.tensor,
    out: tl.tensor,
    head: tl.tensor,
    v: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    CHUNK: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Advance the rows `v` of a state through the tokens [start, stop), and store their outputs.

    Everything is transposed, so that what depends on the state is a product's left side, in registers.
    """
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    KEY_WIDTH: tl.constexpr = L.key_heads * L.key_size
    VALUE_WIDTH: tl.constexpr = L.value_heads * L.value_size
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + VALUE_WIDTH
    i, k = tl.arange(0, CHUNK), tl.arange(0, L.block_k)[None, :]
    query_column = head // (L.value_heads // L.key_heads) * L.key_size + k
    value_column = head * L.value_size + v[None, :]
    for chunk in range(start // CHUNK, tl.cdiv(stop, CHUNK)):
        token = chunk * CHUNK + i
        inside = (token >= start) & (token < stop)
        key_mask, value_mask = (
            inside[:, None] & (k < L.key_size),
            inside[:, None] & (v[None, :] < L.value_size),
        )
        first_token = tl.cast(chunk, tl.int64) * CHUNK
        row = mixed + first_token * WIDTH + i[:, None] * WIDTH
        keys = tl.load(row + KEY_WIDTH + query_column, key_mask, 0.0)
        queries = tl.load(row + query_column, key_mask, 0.0)
        values = tl.load(row + 2 * KEY_WIDTH + value_column, value_mask, 0.0)
        first_row = (tl.cast(chunk, tl.int64) * L.value_heads + head) * CHUNK
        square = first_row * CHUNK + (i[:, None] * CHUNK + i[None, :])
        solution = tl.load(solutions + square, inside[:, None], 0.0)
        score = tl.load(scores + square, inside[:, None], 0.0)
        summed = tl.load(summed_decays + first_row + i, inside, 0.0)[None, :]
        total = tl.load(summed_decays + first_row + (tl.minimum(stop - chunk * CHUNK, CHUNK) - 1))

        rounded, decays = state.to(DTYPE), tl.exp(summed)
        negated = (tl.dot(rounded, keys.T, input_precision="ieee") * -decays).to(DTYPE)
        deltas = tl.dot(values.T, solution.T, input_precision="ieee")
        deltas = tl.dot(negated, solution.T, deltas, input_precision="ieee")
        decayed = (deltas * tl.exp(total - summed)).to(DTYPE)
        state = tl.dot(decayed, keys, state * tl.exp(total), input_precision="ieee")
        results = tl.dot(rounded, queries.T, input_precision="ieee") * decays
        results = tl.dot(deltas.to(DTYPE), score.T, results, input_precision="ieee")
        out_row = out + first_token * VALUE_WIDTH + i[:, None] * VALUE_WIDTH
        tl.store(out_row + value_column, results.to(DTYPE).T, value_mask)
    return state


@jit(do_not_specialize=["num_seqs", "first_checkpoint", "first_ring"])
def _delta_net_scan(
    mixed: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    summed_decays: tl.tensor,
    out: tl.tensor,
    checkpoints: tl.tensor,
    rings: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    snapshot_positions: tl.tensor,
    num_seqs: tl.tensor,
    first_checkpoint: tl.tensor,
    first_ring: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_SEQS: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Carry the state through each run that is longer than its tail, and store the checkpoints on the way.

    One program holds BLOCK_V rows of one value head's state in registers. The grid's last axis counts such
    runs only, so a step's decodes cost nothing here.
    """
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    v, head = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V), tl.program_id(1)
    seqs = tl.arange(0, BLOCK_SEQS)
    starts = tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    is_long = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0) - starts > L.max_decode_len
    long_so_far = tl.cumsum(is_long.to(tl.int32), 0)
    num_long = tl.max(long_so_far)
    pdl_wait(HOPPER)

    for run in range(tl.program_id(2), num_long, tl.num_programs(2)):
        seq = tl.sum((long_so_far <= run).to(tl.int32))
        start, tail = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1) - L.max_decode_len
        slot, position = tl.load(request_slots + start), tl.load(positions + start)
        blocks = block_table + slot * L.slot_stride
        checkpoint = find_checkpoint(checkpoints, blocks, first_checkpoint + head, L)
        ring = find_ring(rings, blocks, first_ring + head, L)
        cursor = tl.load(ring_parts(ring, DTYPE, L)[0], position > 0, 0)
        state = replay(checkpoint, ring, cursor, position, v, DTYPE, False, L)
        snapshots = load_snapshot_positions(snapshot_positions, slot, L)
        while start < tail:
            length = tl.min(tl.where(snapshots > position, snapshots - position, tail - start))
            stop = tl.minimum(start + length, tail)
            state = _scan_segment(
                state, mixed, solutions, scores, summed_decays, out, head, v, start, stop, CHUNK, L
            )
            position += stop - start
            start = stop
            index = state_index_at(snapshots, position, L)
            if index > 0:
                snapshot_blocks = blocks + index * L.state_stride
                snapshot = find_checkpoint(checkpoints, snapshot_blocks, first_checkpoint + head, L)
                store_checkpoint(snapshot, state, v, L)
        store_checkpoint(checkpoint, state, v, L)


@jit(do_not_specialize=["num_tokens"])
def _delta_net_norm(
    out: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    L: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The gated RMSNorm, in place. One program takes BLOCK_ROWS rows, each one value head of one token."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    v = tl.arange(0, L.block_v)[None, :]
    token, column = (row // L.value_heads).to(tl.int64), row % L.value_heads * L.value_size + v
    mask = (token < num_tokens) & (v < L.value_size)
    gamma = tl.load(norm_weight + v, v < L.value_size, 0.0).to(tl.float32)
    pdl_wait(HOPPER)
    rows = out + token * (L.value_heads * L.value_size) + column
    x, gate = tl.load(rows, mask, 0.0).to(tl.float32), tl.load(z + token * L.z_stride + column, mask, 0.0)
    tl.store(rows, gated_norm(x, gate, gamma, eps, L.value_size), mask)


def launch_prefill(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    layout: Layout,
    pages: StatePages,
    batch: RecurrentBatch,
    tiles: DeltaNetTiles,
) -> None:
    """Leaves garbage in the rows of tails and of padding, for the decode kernel to overwrite."""
    num_tokens, num_heads, chunk = len(qkv), layout.value_heads, tiles.chunk
    num_chunks, step = ceil_div(num_tokens, chunk), step_arguments(batch)
    mixed = convolve_prefill(qkv, weights.conv_weight, layout, pages, batch, tiles)
    solutions, scores = qkv.new_empty(2, num_chunks, num_heads, chunk, chunk)
    summed_decays = qkv.new_empty(num_chunks, num_heads, chunk, dtype=torch.float32)
    chunks = {"mixed": mixed, "solutions": solutions, "scores": scores, "summed_decays": summed_decays}
    launch(
        _delta_net_solve,
        (num_heads, num_chunks),
        **chunks,
        b=b,
        a=a,
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        **step,
        snapshot_positions=batch.snapshot_positions,
        CHUNK=chunk,
        L=layout,
        num_warps=tiles.solve_warps,
        maxnreg=tiles.solve_registers or None,
    )
    block_v = min(tiles.scan_rows, layout.block_v)
    launch(
        _delta_net_scan,
        (ceil_div(layout.value_size, block_v), num_heads, min(step["num_seqs"], tiles.scan_seqs)),
        **chunks,
        out=out,
        **step,
        block_table=batch.block_table,
        snapshot_positions=batch.snapshot_positions,
        checkpoints=pages.checkpoints.pages,
        first_checkpoint=pages.checkpoints.first,
        rings=pages.rings.pages,
        first_ring=pages.rings.first,
        CHUNK=chunk,
        BLOCK_V=block_v,
        BLOCK_SEQS=max(power_of_two(step["num_seqs"]), 1024),  # one compilation for the usual batch sizes
        L=layout,
        num_warps=tiles.scan_warps,
        num_stages=tiles.scan_stages,
    )
    launch(
        _delta_net_norm,
        (ceil_div(num_tokens * num_heads, NORM_ROWS),),
        out=out,
        z=z,
        num_tokens=num_tokens,
        norm_weight=weights.norm.weight,
        eps=weights.norm.eps,
        BLOCK_ROWS=NORM_ROWS,
        L=layout,
    )
