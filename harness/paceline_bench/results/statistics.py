"""The statistics behind every interval and verdict. Speeds are compared as logarithms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

FALSE_ALARM_RATE = 0.05
"""Of a whole family of comparisons, however many it holds."""
MIN_RUNS_FOR_NOISE = 6
"""With one start in each run, the noise is known only from this many runs on."""
RUN_TO_RUN_DRIFT = 0.01
"""An allowance, as a standard deviation, for a machine's speed changing between one run and another.

All the starts of one run share that change, so their scatter cannot show it.
"""
Z_95 = 1.959964


class Interval(NamedTuple):
    low: float
    high: float


class Ratio(NamedTuple):
    value: float
    interval: Interval | None = None
    p_value: float | None = None  # two-sided


def welch_ratio(
    value: float,
    numerators: Sequence[float],
    denominators: Sequence[float],
    drift: float = 0,
    bias: float = 0,
) -> Ratio:
    """Put Welch's 95% interval around a ratio, from two or more independent samples on each side.

    `drift` is a known standard deviation that each side has besides its samples' scatter. `bias` is the
    most that the ratio may be off for a known reason. Both are relative, and both widen the interval.
    """
    sides, shift = (np.log(numerators), np.log(denominators)), math.log(value)
    variances = [max(float(side.var(ddof=1)), 1e-18) / len(side) for side in sides]
    error = math.sqrt(sum(variances) + 2 * drift**2)
    freedom = error**4 / sum(v**2 / (len(side) - 1) for v, side in zip(variances, sides, strict=True))
    margin = stats.t.ppf(0.975, freedom) * error + bias
    p_value = 2 * stats.t.sf(max(0, abs(shift) - bias) / error, freedom)
    return Ratio(value, Interval(math.exp(shift - margin), math.exp(shift + margin)), float(p_value))


def welch_test(one: Sequence[float], other: Sequence[float]) -> float:
    """Return Welch's two-sided p-value from the plain values, for samples that have no logarithm."""
    sides = [(np.mean(side), max(float(np.std(side, ddof=1)), 1e-9), len(side)) for side in (one, other)]
    return float(stats.ttest_ind_from_stats(*sides[0], *sides[1], equal_var=False).pvalue)


def holm(p_values: Sequence[float | None]) -> list[bool]:
    """Return which two-sided p-values are significant under Holm's correction. None is never."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    significant = [False] * len(p_values)
    for place, (p, index) in enumerate(tested):
        if p > FALSE_ALARM_RATE / (len(tested) - place):
            break
        significant[index] = True
    return significant


def wilson_interval(share: float, count: int) -> Interval:
    """Return Wilson's 95% interval for a share of `count` trials."""
    interval = stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
    return Interval(float(interval.low), float(interval.high))


def mcnemar_test(gained: int, lost: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, from the counts of discordant pairs."""
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def find_steps(runs: Sequence[Sequence[float]], threshold: float) -> dict[int, float]:
    """Find the change points in a series of runs, each given as its independent samples.

    Return, by the index of the first run at a new level, the factor by which the level moved.
    """
    logs = [np.log(samples) for samples in runs]
    levels = np.array([samples.mean() for samples in logs])
    noise = _noise_variance(logs, levels)
    if noise is None:
        return {}
    cuts = _partition(levels, penalty=noise * (8 + 3 * math.log(len(levels))))
    means = [part.mean() for part in np.split(levels, cuts)]
    shifts = zip(cuts, np.diff(means), strict=True)
    return {index: math.exp(shift) for index, shift in shifts if abs(shift) > math.log1p(threshold)}


def _noise_variance(logs: list[np.ndarray], levels: np.ndarray) -> float | None:
    """Return the larger of the variance within runs and between them, or None if neither is known."""

    def widened(variance: float, freedom: float) -> float:
        """An estimate from few values may be too small, as Student's t allows for."""
        return variance * (stats.t.ppf(0.995, freedom) / stats.norm.ppf(0.995)) ** 2

    estimates = []
    if repeated := [samples for samples in logs if len(samples) > 1]:
        within = np.mean([samples.var(ddof=1) / len(samples) for samples in repeated])
        freedom = sum(len(samples) - 1 for samples in repeated)
        estimates.append(widened(float(within), freedom) + RUN_TO_RUN_DRIFT**2)
    if len(levels) >= MIN_RUNS_FOR_NOISE:
        # The median ignores the few differences that are steps.
        between = (np.median(np.abs(np.diff(levels))) / stats.norm.ppf(0.75)) ** 2 / 2
        estimates.append(widened(float(between), len(levels) / 2))
    return max(*estimates, 1e-12) if estimates else None


def _partition(levels: np.ndarray, penalty: float) -> list[int]:
    """Return the cuts that minimise the squared error about each part's mean, plus `penalty` for each cut."""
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
