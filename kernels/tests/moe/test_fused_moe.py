import pytest
import torch
from kernel_cases import HALF, ON_GPU, assert_rows_match, needs_triton, normal

from paceline_kernels.moe.fused_moe import ExpertWeights, fused_moe_reference, fused_moe_triton
from paceline_kernels.moe.routing import MoERouting, route_reference, route_triton

pytestmark = [needs_triton, pytest.mark.gpu]


def random_weights(experts, hidden, intermediate, dtype, bias, gated=True):
    up_size = 2 * intermediate if gated else intermediate
    biases = [normal(experts, size, dtype=dtype) for size in (up_size, hidden) if bias]
    up, down = (
        normal(experts, n, k, dtype=dtype, std=k**-0.5)
        for n, k in ((up_size, hidden), (hidden, intermediate))
    )
    return ExpertWeights(up, down, *biases)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "routing", "activation", "bias"),
    [
        (torch.float32, 1, 8, MoERouting(2), "silu", False),
        (HALF, 30, 7, MoERouting(3, renormalize=False), "clamped_silu", True),
        (HALF, 90, 3, MoERouting(1), "relu2", False),
        *[(HALF, tokens, 128, MoERouting(8), "silu", False) for tokens in (1, 300, 700, 3000) if ON_GPU],
    ],
)
def test_fused_moe(dtype, tokens, experts, routing, activation, bias):
    hidden, intermediate = (2048, 768) if experts == 128 else (136, 40)
    weights = random_weights(experts, hidden, intermediate, dtype, bias, gated=activation != "relu2")
    x, logits = normal(tokens, hidden, dtype=dtype), normal(tokens, experts, dtype=dtype).round()  # with ties
    logits[:, 1] += 2  # one expert needs several tiles
    in_float32 = ExpertWeights(*(None if part is None else part.float() for part in weights))
    expected = fused_moe_reference(x.float(), logits, in_float32, routing, activation)
    actual = fused_moe_triton(x, logits, weights, routing, activation)
    assert_rows_match(actual, expected)
    residual = normal(tokens, hidden, dtype=dtype, std=0.1)
    expected += residual
    assert_rows_match(fused_moe_triton(x, logits, weights, routing, activation, residual), expected)
    if ON_GPU:  # a token's result depends on no other, nor on the tile
        assert torch.equal(fused_moe_triton(x[:1], logits[:1], weights, routing, activation), actual[:1])


@pytest.mark.slow
@pytest.mark.parametrize("experts", [fused_moe_reference, fused_moe_triton])
def test_expert_parallel_ranks_each_add_their_part(experts):
    weights, x, logits = random_weights(6, 64, 32, torch.float32, True), normal(9, 64), normal(9, 6)
    halves = (
        experts(
            x,
            logits,
            ExpertWeights(*(each[at : at + 3] for each in weights)),
            MoERouting(2, local_experts=range(at, at + 3)),
            "silu",
        )
        for at in (0, 3)
    )
    assert_rows_match(sum(halves), fused_moe_reference(x, logits, weights, MoERouting(2), "silu"))


def route(logits, routing):
    """Return `topk_weights` and `topk_ids` as the kernel gives them."""
    topk_weights, counts, pairs = route_triton(logits, routing)
    experts = torch.full_like(topk_weights, -1, dtype=torch.long)
    for expert, count in enumerate(counts.tolist()):
        experts.view(-1)[pairs[expert, :count]] = expert
    with torch.inference_mode():  # An engine of another test may have made the workspace.
        counts.zero_()
    return topk_weights, experts


@pytest.mark.slow
@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("experts", "groups", "kept"), [(18, 3, 2), (256, 8, 4), (64, 1, 1)])
def test_routing_by_groups(experts, groups, kept, sigmoid):
    bias = normal(experts, std=0.2) if sigmoid else None
    logits, routing = (
        normal(5, experts),
        MoERouting(6, sigmoid, sigmoid, bias, groups, kept, routed_scaling_factor=2.5),
    )
    torch.testing.assert_close(route(logits, routing), route_reference(logits, routing))


def test_each_expert_may_have_a_scale():
    logits, scales = normal(5, 6), normal(6)
    topk_weights, topk_ids = route_reference(logits, MoERouting(2))
    for routed in (route, route_reference):
        actual = routed(logits, MoERouting(2, expert_scales=scales))
        torch.testing.assert_close(actual, (topk_weights * scales[topk_ids], topk_ids))


def test_precomputed_weights_are_kept():
    expected = normal(5, 6).topk(2)
    logits = normal(5, 6).fill_(-torch.inf).scatter_(1, expected.indices, expected.values)
    for routed in (route, route_reference):
        actual = routed(logits, MoERouting(2, renormalize=False, precomputed=True))
        torch.testing.assert_close(actual, tuple(expected))


def test_broken_logits_still_choose_distinct_experts():
    logits = normal(3, 5, dtype=HALF)
    logits[0], logits[1], logits[2] = torch.nan, -torch.inf, torch.inf
    assert route(logits, MoERouting(3))[1].tolist() == [[0, 1, 2]] * 3
