"""The C kernels against their references, for this CPU's vectors and for the portable ones."""

import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from paceline_kernels.attention.paged import paged_attention_reference
from paceline_kernels.attention.rope import PagedTokens, rope_and_cache_reference
from paceline_kernels.cpu import calls, library
from paceline_kernels.cpu.graph import CpuGraph
from paceline_kernels.cpu.packing import FORMATS, pack, sixteen_bit_type, to_int8
from paceline_kernels.cpu.paged import paged_attention_cpu, rope_and_cache_cpu
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized, dequantize
from paceline_kernels.sampling.sample import sample_reference
from paceline_kernels.slots import slot_state

COMPILERS = ["cc", "cc -mno-avx"] if platform.machine() == "x86_64" else ["cc"]


def forget_library():
    library._attempt.cache_clear()
    calls.c_kernel.cache_clear()


@pytest.fixture(scope="module", params=COMPILERS)
def vectors(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", request.param)
        forget_library()
        yield
    forget_library()


def as_stored(weight, dtype):
    return dequantize(to_int8(weight) if dtype == torch.int8 else weight.to(dtype))


def in_parts(x, size, weight, options):
    return torch.cat([calls.linear_cpu(part, weight, **options) for part in x.split(size)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 1), (5, 70, 45), (16, 96, 576), (131, 202, 1031)], ids=str)
def test_linear(vectors, dtype, shape):
    rows, outputs, inputs = shape
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) * inputs**-0.5
    bias, norm, residual = torch.randn(outputs), Norm(torch.randn(inputs), 1e-5), torch.randn(rows, outputs)
    packed, stored = pack(weight, dtype), as_stored(weight, dtype)
    close = partial(assert_close, rtol=0, atol=3e-3 if dtype == torch.int8 else 1e-4)

    assert torch.equal(calls.embed_cpu(torch.arange(outputs).flip(0), packed), stored.flip(0))
    fused = {"bias": bias, "norm": norm}
    for options in ({}, fused, *(fused | {"activation": name} for name in ("silu", "gelu_tanh", "relu2"))):
        together = calls.linear_cpu(x, packed, **options)
        close(together, linear_reference(x, stored, **options))
        for size in (1, 2, 3, 4, 7):
            assert torch.equal(calls.with_team(partial(in_parts, x, size, packed, options)), together)
    expected = linear_reference(x, stored, bias, residual=residual.clone())
    assert calls.linear_cpu(x, packed, bias, residual=residual) is residual
    close(residual, expected)


