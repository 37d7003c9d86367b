"""What drafts add to the time of a step, learnt from the steps as they run.

A step with drafts takes `1 + costs @ shape` times as long as one without. Its shape is three numbers: whether
it has drafts at all, its longest draft (the passes of a drafter), and its drafts for each sequence (the
tokens to verify). The costs are kept for each class of batch sizes.

Times drift with the batch and its contexts, so only neighbouring steps are compared. Each pair that differs
in shape is one observation for an extended Kalman filter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.core.kalman import kalman_update

FIRST_COSTS = (0.02, 0.1, 0.002)  # a guess for one sequence
PRIOR_STD = (0.1, 0.1, 0.3)  # the least standard deviation of any guess
MIN_NOISE = 0.05  # the standard deviation of the logarithm of two like steps' ratio is at least this
NOISE_MEMORY = 0.95
DRIFT = 0.02  # by what share of itself a cost may have changed between two observations


class StepShape(NamedTuple):
    has_drafts: bool
    longest: int
    drafts_per_sequence: float


@dataclass
class CostEstimate:
    costs: np.ndarray
    covariance: np.ndarray
    batch_size: int

    @classmethod
    def guess(cls, costs: np.ndarray, batch_size: int) -> "CostEstimate":
        return cls(costs, np.diag((costs / 2 + PRIOR_STD) ** 2), batch_size)

    def scaled_to(self, batch_size: int) -> "CostEstimate":
        """Extrapolate, as if a step took a fixed time and a further time for each token."""
        growth, per_token = batch_size / self.batch_size, min(self.costs[2], 0.9)
        return self.guess(self.costs * (1, 1, growth) / (1 + per_token * (growth - 1)), batch_size)

    def update(self, before: np.ndarray, after: np.ndarray, log_ratio: float, noise: float) -> None:
        time_before, time_after = 1 + self.costs @ before, 1 + self.costs @ after
        slope = after / time_after - before / time_before
        self.covariance += np.diag((DRIFT * (self.costs + PRIOR_STD)) ** 2)
        error = log_ratio - math.log(time_after / time_before)
        self.costs = np.maximum(self.costs + kalman_update(self.covariance, slope, error, noise), 0)


class StepCost:
    def __init__(self) -> None:
        self._estimates: dict[int, CostEstimate] = {}  # by size class
        self._last: tuple[int, StepShape, float] | None = None
        self._noise = MIN_NOISE

    def costs(self, batch_size: int) -> np.ndarray:
        """Return what each entry of a `StepShape` adds to a step's time, as a share of a plain step's."""
        return self._estimate(batch_size).costs

    def record(self, batch_size: int, shape: StepShape, seconds: float) -> None:
        """Learn from a step that did nothing but decode."""
        last, self._last = self._last, (batch_size, shape, max(seconds, 1e-9))
        if not last:
            return
        log_ratio, size_change = math.log(self._last[2] / last[2]), math.log(batch_size / last[0])
        if last[1] != shape:
            noise = math.hypot(max(self._noise, MIN_NOISE), 2 * size_change)
            self._estimate(batch_size).update(np.array(last[1]), np.array(shape), log_ratio, noise)
        elif not size_change:  # like steps show how far times can be trusted, as on a busy machine
            self._noise = NOISE_MEMORY * self._noise + (1 - NOISE_MEMORY) * min(abs(log_ratio), 1)

    def forget_last_step(self) -> None:
        """Compare the next step with none, since the batch may have changed too much."""
        self._last = None

    def _estimate(self, batch_size: int) -> CostEstimate:
        own = size_class(batch_size)
        if own not in self._estimates:
            nearest = min(self._estimates, key=lambda other: abs(other - own), default=None)
            known = (
                self._estimates[nearest]
                if nearest is not None
                else CostEstimate.guess(np.array(FIRST_COSTS), 1)
            )
            self._estimates[own] = known.scaled_to(batch_size)
        return self._estimates[own]


def size_class(batch_size: int) -> int:
    return round(2 * math.log2(batch_size))
