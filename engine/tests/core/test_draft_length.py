"""The choice of draft length, on simulated steps of known cost and acceptance."""

import numpy as np
import pytest

from paceline.core.speculation.draft_length import DraftLength


def simulate(chooser, rows, acceptance, token_cost, steps, seed=0):
    """Tokens a second, over plain decoding's."""
    random, tokens, seconds, last = np.random.default_rng(seed), 0, 0.0, 0
    for _ in range(steps):
        length = chooser.choose(rows, 8, timed=True)
        cost = (1 + token_cost * rows * (length + 1)) / (1 + token_cost * rows) * random.lognormal(0, 0.03)
        right = np.hstack([np.ones((rows, 1)), random.random((rows, length)) < acceptance]).cumprod(1)
        if last or not length:
            chooser.record_time(rows, length, cost)
        if length:
            chooser.record_acceptance(np.full(rows, length), right.sum(1) - 1)
        tokens, seconds, last = tokens + right.sum() / rows, seconds + cost, length
    return tokens / seconds


@pytest.mark.parametrize("rows", [1, 8, 200])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("token_cost", [0.005, 0.15])
def test_it_comes_near_the_best_fixed_length(rows, acceptance, token_cost):
    gains = np.cumsum(acceptance ** np.arange(9))
    costs = (1 + token_cost * rows * np.arange(1, 10)) / (1 + token_cost * rows)
    speed = simulate(DraftLength(8), rows, acceptance, token_cost, 800)
    assert speed > max(0.96, 0.88 * (gains / costs).max())


def test_it_starts_again_when_drafts_become_right():
    chooser = DraftLength(8)
    assert simulate(chooser, 1, 0, 0.15, 500) > 0.96
    assert simulate(chooser, 1, 0.95, 0.15, 500) > 2.4
