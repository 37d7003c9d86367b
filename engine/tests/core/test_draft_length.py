"""The choice of draft lengths, on simulated steps of known cost and acceptance."""

from collections import deque

import numpy as np
import pytest

from paceline.core.speculation.acceptance import Acceptance
from paceline.core.speculation.draft_length import DraftLengths, likeliest
from paceline.core.speculation.step_cost import StepShape

PASS_COST = 0.12  # of a drafter's pass, where a small plain step takes 1


class Simulation:
    """Steps whose results come one step late, as on a GPU, and of which some are held up."""

    def __init__(self, token_cost, max_drafts=8, noise=0.03):
        self.lengths, self.acceptance = DraftLengths(), Acceptance(1024, max_drafts)
        self.token_cost, self.indices = token_cost, np.arange(max_drafts)
        self.noise = noise
        self.random, self.in_flight = np.random.default_rng(0), deque()

    def seconds(self, drafts):
        return 1 + PASS_COST * drafts.max() + self.token_cost * (len(drafts) + drafts.sum())

    def step(self, rates):
        """Return the tokens made, the time taken and the lengths."""
        slots = np.arange(len(rates))
        depths = np.tile(self.indices, (len(rates), 1))
        drafts = self.lengths.choose(self.acceptance.chances(slots, depths), len(slots), 9999, may_try=True)
        right = (self.random.random(depths.shape) < rates[:, None]) & (depths < drafts[:, None])
        self.in_flight.append((slots, depths, drafts, accepted := right.cumprod(1).sum(1)))
        if len(self.in_flight) > 1:
            self.learn(*self.in_flight.popleft())
        return len(slots) + accepted.sum(), self.seconds(drafts), drafts

    def learn(self, slots, depths, drafts, accepted):
        noise = self.random.lognormal(0, self.noise) * (5 if self.random.random() < 0.01 else 1)
        shape = StepShape(drafts.any(), drafts.max(), drafts.mean())
        self.lengths.cost.record(len(slots), shape, self.seconds(drafts) * noise)
        if (some := drafts > 0).any():
            self.acceptance.record(slots[some], depths[some], drafts[some], accepted[some])

    def speed(self, rates, steps):
        """Tokens a second, over plain decoding's."""
        tokens, seconds = np.sum([self.step(rates)[:2] for _ in range(steps)], 0)
        return tokens / seconds / (len(rates) / self.seconds(np.zeros(len(rates), int)))

    def best_fixed_speed(self, rates):
        plain = self.seconds(np.zeros(len(rates), int))
        return max(
            (rates[:, None] ** np.arange(length + 1)).sum(1).mean()
            * plain
            / self.seconds(np.full(len(rates), length))
            for length in range(len(self.indices) + 1)
        )


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 8, 200])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("token_cost", [0.003, 0.15])
def test_it_comes_near_the_best_fixed_length(batch_size, rate, token_cost):
    simulation, rates = Simulation(token_cost), np.full(batch_size, rate)
    simulation.speed(rates, 50)
    assert simulation.speed(rates, 400) > (0.93 * simulation.best_fixed_speed(rates) if rate else 0.99)


def test_it_starts_again_when_drafts_become_right():
    simulation = Simulation(0.003)
    assert simulation.speed(np.zeros(1), 500) > 0.97
    assert simulation.speed(np.full(1, 0.95), 500) > 2.8


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0, 0.8])
def test_it_copes_with_the_times_of_a_busy_machine(rate):
    simulation, rates = Simulation(0.003, noise=0.4), np.full(1, rate)
    assert simulation.speed(rates, 2000) > (0.9 * simulation.best_fixed_speed(rates) if rate else 0.97)


def test_each_request_gets_the_length_that_its_own_record_earns():
    simulation, rates = Simulation(0.02), np.tile([0.95, 0.05], 32)
    # Knowing each request's rate and the costs, one could reach 1.18.
    assert simulation.speed(rates, 200) > 1.09 and simulation.best_fixed_speed(rates) == 1
    lengths = np.mean([simulation.step(rates)[2] for _ in range(20)], 0)
    assert lengths[0::2].mean() > 2 and lengths[1::2].mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0, 0.85])
def test_it_follows_a_batch_that_drains(rate):
    simulation, seconds, best_seconds = Simulation(0.003, max_drafts=3), 0, 0
    for batch_size in np.geomspace(800, 1, 600).astype(int):
        rates = np.full(batch_size, rate)
        tokens, taken, _ = simulation.step(rates)
        plain_speed = batch_size / simulation.seconds(np.zeros(batch_size, int))
        seconds += taken
        best_seconds += tokens / (plain_speed * simulation.best_fixed_speed(rates))
    assert best_seconds / seconds > 0.97


def test_too_little_room_goes_to_the_likeliest_drafts():
    chances = np.array([[0.9, 0.8, 0.7], [0.5, 0.5, 0.5], [-1, -1, -1], [0.85, -1, -1]])
    assert likeliest(chances, 5).sum(1).tolist() == [3, 1, 0, 1]
    assert likeliest(chances, 9).sum(1).tolist() == [3, 3, 0, 1]
