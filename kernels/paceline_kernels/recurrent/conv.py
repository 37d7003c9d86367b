"""A causal depthwise convolution with its history in the KV pool, for LFM2 and Mamba-2.

A state has one page for each PAGE_CHANNELS channels, in the activations' type. It holds the last inputs,
each at its position modulo the page's length, so a run's last `max_decode_len` tokens may be taken back.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.recurrent.gates import silu
from paceline_kernels.recurrent.pages import clear_padding, step_arguments
from paceline_kernels.recurrent.state import Paged, RecurrentBatch
from paceline_kernels.recurrent.tiles import parallel_seqs

PAGE_CHANNELS = 128
PREFILL_TOKENS = 32


def conv_pages(channels: int, conv_width: int, max_decode_len: int) -> tuple[int, tuple[int, int]]:
    """Return the number of a state's pages, and their shape."""
    return ceil_div(channels, PAGE_CHANNELS), (conv_width - 1 + max_decode_len, PAGE_CHANNELS)


def causal_conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Paged,
    batch: RecurrentBatch,
    activate: bool = False,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Convolve `x`, [tokens, channels], with `weight`, [channels, conv width]. Padding tokens get zeros.

    `activate` applies SiLU to the result. The two `gates` multiply the input and the result. They and `x` may
    be column slices of wider tensors. The result is always batch-invariant.
    """
    (channels, width), history_len = weight.shape, history.pages.shape[2]
    out, inputs = x.new_zeros(x.shape), x * gates[0] if gates else x

    def pages_of(blocks: Tensor) -> list[Tensor]:
        return [history.view(blocks.tolist(), page) for page in range(ceil_div(channels, PAGE_CHANNELS))]

    def store(blocks: Tensor, rows: Tensor, end: int) -> None:
        """`rows` are the inputs just before position `end`."""
        entries = torch.arange(end - len(rows), end, device=x.device) % history_len
        for page, part in zip(pages_of(blocks), rows.split(PAGE_CHANNELS, dim=1), strict=True):
            page[entries, : part.shape[1]] = part

    for start, stop in pairwise(batch.query_start_loc.tolist()):
        if start == stop:
            continue
        slot, first = int(batch.request_slots[start]), int(batch.positions[start])
        live, *snapshots = batch.block_table[slot]
        before = torch.arange(first - width + 1, first, device=x.device)
        earlier = torch.cat(pages_of(live), dim=1)[before % history_len, :channels]
        window = torch.cat([earlier.where(before[:, None] >= 0, 0), inputs[start:stop]])
        total = 0 if bias is None else bias.float()
        for tap in range(width):
            total = total + window[tap : tap + stop - start].float() * weight[:, tap]
        # In float32, PyTorch's SiLU rounds the last few elements otherwise than the rest.
        result = torch.nn.functional.silu(torch.as_tensor(total).double()) if activate else total
        out[start:stop] = result * gates[1][start:stop] if gates else result

        for blocks, position in zip(snapshots, batch.snapshot_positions[slot].tolist(), strict=True):
            if first < position <= first + stop - start:
                store(blocks, window[position - first :][: width - 1], position)
        store(live, inputs[start:stop][-history_len:], first + stop - start)
    return out


@jit
def _load_inputs(
    x: tl.tensor,
    input_gate: tl.tensor,
    live: tl.tensor,
    run_token: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HISTORY_LEN: tl.constexpr,
) -> tl.tensor:
    """Return the inputs at a column of positions: from the run that starts at `first`, or the history."""
    token, in_run = (run_token + position - first).to(tl.int64), mask & (position >= first)
    inputs = tl.load(x + token * X_STRIDE, in_run, 0.0)
    if input_gate is not None:
        gate = tl.load(input_gate + token * GATE_STRIDE, in_run, 0.0)
        inputs = (inputs.to(tl.float32) * gate.to(tl.float32)).to(inputs.dtype)
    earlier = tl.load(
        live + position % HISTORY_LEN * x.shape[1], mask & (position >= 0) & (position < first), 0.0
    )
    return tl.where(position >= first, inputs, earlier)


@jit(do_not_specialize=["num_seqs", "num_tokens", "first_page"])
def _causal_conv(
    x: tl.tensor,
    input_gate: tl.tensor,
    output_gate: tl.tensor,
    out: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    pages: tl.tensor,
    query_start_loc: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    snapshot_positions: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    first_page: tl.tensor,
    X_STRIDE: tl.constexpr,
    INPUT_GATE_STRIDE: tl.constexpr,
    OUTPUT_GATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGES_PER_BLOCK: tl.constexpr,
    NUM_SNAPSHOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    HISTORY_LEN: tl.constexpr,
    ACTIVATE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program takes one page's channels, for one sequence at a time. It walks the run BLOCK_T tokens at a
    time, each tap a load of the same tile shifted. Then it writes the snapshots, and last the live history.
    """
    seq, page = tl.program_id(1), first_page + tl.program_id(0)
    within = tl.arange(0, BLOCK_C)[None, :]
    channel = tl.program_id(0) * BLOCK_C + within
    inside = channel < CHANNELS
    x += channel
    if input_gate is not None:
        input_gate += channel
    pages += (page % PAGES_PER_BLOCK).to(tl.int64) * PAGE_STRIDE + within
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)

    while start < stop:  # only padding sequences are empty, and they come last
        slot, first = tl.load(request_slots + start), tl.load(positions + start)
        end, entry = first + stop - start, block_table + slot * SLOT_STRIDE + page // PAGES_PER_BLOCK
        live = pages + tl.load(entry).to(tl.int64) * BLOCK_STRIDE
        pdl_wait(HOPPER)
        for begin in range(first, end, BLOCK_T):
            position = begin + tl.arange(0, BLOCK_T)[:, None]
            mask, total = inside & (position < end), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
            if conv_bias is not None:
                total += tl.load(conv_bias + channel, inside, 0.0).to(tl.float32)
            for tap in tl.static_range(CONV_WIDTH):
                source = position - (CONV_WIDTH - 1 - tap)
                inputs = _load_inputs(
                    x, input_gate, live, start, first, source, mask, X_STRIDE, INPUT_GATE_STRIDE, HISTORY_LEN
                )
                weight = tl.load(conv_weight + channel * CONV_WIDTH + tap, inside, 0.0).to(tl.float32)
                total = tl.fma(inputs.to(tl.float32), tl.broadcast_to(weight, total.shape), total)
            if ACTIVATE:
                total = silu(total)
            token = (start + position - first).to(tl.int64)
            if output_gate is not None:
                total *= tl.load(output_gate + token * OUTPUT_GATE_STRIDE + channel, mask, 0.0).to(tl.float32)
            tl.store(out + token * CHANNELS + channel, total, mask)

        for each in range(NUM_SNAPSHOTS + 1):
            is_live = each == NUM_SNAPSHOTS
            taken_at = tl.load(snapshot_positions + slot * NUM_SNAPSHOTS + each, each < NUM_SNAPSHOTS, 0)
            taken_at = tl.where(is_live, end, taken_at)
            if (first < taken_at) & (taken_at <= end):
                oldest = tl.where(is_live, tl.maximum(first, end - HISTORY_LEN), taken_at - (CONV_WIDTH - 1))
                kept = tl.maximum(oldest, 0) + tl.arange(0, BLOCK_HISTORY)[:, None]
                is_kept = inside & (kept < taken_at)
                rows = _load_inputs(
                    x, input_gate, live, start, first, kept, is_kept, X_STRIDE, INPUT_GATE_STRIDE, HISTORY_LEN
                )
                block = tl.load(entry + tl.where(is_live, 0, each + 1) * STATE_STRIDE).to(tl.int64)
                tl.debug_barrier()  # every thread has read the history
                tl.store(pages + block * BLOCK_STRIDE + kept % HISTORY_LEN * BLOCK_C, rows, is_kept)

        seq += tl.num_programs(1)
        start = tl.load(query_start_loc + seq, seq < num_seqs, 0)
        stop = tl.load(query_start_loc + seq + 1, seq < num_seqs, 0)
    clear_padding(out + channel, inside, tl.load(query_start_loc + num_seqs), num_tokens, CHANNELS, HOPPER)


