"""How long steps take: a timer, and a model of their time that is fitted as they run.

A step takes a fixed time, a time for each token, and a time for each key that a prompt token or a decoding
sequence attends to. An extended Kalman filter follows the logarithms of those four costs. So they stay
positive, and the same rule serves a GPU and a CPU that is a thousand times slower.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.core.kalman import kalman_update
from paceline.step import SchedulerOutput

# The first guesses, in tokens' worth of time. Llama 8B on an H100 has about 1/21,000 and 1/500. A small model
# spends more on attention, and a guess that is too low would stall its streams.
PREFILL_KEY_COST, DECODE_KEY_COST = 1 / 4096, 1 / 512
# The covariance of the guesses' logarithms: each cost's own doubt, and the device's speed for all.
FIRST_COVARIANCE = np.diag([0.3, 0.1, 1.5, 0.5]) ** 2 + 0.5**2
FORGETTING = 0.005  # the share of that doubt which returns with each step
TIMING_NOISE = 0.1  # the standard deviation of the logarithm of a step's time


class StepTimer:
    """Times steps from the host. One that was queued behind another starts when that one ends."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._last_finish = clock, -math.inf

    def start(self, step: SchedulerOutput) -> None:
        step.scheduled_at = self._clock()

    def finish(self, step: SchedulerOutput) -> float:
        """Return the seconds taken by the step whose output has just come."""
        started_at, self._last_finish = max(step.scheduled_at, self._last_finish), self._clock()
        return max(self._last_finish - started_at, 1e-9)


class StepCosts(NamedTuple):
    """What each part of a step takes, in seconds."""

    fixed: float
    token: float
    prefill_key: float
    decode_key: float

    def of_chunk(self, start: int, length: int) -> float:
        """Return the time of `length` prompt tokens from the position `start`."""
        return length * (self.token + self.prefill_key * (start + length / 2))

    def longest_chunk(self, start: int, seconds: float) -> float:
        """Return the length at which `of_chunk` is `seconds`, by the quadratic formula."""
        first_token = self.token + self.prefill_key * start
        return 2 * seconds / (first_token + math.sqrt(first_token**2 + 2 * self.prefill_key * seconds))


class StepTimeModel:
    def __init__(self, efficient_tokens: int) -> None:
        """The fixed time is first taken to be a quarter of the time of `efficient_tokens` tokens."""
        self.is_measured = False  # until then, only the costs' ratios mean anything
        self.costs = StepCosts(efficient_tokens / 4, 1.0, PREFILL_KEY_COST, DECODE_KEY_COST)
        self._efficient_tokens = efficient_tokens
        self._covariance = FIRST_COVARIANCE.copy()

    def record(self, step: SchedulerOutput, seconds: float) -> None:
        """Learn from a step with a good amount of prefill.

        A small step is bound by memory, so it would make tokens seem cheaper than they are in a large one.
        """
        query_lens = step.query_lens if step.num_drafts is None else step.query_lens - step.num_drafts
        if not (prefills := query_lens > 1).any():
            return
        prefill_keys = (query_lens * prefills) @ (step.seq_lens - query_lens / 2)
        amounts = 1, step.query_lens.sum(), prefill_keys, step.seq_lens[~prefills].sum()
        costs = np.array(self.costs)
        parts = costs * amounts
        if parts.sum() < self._efficient_tokens * self.costs.token:
            return
        if self.is_measured:
            costs *= np.exp(self._correction(parts / parts.sum(), math.log(seconds / parts.sum())))
        else:
            costs *= seconds / parts.sum()
        self.costs, self.is_measured = StepCosts(*costs.tolist()), True

    def _correction(self, shares: np.ndarray, log_error: float) -> np.ndarray:
        """Return the change in the costs' logarithms, given each one's share of the predicted time."""
        self._covariance += FORGETTING * (FIRST_COVARIANCE - self._covariance)
        return kalman_update(self._covariance, shares, log_error, TIMING_NOISE)
