"""The statistics that a row gives for each series of latencies."""

from collections.abc import Sequence

import numpy as np


def latency_statistics(name: str, seconds: np.ndarray, percentiles: Sequence[float]) -> dict[str, float]:
    """Return `mean_NAME_ms` and its kin. NaN values are left out, and an empty series gives no keys."""
    values = seconds[~np.isnan(seconds)] * 1000
    if not len(values):
        return {}
    points = [50, 100, *percentiles]
    labels = ["mean", "std", "median", "max", *(f"p{point:g}" for point in percentiles)]
    figures = [values.mean(), values.std(), *np.percentile(values, points)]
    return {f"{label}_{name}_ms": float(figure) for label, figure in zip(labels, figures, strict=True)}
