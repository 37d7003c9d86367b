"""The warp-specialised GEMM, against the reference on the same rounded inputs."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import HALF, ON_GPU, assert_rows_match, needs_triton, normal, random_quantized

from paceline_kernels.activation import activated_width
from paceline_kernels.gemm import linear, tma_gemm
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import H100
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import gemm_input

pytestmark = [pytest.mark.gpu, needs_cuda_kernels, needs_triton]
nightly_on_cpu = [] if ON_GPU else [pytest.mark.nightly]


def random_weight(layout, n, k):
    if layout == "16-bit":
        return normal(n, k, dtype=HALF, std=k**-0.5)
    weight = random_quantized(layout.removesuffix(", bfloat16 scales"), n, k)
    return replace(weight, scales=weight.scales.bfloat16()) if "bfloat16" in layout else weight


def check(operation, m, weight, fusion):
    n, k = weight.shape
    x = normal(m, k, dtype=HALF) * (normal(m, 1, dtype=HALF).abs() + 0.5)
    bias = normal(n, dtype=HALF) if fusion else None
    activation = None if fusion == "residual" else fusion
    norm = Norm(normal(k, dtype=HALF), 1e-5) if activation else None
    # A store past the last token would land in the spare row.
    padded = normal(m + 1, activated_width(n, activation), dtype=HALF)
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


@pytest.mark.parametrize(
    ("layout", "m", "fusion", "tile"),
    [
        ("fp8-blocks", 37, "silu", TmaTile(32, 64, cluster_size=2, max_stages=3)),
        *(
            pytest.param(*case, marks=nightly_on_cpu)
            for case in (
                ("fp8-blocks", 2048 + 259, "residual", TmaTile(256, 128, cluster_size=2)),
                ("fp8-blocks, bfloat16 scales", 131, None, TmaTile(128, 192)),
                ("fp8-blocks", 193, "relu2", TmaTile(192, 128)),
                ("fp8", 101, "clamped_silu", TmaTile(96, 128)),
                ("16-bit", 67, "gelu_tanh", TmaTile(64, 128, cluster_size=2)),
            )
        ),
    ],
)
def test_a_block_takes_several_tiles_that_cross_every_edge(layout, m, fusion, tile):
    weight = random_weight(layout, tile.block_n + 16, 4 * 128 + 48)
    with patch.object(tma_gemm, "current_gpu", lambda: H100._replace(num_sms=2)):
        check(lambda *operands: tma_gemm.tma_gemm(*operands, tile), m, weight, fusion)


@pytest.mark.skipif(not ON_GPU, reason="too large to emulate")
@pytest.mark.parametrize(("n", "k", "fusion"), [(12304, 2048, "silu"), (2064, 4112, "residual")])
def test_block_fp8_takes_this_kernel_and_every_chosen_tile_is_right(n, k, fusion):
    weight = random_weight("fp8-blocks", n, k)
    with patch.object(linear, "linear_with_tile", None):
        for m in (*M_BUCKETS[3:], 2500):
            check(linear.linear_triton, m - 3, weight, fusion)
