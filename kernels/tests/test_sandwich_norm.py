import pytest
from kernel_cases import HALF, assert_rows_match, needs_triton, normal

from paceline_kernels.norm import Norm, ParallelBranch, sandwich_norm_reference, sandwich_norm_triton

pytestmark = [needs_triton, pytest.mark.gpu]


@pytest.mark.parametrize("with_options", [False, True])
def test_sandwich_norm(with_options):
    x, beside, residual = normal(3, 5, 200, dtype=HALF, std=3)
    norms = [Norm(normal(200, dtype=HALF), 1e-6) for _ in range(4)]
    options = (normal(1, dtype=HALF), ParallelBranch(beside, *norms[1:3]), norms[3]) if with_options else ()
    reference_residual = residual.clone()
    expected = sandwich_norm_reference(x, norms[0], reference_residual, *options)
    assert_rows_match(sandwich_norm_triton(x, norms[0], residual, *options), expected)
    assert_rows_match(residual, reference_residual)
