"""What each metric is called, which way is better, and how it is written."""

import math
import re
from typing import Any, NamedTuple

from paceline_bench.errors import nearest
from paceline_bench.table import number, percent

SERIES = {
    **{name: name.upper() for name in ("ttft", "tpot", "itl", "e2el")},
    "client_wait": "client wait",
    "e2el_from_due": "E2EL from due",
    "session": "session time",
    "first_turn_ttft": "first-turn TTFT",
    "later_turn_ttft": "later-turn TTFT",
    "injected_ttft": "TTFT of the injected prompt",
}
"""Each series of latencies, as a label says it."""
LATENCY = re.compile(rf"(mean|median|std|max|p[\d.]+)_({'|'.join(SERIES)})_ms")


class Metric(NamedTuple):
    label: str
    unit: str = ""
    higher_is_better: bool = False

    @property
    def axis(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def text(self, value: float | None) -> str:
        return number(value) if value is None else f"{number(value)} {self.unit}".strip()


METRICS = {
    "output_throughput": Metric("Output rate", "tokens/s", True),
    "total_token_throughput": Metric("Total rate", "tokens/s", True),
    "request_throughput": Metric("Completed", "requests/s", True),
    "request_goodput": Metric("Goodput", "requests/s", True),
    "capacity_qps": Metric("Capacity", "requests/s", True),
    "capacity_sessions": Metric("Capacity", "sessions", True),
    "slo_attainment": Metric("SLO attainment", "", True),
    "session_throughput": Metric("Completed sessions", "sessions/s", True),
    "cache_hit_rate": Metric("Cache hit rate", "", True),
    "ideal_cache_hit_rate": Metric("Ideal cache hit rate", "", True),
    "cache_efficiency": Metric("Share of the ideal cache hits", "", True),
    "max_waiting_requests": Metric("Longest queue", "requests"),
    "peak_kv_cache_usage": Metric("Peak KV cache use"),
    "time_us": Metric("Time", "µs"),
    "avg_latency": Metric("Batch latency", "s"),
    "joules_per_token": Metric("Energy", "J/token"),
    "cost_per_million_tokens": Metric("Cost per million tokens"),
    "max_output_tokens_per_s": Metric("Peak output rate", "tokens/s", True),
    "achieved_qps": Metric("Sent", "requests/s", True),
    "rtfx": Metric("Audio transcribed", "s/s", True),
    "valid_json_share": Metric("Share of valid JSON", "", True),
    "prefix_cache_hit_rate": Metric("Prefix cache hit rate", "", True),
    "external_cache_hit_rate": Metric("External cache hit rate", "", True),
    "acceptance_rate": Metric("Acceptance rate", "", True),
    "mean_accepted_length": Metric("Mean accepted length", "tokens", True),
    "kv_cache_tokens": Metric("KV cache", "tokens", True),
    "duration": Metric("Duration", "s"),
    "ready_s": Metric("Time to ready", "s"),
    "energy_j": Metric("Total energy", "J"),
    "peak_memory_mib": Metric("Peak memory", "MiB"),
    "peak_gpu_memory_mib": Metric("Peak GPU memory", "MiB"),
}
PERCENTAGES = (
    "slo_attainment",
    "cache_hit_rate",
    "ideal_cache_hit_rate",
    "cache_efficiency",
    "peak_kv_cache_usage",
    "gpu_utilization",
)
"""The metrics that tables write as percentages."""


def describe(name: str) -> Metric:
    if latency := LATENCY.fullmatch(name):
        statistic = latency[1] if latency[1].startswith("p") else latency[1].capitalize()
        return Metric(f"{statistic} {SERIES[latency[2]]}", "ms")
    return METRICS.get(name, Metric(name))


def check_headline(name: str, percentiles: list[float]) -> None:
    """Refuse a headline metric that no row will have, since it would let every regression pass."""
    if latency := LATENCY.fullmatch(name):
        if latency[1].startswith("p") and latency[1] not in [f"p{point:g}" for point in percentiles]:
            raise ValueError(f"headline {name} needs {latency[1][1:]} among the suite's percentiles")
    elif name not in METRICS:
        latencies = (
            f"{each}_{of}_ms" for each in ("median", "p99") for of in ("ttft", "tpot", "itl", "e2el")
        )
        raise ValueError(f"headline {name} is no metric to rank by{nearest(name, [*METRICS, *latencies])}")


def value_of(metrics: dict[str, Any], name: str) -> float | None:
    """Return a metric's value if it is a finite number."""
    value = metrics.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def score_text(value: float, metric: str) -> str:
    """Write an accuracy score: as a percentage if it is a share of the questions."""
    is_share = 0 <= value <= 1 and re.search("acc|match|f1|pass", metric)
    return percent(value) if is_share else f"{value:.4g}"
