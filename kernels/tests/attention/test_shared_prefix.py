"""Cascade attention against the reference, which reads each sequence's whole context."""

import numpy as np
import pytest
import torch
from attention_cases import jobs_for, paged
from kernel_cases import DEVICE, HALF, ON_GPU, assert_rows_match, int32, needs_fp8, needs_triton, normal

from paceline_kernels.attention import shared_prefix
from paceline_kernels.attention.jobs import PrefixJobs
from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton
from paceline_kernels.attention.shared_prefix import SharedPrefix, prefix_tables
from paceline_kernels.attention.tiles import attention_planner

pytestmark = [needs_triton, pytest.mark.gpu]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "run", "variant"),
    [
        ((8, 2, 128, 64), 1, "plain"),
        ((14, 2, 80, 16), 3, "sinks and a cap"),
        pytest.param((32, 8, 128, 64) if ON_GPU else (8, 2, 128, 64), 1, "fp8", marks=needs_fp8),
        *[((16, 4, 256, 64), 4, "plain")] * ON_GPU,
    ],
)
def test_sequences_attend_to_their_prefix_together(shape, run, variant, monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SPLIT_KEYS", 64)
    # Sequence 1 is a prefill, 2 shares nothing, and 4 ends with its prefix. The last group has no room.
    long = 4096 if ON_GPU else 192
    groups = [(long, [0, 3, 4, *range(9, 29 if ON_GPU else 10)]), (64, [5, 6]), (64, [7, 8])]
    query_lens = [run, 9, 1, run, 1, 1, run, 1, 1, *[run] * (len(groups[0][1]) - 3)]
    seq_lens = [long + 70, 30, 90, long + 5, long, 65, 140, 70, 71, *[long + 9] * (len(groups[0][1]) - 3)]
    cache, tokens = paged(query_lens, seq_lens, shape, HALF)
    for length, (first, *others) in groups:
        tokens.block_table[others, : length // shape[3]] = tokens.block_table[
            first, : length // shape[3]
        ].clone()
    options = {"sinks": normal(shape[0], dtype=HALF), "soft_cap": 3.0} if "sinks" in variant else {}
    if variant == "fp8":
        cache = cache.clamp(-400, 400).to(torch.float8_e4m3fn)
        options["cache_scales"] = torch.tensor([0.5, 2.0], device=DEVICE)
    queries = normal(
        sum(query_lens), shape[0], shape[2], dtype=torch.bfloat16 if variant == "fp8" else HALF, std=2
    )
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, **options)

    planner = attention_planner(*shape[:3], 2, cache.itemsize, invariant=False, max_decode_len=run)
    owners = np.arange(len(query_lens)).repeat(query_lens)
    prefixes = [SharedPrefix(length, np.flatnonzero(np.isin(owners, members))) for length, members in groups]
    room = len(prefix_tables(planner, prefixes, len(owners), max_jobs=999)[0]) - 1
    table, by_token = prefix_tables(planner, prefixes, len(owners), room)
    assert table[:, 3].max() > 1 and by_token[owners == 5, 1] == 64 and not by_token[owners == 7, 1]
    decode, prefill = jobs_for(query_lens, seq_lens, shape, HALF, planner=planner)
    together = PrefixJobs(planner.prefix_tile, int32(np.pad(table, ((0, 2), (0, 0)))), int32(by_token))
    tokens.block_table[3, : long // shape[3]] = 0  # only the first member's blocks may be read
    jobs = [decode._replace(prefixes=together), prefill]
    assert_rows_match(paged_attention_triton(queries, cache, tokens, 0.1, jobs=jobs, **options), expected)
