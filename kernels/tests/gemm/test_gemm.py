from typing import get_args

import pytest
import torch
from kernel_cases import HALF, ON_GPU, assert_rows_match, both_types, needs_triton, normal

from paceline_kernels.activation import Activation, activation_reference, activation_triton
from paceline_kernels.gemm.gemm import gemm_triton
from paceline_kernels.gemm.gemv import GemvTile, gemv_triton
from paceline_kernels.gemm.linear import linear_reference, linear_triton
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.gpu import current_gpu
from paceline_kernels.norm import Norm, rms_norm_reference, rms_norm_triton

pytestmark = [needs_triton, pytest.mark.gpu]
fusions = pytest.mark.parametrize("fusion", ["norm", "activation", "ungated", "residual"])


def problem(m, n, k, dtype, fusion, bias=True):
    """The operands, and the reference's answer in float32."""
    x, weight = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, std=k**-0.5)
    bias = normal(n, dtype=dtype) if bias else None
    norm = Norm(normal(k, dtype=dtype), 1e-5) if fusion != "residual" else None
    activation = {"activation": "silu", "ungated": "relu2"}.get(fusion)
    residual = normal(m, n, dtype=dtype) if fusion == "residual" else None
    in_float32 = [
        None if tensor is None else tensor.float().clone() for tensor in (x, weight, bias, residual)
    ]
    return (x, weight, bias, norm, activation, residual), linear_reference(
        *in_float32[:3], norm, activation, in_float32[3]
    )


@both_types
@pytest.mark.parametrize("width", [576, 77])
def test_rms_norm(dtype, width):
    x, norm = normal(5, width, dtype=dtype), Norm(normal(width, dtype=dtype), 0.1)
    assert_rows_match(rms_norm_triton(x, norm), rms_norm_reference(x, norm))


@both_types
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activation(dtype, activation):
    x = normal(3, 2 * 1100, dtype=dtype, std=5)
    assert_rows_match(activation_triton(x, activation), activation_reference(x, activation))


@pytest.mark.slow
@both_types
@fusions
@pytest.mark.parametrize(("n", "k"), [(38, 1608), (16, 1024), (10, 77)])
def test_gemv(dtype, fusion, n, k):
    operands, expected = problem(1, n, k, dtype, fusion)
    assert_rows_match(gemv_triton(*operands, GemvTile(4, 512, 4, prefetch=2048)), expected)


def test_gemv_after_a_separate_norm():
    operands, expected = problem(1, 38, 1608, HALF, "activation")
    assert_rows_match(gemv_triton(*operands, GemvTile(4, 512, 4, separate_norm=True)), expected)


@pytest.mark.slow
@fusions
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (torch.float32, GemmTile(16, 32, 32, 4, 2)),
        (HALF, GemmTile(16, 64, 64, 4, 3, prefetch=256)),
        (HALF, GemmTile(32, 64, 64, 4, 3, split_k=2, prefetch=256)),
        (HALF, GemmTile(64, 64, 64, 4, 3, persistent=True)),
    ],
    ids=["single", "transposed", "split", "persistent"],
)
def test_gemm(dtype, tile, fusion, monkeypatch):
    few_sms = current_gpu()._replace(num_sms=2)  # so that a persistent program takes several tiles
    monkeypatch.setattr("paceline_kernels.gemm.gemm.current_gpu", lambda: few_sms)
    for m in (3, 70):  # the second run finds the counters as the first left them
        operands, expected = problem(m, 150, 520, dtype, fusion)
        assert_rows_match(gemm_triton(*operands, tile), expected)


SHAPES = [
    (6144, 4096, "norm"),
    (28672, 4096, "activation"),
    (4096, 14336, "residual"),
    (1024, 2048, "residual"),
    # The table has none of these.
    (9728, 896, "activation"),
    (896, 4864, "residual"),
    (33024, 896, "activation"),  # so wide that one token takes the GEMM kernel
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "k", "fusion"), SHAPES if ON_GPU else [(72, 96, "activation"), (72, 96, "residual")]
)
def test_every_chosen_tile_is_right_and_the_invariant_ones_agree(n, k, fusion):
    counts = [1, *(rows - 3 for rows in M_BUCKETS[1:])] if ON_GPU else [1, 5, 70]
    (x, weight, _, norm, activation, residual), expected = problem(counts[-1], n, k, HALF, fusion, bias=False)

    def first_rows(m, invariant):
        own_residual = None if residual is None else residual[:m].clone()
        return linear_triton(x[:m], weight, None, norm, activation, own_residual, invariant)

    whole = first_rows(counts[-1], invariant=True)
    assert_rows_match(whole, expected)
    for m in counts:
        assert_rows_match(first_rows(m, invariant=False), expected[:m])
        if ON_GPU:  # the interpreter multiplies with NumPy, in an order of its own
            assert torch.equal(first_rows(m, invariant=True), whole[:m])
