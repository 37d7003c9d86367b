import numpy as np
import pytest
import torch
from attention_cases import jobs_for, paged
from kernel_cases import (
    DEVICE,
    HALF,
    ON_GPU,
    assert_rows_match,
    both_types,
    int32,
    needs_fp8,
    needs_triton,
    normal,
)

from paceline_kernels.attention.jobs import AttentionJobs, AttentionTile, JobPlanner
from paceline_kernels.attention.mla import mla_rope_and_cache_reference, mla_rope_and_cache_triton
from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton
from paceline_kernels.attention.rope import PagedTokens, rope_and_cache_reference, rope_and_cache_triton
from paceline_kernels.attention.tiles import attention_planner, mla_planner
from paceline_kernels.cuda import kernel
from paceline_kernels.norm import Norm

pytestmark = [needs_triton, pytest.mark.slow, pytest.mark.gpu]
FP8 = torch.float8_e4m3fn
# Query heads, KV heads, head size, block size.
head_shapes = pytest.mark.parametrize(
    "shape", [(9, 3, 64, 16), (7, 1, 80, 32), (8, 2, 128, 64)], ids=["smollm", "odd", "llama"]
)


@both_types
@head_shapes
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_cache(dtype, shape, normed):
    heads, kv_heads, size, _ = shape
    cache, tokens = paged([1, 5, 3], [40, 5, 66], shape, dtype)
    qkv, cos_sin = normal(9, (heads + 2 * kv_heads) * size, dtype=dtype), normal(66, size)
    norms = [Norm(normal(size, dtype=dtype), 1e-6) for _ in range(2 * normed)]
    reference_cache = cache.clone()
    expected = rope_and_cache_reference(qkv.clone(), reference_cache, tokens, cos_sin, *norms)
    assert_rows_match(rope_and_cache_triton(qkv, cache, tokens, cos_sin, *norms), expected)
    assert_rows_match(cache, reference_cache)


@head_shapes
@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, None), (HALF, None), (HALF, 50)])
def test_any_mix_of_query_lengths(dtype, shape, window):
    query_lens, seq_lens = [1, 37, 1, 2, 1, 21], [1, 37, 300, 130, 64, 150]
    if ON_GPU:
        query_lens, seq_lens = (
            [*query_lens, 1, 700, *[1] * 40],
            [*seq_lens, 9001, 2500, *range(500, 1500, 25)],
        )
    cache, tokens = paged(query_lens, seq_lens, shape, dtype)
    queries = normal(sum(query_lens), shape[0] + 2, shape[2], dtype=dtype, std=2)[:, :-2]
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, window)
    jobs = jobs_for(query_lens, seq_lens, shape, dtype, tma=dtype == HALF)
    for _ in range(20 if ON_GPU else 1):  # the splits race to merge
        assert_rows_match(paged_attention_triton(queries, cache, tokens, 0.1, window, jobs), expected)


@pytest.mark.parametrize(
    ("shape", "max_decode_len", "mask"),
    [
        ((8, 2, 128, 64), 4, {}),  # the decode tile already holds the run
        ((9, 3, 64, 16), 7, {"window": 130}),  # it needs the large tile
        ((14, 2, 64, 32), 11, {"chunk_size": 200}),  # the run overflows the largest tile
    ],
)
def test_decode_runs_of_drafts(shape, max_decode_len, mask):
    # 258 leaves the last split only keys that the run's first tokens may not see; 202 crosses a chunk.
    query_lens = [max_decode_len, 1, 2, 20, max_decode_len, 3]
    seq_lens = [258, 140, 2, 30, 202, 9001 if ON_GPU else 70]
    cache, tokens = paged(query_lens, seq_lens, shape, HALF)
    queries, sinks = (
        normal(sum(query_lens), shape[0], shape[2], dtype=HALF, std=2),
        normal(shape[0], dtype=HALF),
    )
    planner = attention_planner(*shape[:3], 2, 2, invariant=False, max_decode_len=max_decode_len)
    jobs = jobs_for(query_lens, seq_lens, shape, HALF, planner=planner)
    _, num_tokens, _, num_splits = jobs[0].table.T
    assert ((num_tokens > 1) & (num_splits > 1)).any()
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, sinks=sinks, **mask)
    for _ in range(20 if ON_GPU else 1):  # the splits race to merge
        actual = paged_attention_triton(queries, cache, tokens, 0.1, jobs=jobs, sinks=sinks, **mask)
        assert_rows_match(actual, expected)