def causal_conv_triton(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Paged,
    batch: RecurrentBatch,
    activate: bool = False,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    (channels, width), (_, pages_per_block, history_len, _) = weight.shape, history.pages.shape
    out, max_decode_len = x.new_empty(x.shape), history_len - (width - 1)
    launch(
        _causal_conv,
        (ceil_div(channels, PAGE_CHANNELS), parallel_seqs(batch, max_decode_len)),
        # Inputs and output.
        x=x,
        input_gate=gates[0] if gates else None,
        output_gate=gates[1] if gates else None,
        out=out,
        num_tokens=len(x),
        X_STRIDE=x.stride(0),
        INPUT_GATE_STRIDE=gates[0].stride(0) if gates else 0,
        OUTPUT_GATE_STRIDE=gates[1].stride(0) if gates else 0,
        # The convolution.
        conv_weight=weight,
        conv_bias=bias,
        CHANNELS=channels,
        CONV_WIDTH=width,
        ACTIVATE=activate,
        # The sequences and their histories.
        **step_arguments(batch),
        block_table=batch.block_table,
        SLOT_STRIDE=batch.block_table.stride(0),
        STATE_STRIDE=batch.block_table.stride(1),
        snapshot_positions=batch.snapshot_positions,
        NUM_SNAPSHOTS=batch.snapshot_positions.shape[1],
        pages=history.pages,
        first_page=history.first,
        BLOCK_STRIDE=history.pages.stride(0),
        PAGE_STRIDE=history.pages.stride(1),
        PAGES_PER_BLOCK=pages_per_block,
        HISTORY_LEN=history_len,
        # Tiling.
        BLOCK_T=power_of_two(max_decode_len) if batch.decode_only else PREFILL_TOKENS,
        BLOCK_C=PAGE_CHANNELS,
        BLOCK_HISTORY=power_of_two(history_len),
        num_warps=4 if batch.decode_only else 8,
        num_stages=1,
    )
    return out
