import pytest
import torch
from kernel_cases import DEVICE, HALF, ON_GPU, assert_rows_match, int32, needs_triton, normal

from paceline_kernels.activation import activation_reference
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.lora.linear import add_lora_reference, add_lora_triton, lora_linear_triton
from paceline_kernels.lora.weights import NO_SLOT, LoRAWeights
from paceline_kernels.quant.layout import quantize

pytestmark = pytest.mark.gpu
CASES = [
    # Tokens, slots, rank, inputs, the slice of each output, activation.
    (37, 11, 16, 304, [0] * 70 + [1] * 10 + [2] * 10, None),
    (5, 2, 64, 96, [0, 1] * 36, "silu"),
    (270, 2, 16, 32, [0] * 24, None),
]
ON_GPU_ONLY = [
    (tokens, 8, 16, inputs, slices, activation)
    for tokens in (1, 32, 200, 3000)
    for inputs, slices, activation in ((4096, [0, 1] * 14336, "silu"), (14336, [0] * 4096, None))
] + [(100, 3, 256, 1024, [0] * 512 + [1] * 128 + [2] * 128, None)]


@pytest.mark.slow
@pytest.mark.parametrize("add", [add_lora_reference, pytest.param(add_lora_triton, marks=needs_triton)])
@pytest.mark.parametrize(
    ("tokens", "num_slots", "rank", "inputs", "slices", "activation"), CASES + ON_GPU_ONLY * ON_GPU
)
def test_each_token_gets_its_own_adapter(add, tokens, num_slots, rank, inputs, slices, activation):
    dtype, slices = HALF if add is add_lora_triton else torch.float32, int32(slices)
    lora_a = normal(num_slots, int(slices.max()) + 1, rank, inputs, dtype=dtype, std=inputs**-0.5)
    lora = LoRAWeights(lora_a, normal(num_slots, len(slices), rank, dtype=dtype, std=rank**-0.5), slices)
    x, y = normal(tokens, inputs, dtype=dtype), normal(tokens, len(slices), dtype=dtype)
    slots = torch.randint(NO_SLOT, num_slots, (tokens,), device=DEVICE).int()
    slots[tokens // 2 :] = slots[tokens // 2 :].sort().values  # a prompt's tokens come in a run
    expected = y.float().clone()
    for slot in range(num_slots):
        matrix = torch.einsum("nr,prk->pnk", lora.lora_b[slot].float(), lora_a[slot].float())[
            slices, range(len(slices))
        ]
        expected[slots == slot] += x[slots == slot].float() @ matrix.T
    expected = activation_reference(expected, activation) if activation else expected
    assert_rows_match(add(y.clone(), x, slots, lora, activation), expected)
    if ON_GPU and tokens > 3 and add is add_lora_triton:
        whole, few = (add(y[:m].clone(), x[:m], slots[:m], lora, activation, True) for m in (tokens, 3))
        assert torch.equal(whole[:3], few)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("tokens", "num_slots", "rank", "inputs", "slices", "activation"), CASES + ON_GPU_ONLY * ON_GPU
)
def test_the_expand_fused_into_the_gemm_adds_the_same(tokens, num_slots, rank, inputs, slices, activation):
    outputs, slices = len(slices), int32(slices)
    lora_a = normal(num_slots, int(slices.max()) + 1, rank, inputs, dtype=HALF, std=inputs**-0.5)
    lora_b, bias = normal(num_slots, outputs, rank, dtype=HALF, std=rank**-0.5), normal(outputs, dtype=HALF)
    x, weight = normal(tokens, inputs, dtype=HALF), normal(outputs, inputs, dtype=HALF, std=inputs**-0.5)
    weight = quantize(weight, "int4", 32) if num_slots <= 3 else weight
    slots = torch.randint(NO_SLOT, num_slots, (tokens,), device=DEVICE).int()
    residual = None if activation else normal(tokens, outputs, dtype=HALF)
    base = linear_reference(x.float(), weight, bias.float()) + (0 if activation else residual)
    expected = add_lora_reference(
        base, x.float(), slots, LoRAWeights(lora_a.float(), lora_b.float(), slices), activation
    )
    actual = lora_linear_triton(
        x, weight, bias, slots, LoRAWeights(lora_a, lora_b, slices), activation, residual
    )
    assert_rows_match(actual, expected)