def test_chunked_local_attention_in_prefill_and_decode():
    shape, query_lens, seq_lens = (4, 2, 64, 16), [1, 1, 60], [40, 41, 130]
    cache, tokens = paged(query_lens, seq_lens, shape, HALF)
    queries, jobs = normal(62, 4, 64, dtype=HALF, std=2), jobs_for(query_lens, seq_lens, shape, HALF)
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, chunk_size=40)
    cache[tokens.block_table[1:, :2]] = torch.nan  # blocks before the chunk are freed
    assert_rows_match(paged_attention_triton(queries, cache, tokens, 0.1, jobs=jobs, chunk_size=40), expected)


@pytest.mark.parametrize("rope_and_cache", [rope_and_cache_reference, rope_and_cache_triton])
def test_a_layer_that_shares_a_cache_rotates_its_queries_and_writes_nothing(rope_and_cache):
    cache, tokens = paged([1, 3], [40, 5], (6, 2, 64, 16), HALF)
    qkv, cos_sin, norm = normal(4, 10 * 64, dtype=HALF), normal(40, 64), Norm(normal(64, dtype=HALF), 1e-6)
    expected, before = (
        rope_and_cache_reference(qkv, cache.clone(), tokens, cos_sin, norm, norm),
        cache.clone(),
    )
    queries = rope_and_cache(qkv[:, : 6 * 64].contiguous(), cache, tokens, cos_sin, norm, queries_only=True)
    assert_rows_match(queries, expected)
    assert torch.equal(cache, before)


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "is_long"),
    [
        ([8192], [8192], True),
        ([1, 2048], [9, 2**30], True),
        ([2048], [4096], False),
        ([1] * 8 + [1016], [200] * 8 + [20000], True),
        ([512], [100000], False),
        ([1] * 1000, [30000] * 1000, False),
        ([4096], [4096], False),
        ([512] * 16, [512] * 16, False),
    ],
)
def test_only_long_steps_take_the_long_tile(query_lens, seq_lens, is_long):
    prefill, long = AttentionTile(64, 32, 4, 3), AttentionTile(256, 64, 8, 3)
    planner = JobPlanner(8, 4, prefill, prefill, long).for_step(np.int32(query_lens), np.int32(seq_lens))
    assert planner.prefill_tile == (long if is_long else prefill)


@pytest.mark.skipif(not ON_GPU, reason="only a measured GPU has a long tile")
@pytest.mark.parametrize(("heads", "block_size", "window"), [(2, 64, None), (8, 64, None), (14, 16, 50)])
def test_the_long_tile(heads, block_size, window, monkeypatch):
    monkeypatch.setattr(kernel, "_is_supported", lambda: False)  # or the CUDA kernel takes its place
    shape, query_lens, seq_lens = (heads, 2, 128, block_size), [1, 3, 700, 2100], [70, 130, 700, 6001]
    cache, tokens = paged(query_lens, seq_lens, shape, HALF)
    queries, planner = (
        normal(sum(query_lens), heads, 128, dtype=HALF, std=2),
        attention_planner(*shape[:3], 2, 2, False),
    )
    jobs = jobs_for(query_lens, seq_lens, shape, HALF, planner=planner.for_long_steps())
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, window)
    assert_rows_match(paged_attention_triton(queries, cache, tokens, 0.1, window, jobs), expected)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter multiplies with NumPy, in an order of its own")
def test_invariant_tiles_give_a_token_the_same_bits_alone_and_in_a_run():
    shape, count, context = (8, 2, 128, 64), 40, 150
    cache, tokens = paged([count], [context], shape, HALF)
    queries = normal(count, 8, 128, dtype=HALF)
    run = paged_attention_triton(
        queries, cache, tokens, 0.1, None, jobs_for([count], [context], shape, HALF, True)
    )
    singles = jobs_for([1] * count, range(context - count + 1, context + 1), shape, HALF, True)
    assert torch.equal(paged_attention_triton(queries, cache, tokens, 0.1, None, singles), run)


def test_an_overflow_leaves_nothing_in_the_cache_that_could_spoil_its_next_owner():
    cache, tokens = paged([2], [2], (2, 1, 64, 16), HALF)
    qkv = torch.tensor([[torch.nan], [-torch.inf]], dtype=HALF, device=DEVICE).repeat(1, 4 * 64)
    rope_and_cache_triton(qkv, cache, tokens, normal(2, 64))
    jobs = jobs_for([1], [1], (2, 1, 64, 16), HALF, invariant=True)
    jobs = [AttentionJobs(tile._replace(tma=True), table) for tile, table, _ in jobs]
    first = PagedTokens(tokens.request_slots[:1], tokens.positions[:1], tokens.block_table)
    queries = rope_and_cache_triton(normal(1, 4 * 64, dtype=HALF), cache, first, normal(2, 64))
    assert paged_attention_triton(queries, cache, first, 0.1, None, jobs).isfinite().all()


