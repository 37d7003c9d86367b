"""The update of an extended Kalman filter, by which the scheduler learns what steps cost."""

import math

import numpy as np

MAX_SURPRISE = 2.0  # in standard deviations: a step that was held up counts as no further off than this


def kalman_update(covariance: np.ndarray, slope: np.ndarray, error: float, noise: float) -> np.ndarray:
    """Return the change in the estimates after one observation, and shrink `covariance` in place.

    `error` is the observation less its prediction, and `slope` the prediction's gradient in the estimates.
    `noise` is the standard deviation of an observation.
    """
    spread = covariance @ slope
    variance = slope @ spread + noise**2
    covariance -= np.outer(spread, spread) / variance
    limit = MAX_SURPRISE * math.sqrt(variance)
    return spread * (min(max(error, -limit), limit) / variance)
