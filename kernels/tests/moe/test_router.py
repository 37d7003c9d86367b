import pytest
import torch
from kernel_cases import HALF, assert_rows_match, needs_triton, normal

from paceline_kernels.moe.router import router_logits_reference, router_logits_triton


@pytest.mark.slow
@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("num_tokens", [3, 1030])  # one for each tile
def test_router_logits_keep_float32s_precision(num_tokens):
    x, weight = normal(num_tokens, 200, dtype=HALF), normal(21, 200)
    logits = router_logits_triton(x, weight)
    assert logits.dtype == torch.float32
    assert_rows_match(logits, router_logits_reference(x, weight))
