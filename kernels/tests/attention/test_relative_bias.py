"""Attention with a relative position bias: the reference against PyTorch's, and the kernels against it."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DEVICE, ON_GPU, assert_rows_match, both_types, int32, needs_triton, normal

from paceline_kernels.attention.relative_bias import (
    relative_bias_attention_reference,
    relative_bias_attention_triton,
)
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cpu import library
from paceline_kernels.cpu.paged import relative_bias_attention_cpu

HEADS, BUCKETS, SCALE = 3, 7, 0.3
RUNS = [range(1), range(60, 66), range(130, 131)]  # the positions of each sequence's queries


def problem(dtype=torch.float32, head_size=24, block_size=16, fp8=False):
    """Return the arguments of the operation, with each sequence's blocks scattered."""
    torch.manual_seed(0)
    table = int32(torch.randperm(27).view(3, 9))
    slots = int32([slot for slot, run in zip((2, 0, 1), RUNS, strict=True) for _ in run])
    tokens = PagedTokens(slots, int32([position for run in RUNS for position in run]), table)
    cache = normal(27, 2, HEADS, block_size, head_size, dtype=torch.float8_e4m3fn if fp8 else dtype)
    queries = normal(len(slots), HEADS, head_size, dtype=dtype)
    bias, buckets = normal(BUCKETS, HEADS, dtype=dtype), int32(torch.randint(BUCKETS, (131,)))
    scales = torch.tensor([0.7, 1.5], device=DEVICE) if fp8 else None
    return queries, cache, tokens, SCALE, bias, buckets, scales


def test_the_reference_is_attention_with_an_additive_mask():
    arguments = queries, cache, tokens, _, bias, buckets, _ = problem()
    rows = []
    for query, slot, position in zip(queries, tokens.request_slots, tokens.positions, strict=True):
        keys, values = (
            cache[tokens.block_table[slot]].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : position + 1]
        )
        mask = bias[buckets[: position + 1].flip(0)].T[:, None]
        rows.append(F.scaled_dot_product_attention(query[:, None], keys, values, mask, scale=SCALE).flatten())
    assert_rows_match(relative_bias_attention_reference(*arguments), torch.stack(rows))


@pytest.mark.slow
@pytest.mark.gpu
@needs_triton
@both_types
@pytest.mark.parametrize("settings", [{}, dict(head_size=64, block_size=64), dict(fp8=True)], ids=str)
def test_the_triton_kernel(dtype, settings):
    arguments = problem(dtype, **settings)
    assert_rows_match(
        relative_bias_attention_triton(*arguments), relative_bias_attention_reference(*arguments)
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_the_c_kernel(fp8):
    if ON_GPU or not library.available():
        pytest.skip("needs the CPU's kernels")
    arguments = problem(fp8=fp8)
    assert_rows_match(relative_bias_attention_cpu(*arguments), relative_bias_attention_reference(*arguments))
