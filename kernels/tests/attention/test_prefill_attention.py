"""Hopper's prefill attention against the reference: on a GPU, or else in the CUDA emulator."""

from typing import NamedTuple

import pytest
import torch
from attention_cases import hopper_prefill_jobs, paged
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import DEVICE, ON_GPU, assert_rows_match, int32, normal

from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton
from paceline_kernels.attention.tiles import CUDA_PREFILL_TILES, attention_planner
from paceline_kernels.cuda import compiler, kernel
from paceline_kernels.launch import compile_only
from paceline_kernels.tune.problems import AttentionProblem, ModelShape
from paceline_kernels.workspace import current_workspace

FP8 = torch.float8_e4m3fn
nightly = pytest.mark.nightly
attend = emulate_cuda(paged_attention_triton)


class Layer(NamedTuple):
    shape: tuple[int, int, int, int]  # query heads, KV heads, head size, block size
    dtype: torch.dtype = torch.bfloat16
    fp8_cache: bool = False
    window: int | None = None
    chunk_size: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    lookahead: bool = False


def check(layer, query_lens, seq_lens, **tile_changes):
    """Compare the kernel with the reference on one step, and return the step's jobs."""
    heads, _, size, block_size = layer.shape
    cache, tokens = paged(query_lens, seq_lens, layer.shape, layer.dtype)
    # Small keys alternate with large ones, so that a row's maximum leaps and its sums are rescaled.
    is_large = torch.arange(tokens.block_table.shape[1] * block_size, device=DEVICE) // 128 % 2
    cache[tokens.block_table, 0] *= (0.1 + 1.7 * is_large).view(-1, 1, block_size, 1).to(cache.dtype)
    queries = normal(sum(query_lens), heads + 2, size, dtype=layer.dtype, std=2)[:, :-2]
    options = {"window": layer.window, "chunk_size": layer.chunk_size, "soft_cap": layer.soft_cap}
    if layer.sinks:
        options["sinks"] = normal(heads, dtype=layer.dtype, std=3)
    if layer.lookahead:  # each token sees the whole of its chunk
        options["lookahead"] = int32([later for count in query_lens for later in reversed(range(count))])
    if layer.fp8_cache:
        cache = cache.clamp(-448, 448).to(FP8)
        options["cache_scales"] = torch.tensor([0.7, 3.0], device=DEVICE)
    expected = paged_attention_reference(queries.float(), cache.float(), tokens, 0.1, **options)

    # Blocks that a sequence has freed or not yet been given may hold anything.
    for blocks, count, context in zip(tokens.block_table, query_lens, seq_lens, strict=True):
        blocks[-(-context // block_size) :] = 0
        blocks[: max(context - count - (layer.window or layer.chunk_size or context), 0) // block_size] = 0
    cache[0] = torch.nan

    jobs = hopper_prefill_jobs(query_lens, seq_lens, layer.shape, layer.dtype, cache, **tile_changes)
    for _ in range(10 if ON_GPU else 1):  # the blocks race for work, and the splits to merge
        actual = attend(queries, cache, tokens, 0.1, jobs=[jobs], **options)
        slack = 8 if layer.fp8_cache and layer.dtype == torch.float16 else 1.5 if layer.fp8_cache else 1
        assert_rows_match(actual.view(-1, size), expected.view(-1, size), slack)
    assert not current_workspace(queries.device).arrivals.any()
    return jobs.table


LAYERS = [
    pytest.param(Layer((14, 2, 64, 16), torch.float16, window=300, sinks=True), id="window and sinks"),
    pytest.param(Layer((8, 2, 128, 64), fp8_cache=True), id="fp8"),
    pytest.param(Layer((8, 2, 128, 64)), id="llama", marks=nightly),
    pytest.param(Layer((2, 2, 128, 256), chunk_size=333), id="chunks", marks=nightly),
    pytest.param(Layer((10, 2, 128, 32), window=50, lookahead=True), id="lookahead", marks=nightly),
    pytest.param(Layer((4, 2, 256, 64), soft_cap=3.0), id="soft cap", marks=nightly),
    pytest.param(Layer((16, 2, 512, 64)), id="512", marks=nightly),
    pytest.param(Layer((16, 2, 64, 64), fp8_cache=True, sinks=True), id="fp8, 64", marks=nightly),
    pytest.param(Layer((6, 2, 256, 16), torch.float16, True, soft_cap=9.0), id="fp8, 256", marks=nightly),
]


@needs_cuda_kernels
@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_blocks_share_whole_and_split_jobs(layer):
    jobs = check(layer, [3, 35, 2], [1100, 35, 257], split_programs=24, min_split_keys=128)
    assert jobs[0, 3] > 1 and jobs[:, 1].count_nonzero() * layer.shape[1] > 24 // 4


@needs_cuda_kernels
@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="too large for the emulator")
@pytest.mark.parametrize("layer", [pytest.param(*each.values, id=each.id) for each in LAYERS])
@pytest.mark.parametrize(
    ("query_lens", "seq_lens"),
    [([2, 37, 700, 2100, *[129] * 30], [2, 37, 700, 6001, *range(129, 1029, 30)]), ([150, 9], [30001, 4000])],
    ids=["many jobs", "long prefixes"],
)
def test_large_steps(layer, query_lens, seq_lens):
    check(layer, query_lens, seq_lens)


def test_only_16_bit_queries_of_the_usual_sizes_take_the_cuda_kernel(monkeypatch):
    def is_cuda(head_size, element_size=2, invariant=False):
        planner = attention_planner(32, 8, head_size, element_size, element_size, invariant, max_decode_len=9)
        assert not planner.decode_tile.cuda
        return planner.for_long_steps().prefill_tile.cuda

    monkeypatch.setattr(kernel, "_is_supported", lambda: True)
    assert is_cuda(64) and is_cuda(128) and is_cuda(256)
    assert not (is_cuda(80) or is_cuda(128, element_size=4) or is_cuda(128, invariant=True))
    monkeypatch.setattr(kernel, "_is_supported", lambda: False)
    assert not is_cuda(128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache_bytes", "head_size"),
    [pytest.param(*key, marks=() if key == (2, 128) else nightly) for key in CUDA_PREFILL_TILES],
)
def test_compiles_with_no_spills_and_asynchronous_products(cache_bytes, head_size, monkeypatch):
    pytest.importorskip("cuda.bindings")
    variants = []
    monkeypatch.setattr(kernel, "_is_supported", lambda: True)
    monkeypatch.setattr(kernel, "cubin_of", variants.append)
    step = AttentionProblem(ModelShape.of_heads(32, 8, head_size), [9], [9], 64, torch.device("meta"))
    jobs = step.jobs(attention_planner(32, 8, head_size, 2, cache_bytes, invariant=False))
    cache = step.caches[0].to(FP8) if cache_bytes == 1 else step.caches[0]
    with compile_only():
        paged_attention_triton(step.queries, cache, step.tokens, 0.1, window=1024, jobs=jobs)
    [variant] = variants
    _, log = compiler.run_nvrtc(variant.source())
    assert "serialized" not in log
    assert " 0 bytes spill stores" in log
