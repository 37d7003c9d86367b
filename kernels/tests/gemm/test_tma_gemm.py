"""The warp-specialised GEMM, against the reference on the same rounded inputs."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import HALF, ON_GPU, assert_rows_match, needs_triton, normal, random_quantized

from paceline_kernels.activation import activated_width
from paceline_kernels.gemm import linear, tma_gemm
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.gemm.tma_tiles import BLOCK_FP8_TILES, TmaTile, tiles_for_16_bits
from paceline_kernels.gpu import H100
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import gemm_input

pytestmark = [pytest.mark.gpu, needs_cuda_kernels, needs_triton]
nightly_on_cpu = [] if ON_GPU else [pytest.mark.nightly]


def random_weight(layout, n, k, dtype=HALF):
    if layout == "16-bit":
        return normal(n, k, dtype=dtype, std=k**-0.5)
    weight = random_quantized(layout.removesuffix(", bfloat16 scales"), n, k)
    return replace(weight, scales=weight.scales.bfloat16()) if "bfloat16" in layout else weight


def check(operation, m, weight, fusion, dtype=HALF):
    n, k = weight.shape
    x = normal(m, k, dtype=dtype) * (normal(m, 1, dtype=dtype).abs() + 0.5)
    bias = normal(n, dtype=dtype) if fusion else None
    activation = None if fusion == "residual" else fusion
    norm = Norm(normal(k, dtype=dtype), 1e-5) if activation else None
    # A store past the last token would land in the spare row.
    padded = normal(m + 1, activated_width(n, activation), dtype=dtype)
    residual, spare = padded[:m] if fusion == "residual" else None, padded[m].clone()
    codes, scales = gemm_input(x, norm, weight)
    expected = linear.linear_reference(
        codes.float() if scales is None else codes.float() * scales,
        weight,
        None if bias is None else bias.float(),
        activation=activation,
        residual=None if residual is None else residual.float(),
    )
    assert_rows_match(emulate_cuda(operation)(x, weight, bias, norm, activation, residual), expected)
    assert torch.equal(padded[m], spare)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "m", "fusion", "tile"),
    [
        ("fp8-blocks", 37, "silu", TmaTile(32, 96)),
        *(
            pytest.param(*case, marks=nightly_on_cpu)
            for case in (
                ("fp8-blocks", 2048 + 259, "residual", TmaTile(128, 128)),
                ("fp8-blocks, bfloat16 scales", 131, None, TmaTile(128, 192)),
                ("fp8-blocks", 193, "relu2", TmaTile(64, 192)),
                ("fp8-blocks", 2, "clamped_silu", TmaTile(32, 192)),
                ("16-bit", 35, "residual", TmaTile(64, 64, split_k=2)),
                ("16-bit", 67, "gelu_tanh", TmaTile(128, 80)),
            )
        ),
    ],
)
def test_tiles_that_cross_every_edge_on_two_multiprocessors(layout, m, fusion, tile):
    weight = random_weight(layout, tile.block_n + 16, 4 * 128 + 48)
    with patch.object(tma_gemm, "current_gpu", lambda: H100._replace(num_sms=2)):
        check(lambda *operands: tma_gemm.tma_gemm(*operands, tile), m, weight, fusion)


@pytest.mark.skipif(not ON_GPU, reason="too many to emulate")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("layout", "tile"),
    [
        *(("fp8-blocks", tile) for tile in BLOCK_FP8_TILES),
        *(("16-bit", tile) for m in (32, 64, 128) for tile in tiles_for_16_bits(m)),
    ],
    ids=str,
)
def test_every_tile_of_the_rule_with_bias_and_residual_or_gate(layout, tile, dtype):
    weight = random_weight(layout, 2064, 2064, dtype)
    for m, fusion in product((1, 2, 8 * tile.block_m - 3), ("residual", "silu")):
        check(partial(linear.linear_with_tile, tile=tile), m, weight, fusion, dtype)


@pytest.mark.skipif(not ON_GPU, reason="too large to emulate")
@pytest.mark.parametrize(("n", "k", "fusion"), [(12304, 2048, "silu"), (4112, 4112, "residual")])
@pytest.mark.parametrize(("layout", "buckets"), [("fp8-blocks", M_BUCKETS[1:]), ("16-bit", (64, 128))])
def test_linear_layers_take_this_kernel(layout, buckets, n, k, fusion):
    weight = random_weight(layout, n, k)
    with patch.object(linear, "tma_gemm", wraps=tma_gemm.tma_gemm) as kernel:
        for m in buckets:
            check(linear.linear_triton, m - 3, weight, fusion)
    assert kernel.call_count == len(buckets)


def test_operands_that_it_cannot_take_go_to_another_kernel(monkeypatch):
    monkeypatch.setattr(
        linear, "linear_tile", lambda *_, allow_tma=True: TmaTile(64, 96) if allow_tma else None
    )
    monkeypatch.setattr(linear, "linear_with_tile", lambda *operands: operands[-1])
    x, wide = normal(64, 64, dtype=HALF), normal(64, 72, dtype=HALF)
    assert linear.linear_triton(wide[:, 8:], x, residual=x)
    assert not linear.linear_triton(x, x, weight_is_fresh=True)
    for bad in (wide[:, 4:68], x.T, x.float(), normal(64, 68, dtype=HALF)[:, :64]):
        for inputs, weight, residual in ((bad, x, None), (x, bad, None), (x, x, bad)):
            assert not linear.linear_triton(inputs, weight, residual=residual)
