import pytest
import torch
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import ON_GPU, assert_rows_match, needs_triton, normal

from paceline_kernels.gemm import skinny_gemm as module
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.skinny_gemm import SkinnyTile
from paceline_kernels.gpu import H100
from paceline_kernels.norm import Norm

pytestmark = [pytest.mark.gpu, needs_cuda_kernels, needs_triton]
nightly_on_cpu = [] if ON_GPU else [pytest.mark.nightly]
BF16, FP16 = torch.bfloat16, torch.float16
skinny_gemm = emulate_cuda(module.skinny_gemm)


def check(m, n, k, dtype, norm_dtype, activation, x_std=1.0):
    x, weight = normal(m, k, dtype=dtype, std=x_std), normal(n, k, dtype=dtype, std=k**-0.5)
    bias, norm = normal(n, dtype=dtype), norm_dtype and Norm(normal(k, dtype=norm_dtype, std=3), 1e-5)
    residual = None if activation or norm else normal(m, n, dtype=dtype)
    expected = linear_reference(x.float(), weight.float(), bias.float(), norm, activation)
    expected += 0 if residual is None else residual
    actual = skinny_gemm(x, weight, bias, norm, activation, residual, SkinnyTile(prefetch_steps=2))
    assert_rows_match(actual, expected)


@pytest.mark.parametrize(
    ("m", "dtype", "norm_dtype", "activation"),
    [
        (1, BF16, torch.float32, "silu"),
        (11, BF16, None, None),
        pytest.param(16, BF16, BF16, None, marks=nightly_on_cpu),
        pytest.param(3, FP16, None, "relu2", marks=nightly_on_cpu),
    ],
)
def test_blocks_take_several_short_tiles_with_a_ragged_last_step(
    m, dtype, norm_dtype, activation, monkeypatch
):
    monkeypatch.setattr(module, "current_gpu", lambda: H100._replace(num_sms=2))
    check(m, 150, 704, dtype, norm_dtype, activation)


@pytest.mark.parametrize("x_std", [pytest.param(1e4, marks=nightly_on_cpu)])
def test_a_large_float16_input_does_not_overflow_under_the_norm(x_std):
    check(2, 16, 128, FP16, FP16, None, x_std)


@pytest.mark.skipif(not ON_GPU, reason="too large for the emulator")
@pytest.mark.parametrize("m", [1, 4, 16])
@pytest.mark.parametrize(("n", "k"), [(4096, 12288), (12352, 4096), (5120, 2880), (49154, 576), (66, 64)])
def test_published_shapes(m, n, k):
    check(m, n, k, BF16, torch.float32, "silu")
    check(m, n, k, BF16, None, None)