@both_types
def test_soft_cap_and_sinks(dtype):
    shape, query_lens, seq_lens = (4, 1, 256, 16), [1, 20, 1], [2, 45, 200]
    cache, tokens = paged(query_lens, seq_lens, shape, dtype)
    queries, sinks = normal(22, 4, 256, dtype=dtype), normal(4, dtype=dtype, std=3)
    options = 0.1, 150, jobs_for(query_lens, seq_lens, shape, dtype), 2.0, sinks
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, *options)
    assert_rows_match(paged_attention_triton(queries, cache, tokens, *options), expected)


def test_angles_given_for_each_token():
    cache, tokens = paged([1, 3], [40, 5], (2, 1, 64, 16), HALF)
    qkv, table, by_position = normal(4, 4 * 64, dtype=HALF), normal(40, 64), cache.clone()
    expected = rope_and_cache_reference(qkv, by_position, tokens, table)
    for rope_and_cache in (rope_and_cache_reference, rope_and_cache_triton):
        own = cache.clone()
        assert_rows_match(
            rope_and_cache(qkv.clone(), own, tokens, table[tokens.positions], per_token=True), expected
        )
        assert_rows_match(own, by_position)


@needs_fp8
def test_an_fp8_cache_is_scaled_and_saturates():
    cache, tokens = paged([3], [3], (2, 1, 64, 16), HALF)
    cache, scales = torch.zeros_like(cache, dtype=FP8), torch.tensor([0.25, 4.0], device=DEVICE)
    # These are exact in FP8, since the interpreter does not round as a GPU does.
    qkv = normal(3, 4 * 64, std=8).to(FP8).to(HALF)
    qkv[qkv.abs() < 1], qkv[0, 130], qkv[1, 200] = 1, 500, -6e4
    unrotated, reference_cache = (
        torch.eye(2, device=DEVICE)[:1].repeat_interleave(32, 1).repeat(3, 1),
        cache.clone(),
    )
    rope_and_cache_reference(qkv, reference_cache, tokens, unrotated, cache_scales=scales)
    rope_and_cache_triton(qkv, cache, tokens, unrotated, cache_scales=scales)
    assert torch.equal(cache.float(), reference_cache.float())
    assert (cache.float().min(), cache.float().max()) == (-448, 448)
    rope_and_cache_triton(qkv * torch.nan, cache, tokens, unrotated, cache_scales=scales)
    assert cache[:, 1].float().isfinite().all()


@needs_fp8
@pytest.mark.parametrize(("dtype", "soft_cap"), [(torch.float32, 2.0), (HALF, None)])
def test_attention_over_an_fp8_cache(dtype, soft_cap):
    shape, query_lens, seq_lens = (8, 2, 128, 64), [1, 20, 1], [2, 45, 3000 if ON_GPU else 200]
    cache, tokens = paged(query_lens, seq_lens, shape, torch.float32)
    cache, scales = cache.clamp(-448, 448).to(FP8), torch.tensor([0.7, 3.0], device=DEVICE)
    queries = normal(22, 8, 128, dtype=dtype)
    options = 0.1, None, jobs_for(query_lens, seq_lens, shape, dtype, tma=dtype == HALF), soft_cap, None
    expected = paged_attention_reference(
        queries.float(), cache.float() * scales.view(2, 1, 1, 1), tokens, *options
    )
    assert_rows_match(paged_attention_triton(queries, cache, tokens, *options, scales), expected)


