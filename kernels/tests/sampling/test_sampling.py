import numpy as np
import pytest
import torch
from kernel_cases import DEVICE, HALF, ON_GPU, both_types, int32, needs_triton, normal
from scipy.stats import chisquare

from paceline_kernels.sampling.sample import sample_reference, sample_triton
from paceline_kernels.slots import slot_state

pytestmark = pytest.mark.gpu

# Temperature, top-k, top-p, min-p.
FILTERS = [
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 1.0, 0.0),
    (1.3, 7, 1.0, 0.0),
    (1.0, 0, 0.7, 0.0),
    (0.8, 0, 1.0, 0.2),
    (1.5, 12, 0.8, 0.05),
]
EXTREMES = [
    (0.0, 5, 0.5, 0.0),
    (1.0, 1, 1.0, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 0, 1.0, 1.0),
    (1e-5, 0, 0.9, 0.0),
]


def states(settings, lengths=None, seeds=None):
    count = len(settings)
    rows = zip(
        lengths or [9] * count, settings, seeds or [(index + 1) << 31 for index in range(count)], strict=True
    )
    return int32([slot_state(length, 0, *own, seed) for length, own, seed in rows]), int32(range(count))


def exact_distribution(logits, temperature, top_k, top_p, min_p):
    """By transformers' filters."""
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = logits.cpu()[None] / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return scores[0].double().softmax(0).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("sample", [sample_reference, *[sample_triton] * ON_GPU])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_frequencies_match_the_exact_distribution(sample, settings):
    draws, logits = 1500 if sample is sample_reference else 60_000, normal(24, std=0.7)
    # Neighbouring seeds and positions, as real requests have.
    state, rows = states([settings] * draws, [n % 50 for n in range(draws)], [n // 50 for n in range(draws)])
    seen = np.bincount(sample(logits.repeat(draws, 1), state, rows).cpu(), minlength=24)
    expected = exact_distribution(logits, *settings) * draws
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.slow
@needs_triton
@both_types
@pytest.mark.parametrize("vocab", [151_936, 50_257] if ON_GPU else [8300])
def test_the_kernel_draws_the_references_tokens(dtype, vocab):
    settings = (FILTERS + EXTREMES + [(1.0, 4400, 0.95, 0.0), (2.0, 300, 1.0, 0.0)]) * (8 if ON_GPU else 1)
    logits = normal(len(settings), vocab, dtype=dtype, std=2)
    logits[1::3] -= 20
    logits[::2, :4200] = -torch.inf  # as a grammar leaves them
    state, rows = states(settings)
    rows = rows.flip(0)
    assert sample_triton(logits, state, rows).tolist() == sample_reference(logits, state, rows).tolist()


@pytest.mark.slow
@needs_triton
def test_ties_and_zeros():
    settings = [
        (0.0, 0, 1.0, 0.0),
        *[(1.0, 3, 1.0, 0.0)] * 6,
        *[(1.0, 0, 0.5, 0.0)] * 6,
        *[(1.0, 0, 1.0, 1.0)] * 3,
    ]
    logits = torch.tensor([-1, -0.0, -2, 0, 0, -0.0, -1, 0] * 5, dtype=HALF, device=DEVICE).repeat(
        len(settings), 1
    )
    tokens = sample_triton(logits, *states(settings))
    assert tokens.tolist() == sample_reference(logits, *states(settings)).tolist()
    assert tokens[0] == 1 and not logits[0, tokens].any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("sample", [sample_reference, pytest.param(sample_triton, marks=needs_triton)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_in_the_vocabulary(sample, value):
    settings = FILTERS + EXTREMES
    tokens = sample(torch.full((len(settings), 40), value, dtype=HALF, device=DEVICE), *states(settings))
    assert ((tokens >= 0) & (tokens < 40)).all()
