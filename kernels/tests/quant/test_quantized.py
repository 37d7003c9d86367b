"""GEMMs with quantised weights, against the same GEMM with the weights dequantised."""

import pytest
import torch
from kernel_cases import HALF, LAYOUTS, ON_GPU, assert_rows_match, needs_triton, normal, random_quantized

from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.linear import linear_reference, linear_triton, linear_with_tile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.moe.fused_moe import ExpertWeights, fused_moe_reference, fused_moe_triton
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm, rms_norm_reference
from paceline_kernels.quant.activations import gemm_input
from paceline_kernels.quant.layout import dequantize, quantize

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def as_multiplied(x, norm, weight):
    """The input that tensor cores get, in float32."""
    codes, scales = gemm_input(x, norm, weight)
    return codes.float() if scales is None else codes.float() * scales


@pytest.mark.parametrize(
    ("levels", "group", "error"), [("fp8", None, 0.03), ("int8", None, 0.01), ("int4", 32, 0.1)]
)
def test_quantizing_loses_no_more_than_the_levels_must(levels, group, error):
    values = normal(3, 8, 80)
    values[0, 0] = 0
    restored = dequantize(quantize(values, levels, group))
    assert error / 3 < (restored - values).norm() / values.norm() < error
    assert not restored[0, 0].any()


@needs_triton
@pytest.mark.parametrize(("layout", "error"), [("fp8", 0.05), ("int8", 0.015)])
def test_activations_are_quantised_to_the_nearest_level(layout, error):
    x, norm = normal(4, 600, dtype=HALF), Norm(normal(600, dtype=HALF), 0.1)
    x[0] = 0
    rounded, exact = (
        as_multiplied(x, norm, random_quantized(layout, 2, 600)),
        rms_norm_reference(x.float(), norm),
    )
    assert not rounded[0].any()
    if ON_GPU or layout == "int8":  # the interpreter misrounds FP8 at a carry
        assert (rounded - exact).norm() / exact.norm() < error


@pytest.mark.slow
@needs_triton
@layouts
@pytest.mark.parametrize("fusion", ["activation", "residual"])
def test_every_path_multiplies_by_the_same_weights(layout, fusion):
    n, k = 80, 352
    weight, bias = random_quantized(layout, n, k), normal(n, dtype=HALF)
    norm, activation = (Norm(normal(k, dtype=HALF), 1e-5), "silu") if fusion == "activation" else (None, None)
    paths = [(1, GemvTile(32, 256, 1)), (19, GemmTile(16, 64, 128, 4, 3, 2 if activation else 1))]
    if not weight.quantize_activations or (ON_GPU and layout == "fp8"):
        paths.append((3, None))
    for rows, tile in paths:
        x, residual = normal(rows, k, dtype=HALF), None if activation else normal(rows, n, dtype=HALF)
        inputs = as_multiplied(x, norm, weight if rows > 1 else x)
        expected = linear_reference(
            inputs, weight, bias.float(), None, activation, None if activation else residual.float()
        )
        assert_rows_match(linear_with_tile(x, weight, bias, norm, activation, residual, tile), expected)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("layout", LAYOUTS if ON_GPU else ["fp8-blocks", "int8", "mxfp4"])
def test_quantised_moe(layout):
    weights = ExpertWeights(random_quantized(layout, 3, 320, 192), random_quantized(layout, 3, 192, 160))
    for tokens in (1, 40, 400) if ON_GPU else (5,):
        x, logits = normal(tokens, 192, dtype=HALF), normal(tokens, 3)
        expected = fused_moe_reference(x.float(), logits, weights, MoERouting(2), "silu")
        error = (
            fused_moe_triton(x, logits, weights, MoERouting(2), "silu") - expected
        ).norm() / expected.norm()
        assert error < (0.015 if not weights.up.quantize_activations else 0.04 if layout == "int8" else 0.15)


@pytest.mark.skipif(not ON_GPU, reason="the order of a tile's sums is a GPU's")
@pytest.mark.parametrize("layout", ["fp8", "int4", "mxfp4", "q5_k"])
def test_invariant_experts_give_a_token_the_same_bits_in_any_batch(layout):
    weights = ExpertWeights(random_quantized(layout, 4, 1536, 2048), random_quantized(layout, 4, 2048, 768))
    x, logits = normal(700, 2048, dtype=HALF), normal(700, 4)
    whole = fused_moe_triton(x, logits, weights, MoERouting(2), "silu", invariant=True)
    for tokens in (1, 13, 50, 200):
        few = fused_moe_triton(x[:tokens], logits[:tokens], weights, MoERouting(2), "silu", invariant=True)
        assert torch.equal(few, whole[:tokens])


@pytest.mark.skipif(not ON_GPU, reason="the tiles are a GPU's")
@pytest.mark.parametrize("layout", ["fp8", "int4", "fp8-blocks", "int8", "q5_k"])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336)])
def test_every_chosen_tile_is_right_and_the_invariant_ones_agree(layout, n, k):
    weight, x = random_quantized(layout, n, k), normal(8189, k, dtype=HALF)
    expected = linear_reference(as_multiplied(x, None, weight), weight)
    assert_rows_match(linear_triton(x[:1], weight), linear_reference(x[:1].float(), weight))
    whole = linear_triton(x, weight, invariant=True)
    for rows in M_BUCKETS[1:]:
        assert_rows_match(linear_triton(x[: rows - 3], weight), expected[: rows - 3])
        assert torch.equal(linear_triton(x[: rows - 3], weight, invariant=True), whole[: rows - 3])