@needs_fp8
@pytest.mark.parametrize("magnitude", [1e-9, 1e9])
@pytest.mark.parametrize(
    "shape", [(8, 2, 128, 64), *[(8, 1, 64, 16), (16, 4, 256, 64), (16, 2, 512, 64)] * ON_GPU]
)
def test_decoding_over_an_fp8_cache_keeps_the_range_of_bfloat16_queries(shape, magnitude):
    query_lens, seq_lens = [1, 1, 1], [2, 45, 9001 if ON_GPU else 200]
    cache, tokens = paged(query_lens, seq_lens, shape, torch.float32)
    cache, scales = cache.clamp(-448, 448).to(FP8), torch.tensor([0.7 / magnitude, 3.0], device=DEVICE)
    queries = (normal(3, shape[0], shape[2]) * magnitude).bfloat16()
    queries[1, 1] = 0
    planner = attention_planner(*shape[:3], 2, 1, invariant=False)
    decode, _ = jobs_for(query_lens, seq_lens, shape, HALF, planner=planner)
    expected = paged_attention_reference(queries.float(), cache, tokens, 0.1, cache_scales=scales)
    actual = paged_attention_triton(queries, cache, tokens, 0.1, jobs=[decode], cache_scales=scales)
    assert_rows_match(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_lora_rank", "rotary", "interleaved"),
    [
        (torch.float32, 6, 40, 8, False),
        (HALF, 16, 512, 64, True),
        (HALF, 128 if ON_GPU else 32, 512, 64, True),
    ],
)
def test_mla(dtype, heads, kv_lora_rank, rotary, interleaved):
    shape, query_lens, seq_lens = (heads, 1, kv_lora_rank + rotary, 64), [1, 3, 1], [2, 70, 150]
    if ON_GPU:
        query_lens, seq_lens = [*query_lens, 1, 300], [*seq_lens, 9001, 1000]
    cache, tokens = paged(query_lens, seq_lens, shape, dtype)
    cache, count = cache[:, :1].contiguous(), sum(query_lens)
    keys = normal(count, 24 + kv_lora_rank + rotary, dtype=dtype)[:, 24:]
    unrotated = normal(count, heads, 16 + rotary, dtype=dtype)[..., 16:]
    queries = normal(count, heads, kv_lora_rank + rotary, dtype=dtype)
    rest = tokens, normal(max(seq_lens), rotary), Norm(normal(kv_lora_rank, dtype=dtype), 1e-6), interleaved
    reference_queries, reference_cache = queries.clone(), cache.clone()
    mla_rope_and_cache_reference(
        keys, unrotated, reference_queries[..., kv_lora_rank:], reference_cache, *rest
    )
    mla_rope_and_cache_triton(keys, unrotated, queries[..., kv_lora_rank:], cache, *rest)
    assert_rows_match(queries, reference_queries)
    assert_rows_match(cache, reference_cache)

    jobs = jobs_for(query_lens, seq_lens, shape, dtype, planner=mla_planner(heads, dtype.itemsize))
    expected = paged_attention_reference(
        queries.float(), cache.float(), tokens, 0.07, kv_lora_rank=kv_lora_rank
    )
    assert_rows_match(
        paged_attention_triton(queries, cache, tokens, 0.07, jobs=jobs, kv_lora_rank=kv_lora_rank), expected
    )


@pytest.mark.parametrize(
    "variant",
    [
        {"rotary_dim": 32, "gated": True},
        {"interleaved": True},
        {"normalize_values": True},
        {"normalize_values": True, "keys_as_values": True},
    ],
    ids="-".join,
)
def test_variants_of_rope_and_cache(variant):
    cache, tokens = paged([1, 3], [40, 5], (6, 2, 80, 16), HALF)
    num_heads = 8 if "keys_as_values" in variant else 16 if "gated" in variant else 10
    qkv = normal(4, num_heads * 80, dtype=HALF, std=3)
    norms = [Norm(normal(80, dtype=HALF), 1e-6) for _ in range(2)]
    options, reference_cache = variant | {"query_scales": normal(40)}, cache.clone()
    inputs = tokens, normal(40, 80), *norms
    expected = rope_and_cache_reference(qkv, reference_cache, *inputs, **options)
    assert_rows_match(rope_and_cache_triton(qkv, cache, *inputs, **options), expected)
    assert_rows_match(cache, reference_cache)


@pytest.mark.parametrize("window", [None, 20])
def test_an_images_tokens_see_the_rest_of_it(window):
    shape, query_lens, seq_lens = (4, 2, 64, 16), [1, 100, 2], [40, 130, 20]
    cache, tokens = paged(query_lens, seq_lens, shape, HALF)
    queries, jobs = normal(103, 4, 64, dtype=HALF, std=2), jobs_for(query_lens, seq_lens, shape, HALF)
    lookahead = int32([0, 0, 0, *range(89, -1, -1), *[0] * 8, 1, 0])
    expected = paged_attention_reference(
        queries.float(), cache.float(), tokens, 0.1, window, lookahead=lookahead
    )
    actual = paged_attention_triton(queries, cache, tokens, 0.1, window, jobs, lookahead=lookahead)
    assert_rows_match(actual, expected)
