"""LoRA shrink: multiply each token by the A matrix of the adapter in its slot. Tokens are not sorted."""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch, power_of_two
from paceline_kernels.workspace import current_workspace

BLOCK_M = 32


@jit(do_not_specialize=["M"])
def _lora_shrink(
    x: tl.tensor,
    lora_slots: tl.tensor,
    lora_a: tl.tensor,
    shrunk: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
    SPLIT_COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A split-K GEMM for each LoRA slot, with R = slices * rank outputs.

    One program takes BLOCK_M tokens, one slot, BLOCK_R outputs and SPLIT_COLUMNS of K. It masks the tokens of
    other slots, and does nothing if none is left. The last split to arrive adds the partial sums.
    """
    SPLIT_K: tl.constexpr = (K + SPLIT_COLUMNS - 1) // SPLIT_COLUMNS
    m, slot = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1)
    r_block, split = tl.program_id(2) // SPLIT_K, tl.program_id(2) % SPLIT_K
    k_start, r = split * SPLIT_COLUMNS, r_block * BLOCK_R + tl.arange(0, BLOCK_R)
    in_slot = tl.load(lora_slots + m, m < M, -1) == slot
    has_work = tl.max(in_slot.to(tl.int32)) > 0
    slot_a = lora_a + slot.to(tl.int64) * R * K + k_start
    if HOPPER and SPLIT_K > 1 and K % SPLIT_COLUMNS == 0 and R <= BLOCK_R and has_work:
        prefetch_rows(slot_a, K, R, SPLIT_COLUMNS, BLOCK_R, 128)
    pdl_wait(HOPPER)
    if has_work:
        acc, k = tl.zeros((BLOCK_M, BLOCK_R), tl.float32), tl.arange(0, BLOCK_K)[None, :]
        for offset in range(0, SPLIT_COLUMNS, BLOCK_K):
            k_mask = k_start + offset + k < K
            x_pointers = x + m[:, None].to(tl.int64) * K + k_start + offset + k
            inputs = tl.load(x_pointers, in_slot[:, None] & k_mask, 0.0)
            a = tl.load(slot_a + r[:, None] * K + offset + k, (r < R)[:, None] & k_mask, 0.0)
            acc = tl.dot(inputs, a.T, acc, input_precision="ieee")
        offsets, mask = m[:, None] * R + r[None, :], in_slot[:, None] & (r < R)[None, :]
        if SPLIT_K == 1:
            tl.store(shrunk + offsets, acc, mask)
        else:
            tl.store(partials + split * M * R + offsets, acc, mask)
            tl.debug_barrier()
            counter = arrivals + (r_block * tl.num_programs(1) + slot) * tl.num_programs(0) + tl.program_id(0)
            if tl.atomic_add(counter, 1) == SPLIT_K - 1:
                tl.store(counter, 0)
                total = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
                for other in tl.static_range(SPLIT_K):
                    total += tl.load(partials + other * M * R + offsets, mask, cache_modifier=".cg")
                tl.store(shrunk + offsets, total, mask)


def lora_shrink_triton(x: Tensor, lora_slots: Tensor, lora_a: Tensor, max_split_k: int) -> Tensor:
    """Return [tokens, slices * rank]. The rows of tokens that have no adapter are left unwritten."""
    num_slots, num_slices, rank, k = lora_a.shape
    m, r = len(x), num_slices * rank
    block_r, block_k = min(power_of_two(r), 64), 256 // x.element_size()
    split_columns = ceil_div(k, block_k * max_split_k) * block_k
    split_k = ceil_div(k, split_columns)
    shrunk = x.new_empty(m, r)
    launch(
        _lora_shrink,
        (ceil_div(m, BLOCK_M), num_slots, split_k * ceil_div(r, block_r)),
        # Operands.
        x=x,
        lora_slots=lora_slots,
        lora_a=lora_a,
        shrunk=shrunk,
        M=m,
        K=k,
        R=r,
        # Split-K.
        SPLIT_COLUMNS=split_columns,
        partials=x.new_empty(split_k, m, r, dtype=torch.float32),
        arrivals=current_workspace(x.device).arrivals,
        # Tiling.
        BLOCK_M=BLOCK_M,
        BLOCK_R=block_r,
        BLOCK_K=block_k,
        num_stages=4,
    )
    return shrunk
