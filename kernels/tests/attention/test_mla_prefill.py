"""MLA's expanded form, and the up-projections of its absorbed form."""

import numpy as np
import pytest
import torch
from attention_cases import paged
from kernel_cases import HALF, ON_GPU, assert_rows_match, int32, needs_triton, normal

from paceline_kernels.attention import mla_jobs, mla_prefill
from paceline_kernels.attention.mla_absorb import per_head_linear_reference, per_head_linear_triton
from paceline_kernels.attention.mla_jobs import ExpandedJobs, ExpansionPlanner, expanded_tile
from paceline_kernels.attention.mla_prefill import expanded_attention_reference, expanded_attention_triton
from paceline_kernels.attention.paged import paged_attention_reference

# The latent's size, then a head's without RoPE, with it, and its value's.
ODD, PUBLISHED = (40, 12, 8, 24), (512, 128, 64, 128)
each_size = pytest.mark.parametrize(("dtype", "sizes"), [(torch.float32, ODD), (HALF, PUBLISHED)])


def mla_step(query_lens, seq_lens, heads, sizes, dtype):
    rank, nope, rope, value = sizes
    cache, tokens = paged(query_lens, seq_lens, (heads, 1, rank + rope, 16), dtype)
    queries = normal(sum(query_lens), heads, nope + rope, dtype=dtype).split([nope, rope], dim=2)
    up_weight = normal(heads, nope + value, rank, dtype=dtype, std=rank**-0.5)
    return *queries, cache[:, :1].contiguous(), tokens, up_weight, (nope + rope) ** -0.5


def test_the_two_references_agree():
    q_nope, q_rope, cache, tokens, up_weight, scale = step = mla_step([1, 20], [9, 37], 3, ODD, torch.float32)
    expanded, absorbed, latent_queries = normal(21, 3, 24), normal(21, 3, 24), normal(21, 3, 40)
    expanded_attention_reference(*step, expanded, None)
    per_head_linear_reference(q_nope, up_weight[:, :12], latent_queries)
    queries = torch.cat([latent_queries, q_rope], dim=2)
    latents = paged_attention_reference(queries, cache, tokens, scale, kv_lora_rank=40)
    per_head_linear_reference(latents.view(21, 3, 40), up_weight[:, 12:].mT, absorbed)
    assert_rows_match(expanded, absorbed)


@pytest.mark.slow
@pytest.mark.gpu
@needs_triton
@each_size
def test_long_chunks_attend_to_expanded_keys(dtype, sizes, monkeypatch):
    query_lens, seq_lens = np.array([1, 70, 5, 64]), np.array([30, 70, 20, 135])
    if ON_GPU:
        query_lens, seq_lens = np.append(query_lens, [1000, 130]), np.append(seq_lens, [1000, 9001])
    heads, planner = 15 if ON_GPU else 3, ExpansionPlanner(expanded_tile(dtype.itemsize))
    step = mla_step(query_lens.tolist(), seq_lens.tolist(), heads, sizes, dtype)
    is_expanded = planner.choose(query_lens, seq_lens, query_lens > 1)
    tables = planner.jobs(query_lens, seq_lens + 130, is_expanded)  # the lengths may be upper bounds
    jobs = ExpandedJobs(planner.tile, *(int32(np.pad(each, ((0, 1), (0, 0)))) for each in tables))
    # Room for two heads of the published size, so that the last turn is a short one.
    monkeypatch.setattr(mla_prefill, "WORKSPACE_BYTES", 2 * len(jobs.keys) * 128 * 256 * 2)

    out = normal(query_lens.sum(), heads, sizes[3], dtype=dtype)
    before, expected = out.clone(), torch.empty_like(out, dtype=torch.float32)
    expanded_attention_triton(*step, out, jobs)
    expanded_attention_reference(*step, expected, jobs)
    written = torch.from_numpy(is_expanded.repeat(query_lens))
    assert_rows_match(out[written], expected[written], slack=2)  # the keys and values are rounded too
    assert torch.equal(out[~written], before[~written])


@pytest.mark.gpu
@needs_triton
@each_size
def test_each_head_has_its_own_projection(dtype, sizes):
    rank, nope, _, value = sizes
    key_up, value_up = normal(2, nope + value, rank, dtype=dtype, std=0.1).split([nope, value], dim=1)
    for weight, jobs, rows in (
        (key_up, None, slice(None)),
        (value_up.mT, int32([[32, 5, 0, 0], [0, 0, 0, 0]]), slice(32, 37)),
    ):
        _, k, n = weight.shape
        x, out = normal(41, 2, k + 8, dtype=dtype)[..., :k], normal(41, 2, n + 8, dtype=dtype)
        expected = out.to(torch.float32, copy=True)
        per_head_linear_triton(x, weight, out[..., :n], jobs)
        per_head_linear_reference(x[rows].float(), weight.float(), expected[rows, :, :n])
        assert_rows_match(out, expected)


def test_the_planner_bounds_its_keys_and_leaves_no_token_out(monkeypatch):
    monkeypatch.setattr(mla_jobs, "MAX_EXPANDED_KEYS", 1024)
    query_lens, seq_lens = np.array([1, 63, 64, 200, 70, 100]), np.array([5000, 5000, 129, 768, 70, 100])
    planner = ExpansionPlanner(expanded_tile(2))
    is_expanded = planner.choose(query_lens, seq_lens, query_lens > 1)
    assert is_expanded.tolist() == [False, False, True, True, False, False]
    _, queries, absorbed = tables = planner.jobs(query_lens, seq_lens, is_expanded)
    assert all(map(int.__le__, map(len, tables), planner.max_jobs(int(query_lens.sum()))))

    def tokens_of(table):
        return sorted(token for first, count, *_ in table for token in range(first, first + count))

    assert tokens_of(queries) == [*range(64, 328)]
    assert tokens_of(absorbed) == [*range(64), *range(320, 498)]
