"""The filtered logits are those of transformers' warpers, and hold every token that sampling can draw."""

import pytest
import torch
from kernel_cases import ON_GPU, int32, needs_triton, normal

from paceline_kernels.sampling.filters import filter_logits_reference, filter_logits_triton
from paceline_kernels.slots import slot_state

pytestmark = pytest.mark.gpu
VOCAB = 50_257 if ON_GPU else 4100
SETTINGS = [
    dict(temperature=0.0, top_k=3),
    dict(temperature=1.0),
    dict(temperature=0.7, top_k=20),
    dict(temperature=1.3, top_p=0.6),
    dict(temperature=0.9, min_p=0.1),
    dict(temperature=0.8, min_p=0.01, top_k=50, top_p=0.9),
    dict(temperature=1.0, min_p=1.0, top_k=5),
]


def case(dtype=torch.float32):
    logits = (3 * normal(len(SETTINGS), VOCAB)).to(dtype)
    logits[:, 5] = -torch.inf
    state = int32([slot_state(1, num_top_logprobs=0, **own) for own in SETTINGS])
    return logits, state, logits.argmax(1).int()


def test_the_reference_agrees_with_transformers():
    import transformers

    logits, state, tokens = case()
    found = filter_logits_reference(logits, state, tokens)
    assert torch.equal(found[0], logits[0])
    for index, own in list(enumerate(SETTINGS))[1:]:
        expected = logits[index, None]
        for name, warper in (
            ("temperature", "Temperature"),
            ("min_p", "MinP"),
            ("top_k", "TopK"),
            ("top_p", "TopP"),
        ):
            if name in own:
                expected = getattr(transformers, f"{warper}LogitsWarper")(own[name])(None, expected)
        torch.testing.assert_close(found[index], expected[0])


@pytest.mark.slow
@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the logarithm of a min_p of 0
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernel_matches_the_reference_and_keeps_the_sampled_token(dtype):
    logits, state, tokens = case(dtype)
    tokens[2] = logits[2].topk(25).indices[-1]
    found = filter_logits_triton(logits, state, tokens)
    torch.testing.assert_close(found, filter_logits_reference(logits, state, tokens))
    assert found[2, tokens[2]].isfinite() and torch.equal(found[:2], logits[:2].float())
