"""The mixed-input GEMM on repacked weights, against the reference on the weights as they were."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import ON_GPU, assert_rows_match, needs_triton, normal, random_quantized

from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed import repacked_linear
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.moe.fused_moe import ExpertWeights, fused_moe_reference, fused_moe_triton
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import dequantize
from paceline_kernels.quant.repack import dequantize_repacked, repack

pytestmark = [pytest.mark.gpu, needs_cuda_kernels]
nightly_on_cpu = [] if ON_GPU else [pytest.mark.nightly]
BF16, FP16 = torch.bfloat16, torch.float16
linear, moe = emulate_cuda(repacked_linear), emulate_cuda(fused_moe_triton)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=nightly_on_cpu)], ids=str)
@pytest.mark.parametrize("layout", ["awq", "nvfp4", "fp8-blocks"])
def test_repacking_keeps_every_weight(layout, dtype):
    weight = random_quantized(layout, 70, 320)
    weight = replace(weight, scales=weight.scales.T.contiguous().T)  # as a format may leave them
    actual = emulate_cuda(dequantize_repacked)(repack(weight, dtype), dtype)
    tolerance = 2 * torch.finfo(dtype).eps  # the scale, the product and the result are each rounded
    absolute = tolerance * (0.1 if layout == "awq" else 1e-4)  # an offset may cancel its product
    torch.testing.assert_close(actual.float(), dequantize(weight), rtol=tolerance, atol=absolute)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dtype", "rows", "activation", "tile"),
    [
        ("int4", BF16, 11, None, GemmTile(8, 128, 128, 8, 3, split_k=3)),
        ("mxfp4", BF16, 70, "clamped_silu", GemmTile(128, 128, 64, 4, 4)),
        pytest.param("awq", FP16, 19, "silu", GemmTile(16, 64, 256, 4, 3, split_k=2), marks=nightly_on_cpu),
        pytest.param("nvfp4", FP16, 33, "relu2", GemmTile(32, 256, 64, 8, 5), marks=nightly_on_cpu),
        pytest.param("fp8-blocks", BF16, 65, "gelu_tanh", GemmTile(64, 64, 128, 4, 3), marks=nightly_on_cpu),
    ],
)
def test_linear(layout, dtype, rows, activation, tile):
    n, k = 150, 448
    weight, bias = random_quantized(layout, n, k), normal(n, dtype=dtype)
    for _ in range(2):  # the second run finds the counters as the first left them
        x, residual = normal(rows, k, dtype=dtype), None if activation else normal(rows, n, dtype=dtype)
        expected = linear_reference(x.float(), weight, bias.float(), None, activation)
        expected += 0 if activation else residual
        assert_rows_match(
            linear(x, repack(weight, dtype), bias, None, activation, residual, tile=tile), expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "k", "activation"),
    [("int4", 4544, "silu"), pytest.param("awq", 320, None, marks=nightly_on_cpu)],
)
def test_one_token(layout, k, activation):
    weight, x, bias = random_quantized(layout, 70, k), normal(1, k, dtype=BF16), normal(70, dtype=BF16)
    norm, residual = (Norm(normal(k), 0.1), None) if activation else (None, normal(1, 70, dtype=BF16))
    expected = linear_reference(x.float(), weight, bias.float(), norm, activation)
    expected += 0 if activation else residual
    assert_rows_match(linear(x, repack(weight, BF16), bias, norm, activation, residual), expected)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("layout", "experts", "hidden", "intermediate"),
    [("mxfp4", 32, 2880, 2880), ("fp8-blocks", 256, 2048, 512), ("int4", 130, 1024, 704)]
    if ON_GPU
    else [("mxfp4", 35, 128, 64)],
)
def test_moe(layout, experts, hidden, intermediate):
    dtype, routing = BF16 if ON_GPU else FP16, MoERouting(2)
    weights = ExpertWeights(
        random_quantized(layout, experts, 2 * intermediate, hidden),
        random_quantized(layout, experts, hidden, intermediate),
        normal(experts, 2 * intermediate, dtype=dtype),
        normal(experts, hidden, dtype=dtype, std=0.1),
    )
    repacked = weights._replace(up=repack(weights.up, dtype), down=repack(weights.down, dtype))
    weights = weights._replace(up_bias=weights.up_bias.float(), down_bias=weights.down_bias.float())
    for tokens in (1, 2, 4, 5, 40, 300, 700, 8192) if ON_GPU else (1, 2, 11):
        x, logits = normal(tokens, hidden, dtype=dtype), normal(tokens, experts)
        logits[:, -2] += 5  # one expert needs several tiles
        expected = fused_moe_reference(x.float(), logits, weights, routing, "silu")
        assert_rows_match(moe(x, logits, repacked, routing, "silu"), expected, slack=2)
        if ON_GPU:
            whole, first = (
                moe(x[:m], logits[:m], repacked, routing, "silu", invariant=True) for m in (tokens, 1)
            )
            assert torch.equal(whole[:1], first)
            if not weights.up.quantize_activations:  # the Triton kernel, which other GPUs use
                assert_rows_match(moe(x, logits, weights, routing, "silu"), expected, slack=2)


@pytest.mark.skipif(not ON_GPU, reason="the tiles are a GPU's")
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (896, 4864)])
def test_every_chosen_tile_is_right_and_the_invariant_ones_agree(n, k):
    weight, x, norm = random_quantized("int4", n, k), normal(8189, k, dtype=BF16), Norm(normal(k), 1e-5)
    expected, repacked = linear_reference(x.float(), weight, norm=norm), repack(weight, BF16)
    whole = linear(x, repacked, norm=norm, invariant=True)
    for rows in (1, *(bucket - 3 for bucket in M_BUCKETS[1:])):
        assert_rows_match(linear(x[:rows], repacked, norm=norm), expected[:rows])
        assert torch.equal(linear(x[:rows], repacked, norm=norm, invariant=True), whole[:rows])
