"""When each request is due, in seconds from the start of the pass."""

import numpy as np

from paceline_bench.suite.timed_base import Ramp


def arrival_times(
    count: int, qps: float, rng: np.random.Generator, burstiness: float = 1, ramp: Ramp | None = None
) -> np.ndarray:
    """Draw arrival times with gamma-distributed gaps.

    At a steady rate they are scaled so that the last request is due at exactly count / qps, as in vLLM.
    """
    gaps = np.ones(count) if np.isinf(burstiness) else rng.gamma(burstiness, 1 / burstiness, count) + 1e-12
    if ramp:
        rates = np.linspace if ramp.shape == "linear" else np.geomspace
        return np.cumsum(gaps / rates(ramp.start_qps, ramp.end_qps, count))
    return np.cumsum(gaps) * (count / qps / gaps.sum())
