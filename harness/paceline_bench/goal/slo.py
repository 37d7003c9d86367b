"""How well a row met its SLO."""

import re

from paceline_bench.results.headlines import value_of
from paceline_bench.results.rows import Row


def attainment(row: Row) -> float | None:
    """Return the share of a row's requests that met every limit, or None if it has no SLO or no requests."""
    return value_of(row.metrics, "slo_attainment")


def limit_name(limit: str) -> str:
    return limit.removesuffix("_ms").upper()


def slo_text(slo: dict[str, float]) -> str:
    return " and ".join(f"{limit_name(limit)} ≤ {ms:,.10g} ms" for limit, ms in slo.items())


def bounded_metric(row: Row, limit: str, share: float) -> str | None:
    """Return the stored percentile that best shows whether `share` of the requests met one limit."""
    points = {
        float(found[1]): name
        for name in row.metrics
        if (found := re.fullmatch(rf"p([\d.]+)_{re.escape(limit)}", name))
    }
    if limit == "itl_ms":  # It limits each request's longest gap, and the percentiles are of all gaps.
        points.clear()
    points[100.0] = f"max_{limit}"
    stored = [point for point, name in points.items() if value_of(row.metrics, name) is not None]
    return points[min(stored, key=lambda point: abs(point - 100 * share))] if stored else None


def latency_over_limit(row: Row, share: float) -> dict[str, float]:
    """Return, for each limit, the latency that `share` of the requests stayed under, over that limit."""
    metrics = {limit: bounded_metric(row, limit, share) for limit in row.slo}
    return {limit: row.metrics[name] / row.slo[limit] for limit, name in metrics.items() if name}


def share_text(share: float) -> str:
    """Write a share as a percentage, rounded down, so that one just short of a limit never reads as it."""
    return f"{int(share * 1000 + 1e-6) / 10:g}%"
