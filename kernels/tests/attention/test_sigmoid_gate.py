import pytest
from kernel_cases import assert_rows_match, both_types, needs_triton, normal

from paceline_kernels.attention.gate import sigmoid_gate_reference, sigmoid_gate_triton


@pytest.mark.gpu
@needs_triton
@both_types
def test_a_gate_that_lies_between_the_queries(dtype):
    x, projected = normal(3, 5 * 256, dtype=dtype), normal(3, 7, 2, 256, dtype=dtype)
    expected = sigmoid_gate_reference(x, projected[:, :5, 1])
    assert_rows_match(sigmoid_gate_triton(x, projected[:, :5, 1]), expected)