@pytest.mark.parametrize(
    ("levels", "inputs", "group", "scale_type", "offsets"),
    [
        ("int4", 576, 128, torch.float16, False),
        ("int4", 44, 16, torch.float32, True),
        ("int8", 1200, 1200, torch.bfloat16, False),
        ("int8", 96, 32, torch.float16, True),
        ("fp8", 45, 45, torch.float32, False),
        ("fp8", 384, 128, torch.bfloat16, False),
        ("fp4", 96, 32, torch.bfloat16, False),
        ("nf4", 192, 64, torch.float32, False),
    ],
    ids=str,
)
def test_quantised_weights_are_exact_and_small(vectors, levels, inputs, group, scale_type, offsets):
    outputs, groups, bits = 96 - offsets, -(-inputs // group), 8 if "8" in levels else 4
    codes = torch.randint(256, (outputs, inputs * bits // 8), dtype=torch.uint8)
    if levels == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)  # all but NaN
    scales = (torch.randn(outputs, groups) / (100 if bits == 8 else 4)).to(scale_type)
    shifts = torch.randn(outputs, groups) if offsets else None
    weight = Quantized(levels, codes.view(torch.int8) if levels == "int8" else codes, scales, group, shifts)
    packed, x, bias = pack(weight), torch.randn(15, inputs) * inputs**-0.5, torch.randn(outputs)

    assert torch.equal(calls.embed_cpu(torch.arange(outputs), packed), dequantize(weight))
    together = calls.linear_cpu(x, packed, bias)
    assert_close(together, linear_reference(x, dequantize(weight), bias), rtol=0, atol=3e-4)
    for size in (1, 2, 3, 4, 6):
        assert torch.equal(in_parts(x, size, packed, {"bias": bias}), together)
    assert inputs < 64 or 8 * packed.panels.numel() < (bits + 2) * outputs * inputs


def test_the_largest_integer_sums_do_not_overflow(vectors):
    weight = Quantized("int8", torch.full((1, 4096), -128, dtype=torch.int8), torch.ones(1, 1), 4096)
    assert calls.linear_cpu(torch.ones(1, 4096), pack(weight)).item() == pytest.approx(-128 * 4096)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_zero_or_nan_row_stays_its_own(vectors, dtype):
    x = torch.randn(3, 40)
    x[0], x[1, 7] = 0, torch.nan
    y = calls.linear_cpu(x, pack(torch.randn(20, 40), dtype))
    assert not y[0].any() and y[1].isnan().all() and y[2].isfinite().all()


def test_clamped_activation(vectors):
    x, identity = torch.randn(5, 64) * 8, torch.eye(64)
    clamped = calls.linear_cpu(x, pack(identity, torch.float32), activation="clamped_silu")
    assert_close(clamped, linear_reference(x, identity, activation="clamped_silu"))


def test_int8_is_within_half_a_step_of_each_weight():
    weight = torch.randn(64, 96) * torch.logspace(-6, 3, 96)
    weight[5] = 0
    steps = weight.unflatten(1, (3, 32)).abs().amax(2).repeat_interleave(32, 1) / 127
    assert ((as_stored(weight, torch.int8) - weight).abs() <= 0.503 * steps).all()


def test_sixteen_bits_lose_nothing_that_fits():
    weight = torch.randn(8, 8)
    assert sixteen_bit_type(weight.bfloat16().float()) == torch.bfloat16
    assert sixteen_bit_type(weight.half().float()) == torch.float16
    assert sixteen_bit_type(weight) == torch.float16
    assert sixteen_bit_type(weight * 1e6) == torch.bfloat16


def paged(spans):
    """The tokens at these (start, end) positions of each row."""
    rows = torch.cat([torch.full((end - start,), row) for row, (start, end) in enumerate(spans)])
    return rows.int(), torch.cat([torch.arange(*span) for span in spans]).int()


def attend_singly(queries, cache, tokens, *options):
    outputs = []
    for query, row, position in zip(queries, tokens.request_slots, tokens.positions, strict=True):
        token = PagedTokens(row[None], position[None], tokens.block_table)
        outputs.append(paged_attention_cpu(query[None], cache, token, *options))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "window", "normed"),
    [
        (9, 3, 64, 16, None, False),
        (4, 1, 128, 64, 37, True),
        (2, 2, 22, 4, 5, True),
        (14, 2, 104, 1, 1, False),
    ],
)
def test_rope_and_attention(vectors, heads, kv_heads, size, block_size, window, normed):
    blocks = 128 // block_size
    table = torch.randperm(4 * blocks).view(4, blocks).int()
    cache = torch.full((4 * blocks, 2, kv_heads, block_size, size), torch.nan)
    reference_cache, angles = cache.clone(), torch.randn(128, size // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    norms = [Norm(torch.rand(size), 1e-6) for _ in range(2 * normed)]

    for spans in ([(0, 1), (0, 100), (0, 15), (0, 33)], [(1, 2), (100, 101), (15, 50), (33, 36)]):
        tokens = PagedTokens(*paged(spans), table)
        qkv = torch.randn(len(tokens.request_slots), (heads + 2 * kv_heads) * size)
        queries = rope_and_cache_cpu(qkv, cache, tokens, cos_sin, *norms)
        assert_close(queries, rope_and_cache_reference(qkv, reference_cache, tokens, cos_sin, *norms))
        assert_close(cache, reference_cache, equal_nan=True)

        for options in ((size**-0.5, window), (size**-0.5, window, (), 1.5, torch.randn(heads) * 3)):
            together = paged_attention_cpu(queries, cache, tokens, *options)
            assert_close(together, paged_attention_reference(queries, cache, tokens, *options))
            alone = calls.with_team(partial(attend_singly, queries, cache, tokens, *options))
            assert torch.equal(alone, together)


def attend_densely(queries, keys, values, visible):
    """PyTorch's own attention over one sequence, whose arguments are [tokens, heads, head size]."""
    heads_first = (each.transpose(0, 1) for each in (queries, keys, values))
    attended = F.scaled_dot_product_attention(*heads_first, visible, scale=0.2, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def unrotated(positions, size):
    return torch.cat([torch.ones(positions, size // 2), torch.zeros(positions, size // 2)], 1)


IMPLEMENTATIONS = pytest.mark.parametrize(
    ("rope_and_cache", "attention"),
    [(rope_and_cache_cpu, paged_attention_cpu), (rope_and_cache_reference, paged_attention_reference)],
    ids=["c", "reference"],
)


@IMPLEMENTATIONS
@pytest.mark.parametrize("chunk_size", [1, 12, 32])
def test_chunked_local_attention(vectors, rope_and_cache, attention, chunk_size):
    cache, table = torch.full((7, 2, 2, 8, 16), torch.nan), torch.randperm(7)[None].int()
    tokens, qkv = PagedTokens(*paged([(0, 50)]), table), torch.randn(50, 8, 16)
    queries = rope_and_cache(qkv.flatten(1), cache, tokens, unrotated(50, 16))
    chunks = torch.arange(50) // chunk_size
    expected = attend_densely(*qkv.split([4, 2, 2], 1), (chunks[:, None] == chunks).tril())
    assert_close(attention(queries, cache, tokens, 0.2, chunk_size=chunk_size), expected)

    cache[table[0, :4]] = torch.nan  # blocks before the chunk are freed
    last = PagedTokens(*paged([(45, 50)]), table)
    assert_close(attention(queries[45:], cache, last, 0.2, chunk_size=chunk_size), expected[45:])


@IMPLEMENTATIONS
def test_a_sequence_reads_blocks_that_another_writes_in_the_same_step(vectors, rope_and_cache, attention):
    # The reader comes first in the step, and its first 16 tokens are the writer's.
    cache, table = torch.full((4, 2, 2, 8, 16), torch.nan), torch.tensor([[0, 1, 3], [0, 1, 2]]).int()
    tokens, qkv = PagedTokens(*paged([(16, 21), (0, 19)]), table), torch.randn(24, 8, 16)
    queries = rope_and_cache(qkv.flatten(1), cache, tokens, unrotated(21, 16))
    whole_reader, causal = torch.cat([qkv[5:21], qkv[:5]]), torch.ones(21, 21).bool().tril()
    expected = attend_densely(*whole_reader.split([4, 2, 2], 1), causal)[16:]
    assert_close(attention(queries, cache, tokens, 0.2)[:5], expected)


def test_a_layer_that_shares_a_cache_rotates_its_queries_and_writes_nothing(vectors):
    cache, tokens = torch.zeros(1, 2, 2, 8, 16), PagedTokens(*paged([(2, 7)]), torch.zeros(1, 1).int())
    qkv, cos_sin, norm = torch.randn(5, 8 * 16), torch.randn(7, 16), Norm(torch.rand(16), 1e-6)
    queries = rope_and_cache_cpu(qkv[:, :64], cache, tokens, cos_sin, norm, queries_only=True)
    assert not cache.any()
    assert_close(queries, rope_and_cache_reference(qkv, cache, tokens, cos_sin, norm, norm))


@pytest.mark.parametrize("vocabulary", [3, 1001])
def test_sampling(vectors, vocabulary):
    filters = [(0, 1.0, 0.0), (7, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.2), (40, 0.5, 0.01), (1, 1e-6, 1.0)]
    settings = [(temperature, *own) for temperature in (0.0, 0.05, 0.8, 3.0) for own in filters] * 8
    states = [slot_state(row + 1, 0, *own, seed=row * 0x9E3779B97F4A7) for row, own in enumerate(settings)]
    state, rows = torch.from_numpy(np.stack(states)), torch.randperm(len(settings)).int()
    logits = (torch.randn(len(rows), vocabulary) * 8).round() / 4  # with ties
    logits[:, 1] = -torch.inf
    assert torch.equal(calls.sample_cpu(logits, state, rows), sample_reference(logits, state, rows))
    of_nan = calls.sample_cpu(torch.full_like(logits, torch.nan), state, rows)
    assert ((of_nan >= 0) & (of_nan < vocabulary)).all()


def test_a_team_returns_results_and_errors(vectors):
    x, weight = torch.randn(9, 256), pack(torch.randn(256, 256), torch.bfloat16)
    expected = calls.linear_cpu(x, weight)
    results = calls.with_team(lambda: [calls.linear_cpu(x, weight) for _ in range(500)])
    assert all(torch.equal(result, expected) for result in results)
    with pytest.raises(IndexError, match="embed"):
        calls.with_team(lambda: calls.embed_cpu(torch.tensor([256]), weight))
    with pytest.raises(TypeError, match="float32"):
        calls.linear_cpu(x.half(), weight)


@pytest.mark.parametrize(("between", "runs"), [(torch.Tensor.contiguous, 1), (torch.Tensor.relu, 3)])
def test_a_graph_replays_c_kernels_but_reruns_work_that_pytorch_shares(vectors, between, runs):
    x, weight, graph, outputs = torch.empty(2, 64), pack(torch.randn(64, 64)), CpuGraph(), []

    def work():
        outputs.append(calls.linear_cpu(between(calls.linear_cpu(x, weight)), weight))
        return outputs[-1]

    for _ in range(3):
        expected = calls.linear_cpu(between(calls.linear_cpu(x.normal_(), weight)), weight)
        assert torch.equal(graph.run(work), expected)
    assert len(outputs) == runs


def test_a_team_follows_torchs_thread_count_on_any_thread():
    team_size = ctypes.CDLL(torch._C.__file__).omp_get_num_threads
    before = torch.get_num_threads()
    wanted = os.cpu_count() + 1  # not OpenMP's default
    torch.set_num_threads(wanted)
    try:
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(calls.with_team, team_size).result() == wanted
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_the_cache_is_reused_mended_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    monkeypatch.setenv("CC", "cc -O0")  # quick to compile
    library._build()
    (built,) = (tmp_path / "first/paceline/cpu").iterdir()
    inode = built.stat().st_ino
    library._build()
    assert built.stat().st_ino == inode

    for name, mode, replaced in (("damaged", 0o700, True), ("shared", 0o777, False)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        found = tmp_path / name / "paceline/cpu" / built.name
        found.parent.mkdir(parents=True)
        found.parent.chmod(mode)
        found.write_bytes(b"junk")
        assert library._build().linear
        assert (found.read_bytes() != b"junk") == replaced


def test_gates_between_the_query_heads_are_passed_over():
    cache, tokens = torch.zeros(1, 2, 2, 4, 16), PagedTokens(*paged([(0, 3)]), torch.zeros(1, 1).int())
    heads, cos_sin, reference_cache = torch.randn(3, 12, 16), torch.randn(3, 16), cache.clone()
    without_gates = heads[:, [0, 2, 4, 6, 8, 9, 10, 11]].flatten(1)
    expected = rope_and_cache_reference(without_gates, reference_cache, tokens, cos_sin)
    for rope_and_cache in (rope_and_cache_cpu, rope_and_cache_reference):
        assert_close(rope_and_cache(heads.flatten(1), cache.zero_(), tokens, cos_sin, gated=True), expected)
        assert_close(cache, reference_cache)
