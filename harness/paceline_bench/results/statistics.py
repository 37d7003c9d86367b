"""The statistics behind every interval and verdict. Speeds are compared as logarithms."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

FALSE_ALARM_RATE = 0.05  # of a whole comparison, however many metrics it holds
Z_95 = 1.959964


class Interval(NamedTuple):
    low: float
    high: float


class Ratio(NamedTuple):
    """Without two repeats on each side there is no interval and no test."""

    value: float
    interval: Interval | None = None
    p_value: float | None = None  # one-sided, in the direction seen


def ratio_of(value: float, numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Puts Welch's 95% interval around a ratio, from the scatter of the repeats on each side."""
    sides, shift = (np.log(numerators), np.log(denominators)), math.log(value)
    if min(map(len, sides)) < 2:
        return Ratio(value)
    variances = [max(float(side.var(ddof=1)), 1e-18) / len(side) for side in sides]
    error = math.sqrt(sum(variances))
    freedom = error**4 / sum(v**2 / (len(side) - 1) for v, side in zip(variances, sides, strict=True))
    margin = special.stdtrit(freedom, 0.975) * error
    interval = Interval(math.exp(shift - margin), math.exp(shift + margin))
    return Ratio(value, interval, float(special.stdtr(freedom, -abs(shift) / error)))


def significant(p_values: Sequence[float | None], sides: Literal[1, 2] = 2) -> list[bool]:
    """Holm's procedure on one-sided p-values. None passes whose own 95% interval holds no change.

    One side suits only a question whose direction was fixed beforehand, such as "is it slower?".
    """
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    passed = [False] * len(p_values)
    for rank, (p, index) in enumerate(tested):
        if p > min(0.025, FALSE_ALARM_RATE / sides / (len(tested) - rank)):
            break
        passed[index] = True
    return passed


def wilson_interval(share: float, count: int) -> Interval:
    spread = Z_95**2 / count
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + sign * margin) / (1 + spread) for sign in (-1, 1))
    return Interval(max(0.0, min(low, share)), min(1.0, max(high, share)))


def sign_test(gained: int, lost: int) -> float:
    """McNemar's exact test on the questions that changed; one-sided, in the direction seen."""
    return float(special.bdtr(min(gained, lost), gained + lost, 0.5)) if gained + lost else 1.0


def find_steps(runs: Sequence[Sequence[float]], threshold: float) -> dict[int, float]:
    """Where a series of runs, each a list of repeats, moved to a new level, and by what factor."""
    logs = [np.log(repeats) for repeats in runs]
    levels = np.array([repeats.mean() for repeats in logs])
    noise = _noise_variance(logs, levels)
    if noise is None:
        return {}
    bounds = _partition(levels, penalty=noise * (8 + 3 * math.log(len(levels))))
    means = [part.mean() for part in np.split(levels, bounds)]
    shifts = zip(bounds, np.diff(means), strict=True)
    return {index: math.exp(shift) for index, shift in shifts if abs(shift) > math.log1p(threshold)}


def _noise_variance(logs: list[np.ndarray], levels: np.ndarray) -> float | None:
    """The larger of the noise within runs and between them, widened where few values tell of it."""

    def widened(variance: float, freedom: float) -> float:
        return variance * (special.stdtrit(freedom, 0.995) / special.ndtri(0.995)) ** 2

    estimates = []
    if repeated := [repeats for repeats in logs if len(repeats) > 1]:
        within = np.mean([repeats.var(ddof=1) / len(repeats) for repeats in repeated])
        estimates.append(widened(float(within), sum(len(repeats) - 1 for repeats in repeated)))
    if len(levels) >= 6:
        # The median ignores the few differences that are steps.
        between = (np.median(np.abs(np.diff(levels))) / special.ndtri(0.75)) ** 2 / 2
        estimates.append(widened(float(between), len(levels) / 2))
    return max(*estimates, 1e-12) if estimates else None


def _partition(levels: np.ndarray, penalty: float) -> list[int]:
    """The cuts that minimise the squared error about each part's mean, at `penalty` a cut."""
    sums = np.concatenate([[0], np.cumsum(levels - levels.mean())])
    cost, last_cut = np.zeros(len(sums)), [0] * len(sums)
    for end in range(1, len(sums)):
        options = cost[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1) + penalty
        last_cut[end] = int(options.argmin())
        cost[end] = options[last_cut[end]]
    cuts = [len(levels)]
    while last_cut[cuts[0]]:
        cuts.insert(0, last_cut[cuts[0]])
    return cuts[:-1]
