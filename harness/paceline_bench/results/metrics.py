"""The metrics of a cell, from its raw records. docs/metrics.md defines each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from paceline_bench.results.records import Record, Requests

Metrics = dict[str, Any]
LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)
COUNTED = (
    "energy_j",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "external_cache_queries",
    "external_cache_hits",
    "drafts",
    "draft_tokens",
    "accepted_tokens",
)
"""The totals that the server or its GPUs count. A row has one only if every pass has it."""
SUMMED = ("duration", "completed", "failed", "total_input_tokens", "total_output_tokens", "audio_s", *COUNTED)
PER_SECOND = (
    *("request_throughput", "output_throughput", "total_token_throughput", "request_goodput"),
    "gpu_utilization",
)
"""Over repeats, each pass's value counts in proportion to its duration, which gives total over total."""
SHARES = {
    "prefix_cache_hit_rate": ("prefix_cache_hits", "prefix_cache_queries"),
    "external_cache_hit_rate": ("external_cache_hits", "external_cache_queries"),
    "acceptance_rate": ("accepted_tokens", "draft_tokens"),
}


def meets_slo(requests: Requests, record: Record) -> np.ndarray:
    """Return which requests met every limit of their cell's SLO, their wait in the client included.

    A reply with no first token meets no limit on TTFT. One with a single chunk meets any limit on TPOT.
    """
    # In a closed loop a request arrives when a slot is free. On a schedule it arrives when it is due.
    waited = requests.sent - (requests.due if is_scheduled(requests, record) else requests.ready)
    tpot = np.where(requests.later_tokens <= 0, 0, requests.tpot)
    seconds = {"ttft_ms": waited + requests.ttft, "tpot_ms": tpot, "e2el_ms": waited + requests.e2el}
    return np.logical_and.reduce(
        [requests.ok, *(seconds[name] * 1000 <= limit for name, limit in record.info.cell.slo.items())]
    )


def batch_latencies(requests: Requests) -> list[float]:
    """Return the seconds from first send to last end, for each batch in which nothing failed."""
    batches = np.split(np.arange(len(requests)), np.flatnonzero(np.diff(requests.group)) + 1)
    ok = requests.ok
    return [float(requests.end[b].max() - requests.sent[b].min()) for b in batches if ok[b].all()]


def peak_concurrency(requests: Requests) -> int:
    sent = ~np.isnan(requests.sent)
    starts, ends = np.sort(requests.sent[sent]), np.sort(requests.end[sent])
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")).max(initial=0))


def peak_output_rate(requests: Requests) -> float:
    """Return the most tokens in any whole second. A reply's tokens are spread evenly over its chunks."""
    seen = requests.ok & ~np.isnan(requests.first)
    gaps = np.split(requests.gaps, np.cumsum(requests.gap_counts)[:-1])
    times = [requests.first[n] + np.concatenate([[0], gaps[n].cumsum()]) for n in np.flatnonzero(seen)]
    chunks = requests.gap_counts[seen] + 1
    weights = np.repeat(requests.output_tokens[seen] / chunks, chunks)
    return float(np.bincount(np.concatenate([[], *times]).astype(int), weights).max(initial=0))


def rate_of(times: np.ndarray) -> float | None:
    """Return how many of these events there were in a second, counted from the start of the pass."""
    times = times[~np.isnan(times)]
    return float(len(times) / times.max()) if len(times) and times.max() > 0 else None


def is_scheduled(requests: Requests, record: Record) -> bool:
    """Return whether the requests had arrival times, and were not all due at once."""
    cell = record.info.cell
    return (
        cell.type in ("serving", "capacity")
        and cell.swept.get("qps") != "inf"
        and np.nanmax(requests.due) > 0
    )


def _series(requests: Requests) -> dict[str, np.ndarray]:
    waited = np.where(requests.ok, requests.sent - requests.due, np.nan)
    return {
        "ttft": requests.ttft,
        "tpot": requests.tpot,
        "itl": requests.itl,
        "e2el": requests.e2el,
        "client_wait": waited,
        "e2el_from_due": waited + requests.e2el,
    }


def _statistics(name: str, seconds: np.ndarray, percentiles: Sequence[float]) -> Metrics:
    values = seconds[~np.isnan(seconds)] * 1000
    if not len(values):
        return {}
    points = [50, 100, *percentiles]
    labels = ["mean", "std", "median", "max", *(f"p{point:g}" for point in percentiles)]
    figures = [values.mean(), values.std(), *np.percentile(values, points)]
    return {f"{label}_{name}_ms": float(figure) for label, figure in zip(labels, figures, strict=True)}


def _totals(record: Record, requests: Requests) -> Metrics:
    ok, info = requests.ok, record.info
    duration = float(np.nanmax(requests.end))
    completed, inputs, outputs = (
        int(column[ok].sum()) for column in (ok, requests.input_tokens, requests.output_tokens)
    )
    totals = {
        "duration": duration,
        "completed": completed,
        "failed": len(requests) - completed,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": completed / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "request_goodput": int(meets_slo(requests, record).sum()) / duration if info.cell.slo else None,
        "max_concurrent_requests": peak_concurrency(requests),
        "max_output_tokens_per_s": peak_output_rate(requests),
    }
    if is_scheduled(requests, record):
        totals |= {"target_qps": rate_of(requests.due), "achieved_qps": rate_of(requests.sent)}
    if info.client:
        totals |= {
            "max_client_cpu_share": info.client.cpu_share,
            "max_client_processes": info.client.processes,
        }
    return totals


def _merged(key: str, values: list[Any]) -> Any:
    if not all(isinstance(value, int | float) for value in values):
        return values[0]
    if key in SUMMED:
        return sum(values)
    if key.startswith(("max_", "peak_")):
        return max(values)
    return values[0] if len(set(values)) == 1 else fmean(values)


def pooled_rates(each: list[Metrics]) -> Metrics:
    """Return the rates of several passes as if they were one. A plain mean would favour the fast ones."""

    def column(key: str) -> np.ndarray:
        return np.array([one.get(key) for one in each], float)

    duration, completed = column("duration"), column("completed")
    if not duration.sum() > 0:
        return {}
    sent = completed + column("failed")
    pooled = {key: np.average(column(key), weights=duration) for key in PER_SECOND}
    pooled |= {key: sent.sum() / (sent / column(key)).sum() for key in ("target_qps", "achieved_qps")}
    if completed.any():
        pooled["valid_json_share"] = np.average(column("valid_json_share"), weights=completed)
    return {key: float(value) for key, value in pooled.items() if np.isfinite(value)}


def _derived(metrics: Metrics, price_per_hour: float | None) -> Metrics:
    completed, inputs, outputs = (
        metrics[key] for key in ("completed", "total_input_tokens", "total_output_tokens")
    )
    derived = (
        {"mean_input_len": inputs / completed, "mean_output_len": outputs / completed} if completed else {}
    )
    if (tokens := outputs or inputs) and "energy_j" in metrics:
        derived["joules_per_token"] = metrics["energy_j"] / tokens
    if tokens and price_per_hour:
        derived["cost_per_million_tokens"] = price_per_hour * metrics["duration"] / 3600 / tokens * 1e6
    if "audio_s" in metrics:
        derived["rtfx"] = metrics["audio_s"] / metrics["duration"]
    for name, (part, whole) in SHARES.items():
        if part in metrics and metrics.get(whole):
            derived[name] = metrics[part] / metrics[whole]
    if "accepted_tokens" in metrics and metrics.get("drafts"):
        derived["mean_accepted_length"] = 1 + metrics["accepted_tokens"] / metrics["drafts"]
    return derived


def cell_metrics(records: list[Record], percentiles: Sequence[float]) -> Metrics:
    """Return a cell's metrics over its repeats: counts are summed, and latencies and rates are pooled."""
    cell, server = records[0].info.cell, records[0].info.server
    passes = [record.requests for record in records if record.requests is not None]
    each = [
        {"ready_s": record.info.server.ready_s, "kv_cache_tokens": server.kv_cache_tokens}
        | (_totals(record, record.requests) if record.requests is not None else {})
        | record.info.measured
        for record in records
    ]
    keys = dict.fromkeys(key for one in each for key in one)
    metrics = {
        key: _merged(key, [one[key] for one in each if one.get(key) is not None] or [None]) for key in keys
    }
    if not passes:
        return {key: value for key, value in metrics.items() if value is not None}
    if len(passes) == len(each) > 1:
        metrics |= pooled_rates(each)
    for key in COUNTED:
        if any(key not in one for one in each):
            metrics.pop(key, None)
    series = list(map(_series, passes))
    for name in series[0]:
        metrics |= _statistics(name, np.concatenate([one[name] for one in series]), percentiles)
    causes, counts = np.unique(np.concatenate([one.error[~one.ok] for one in passes]), return_counts=True)
    metrics["errors"] = dict(zip(causes.tolist(), counts.tolist(), strict=True))
    metrics["estimated_counts"] = sum(int((one.estimated & one.ok).sum()) for one in passes)
    if all(each.info.client.reports_cached_tokens for each in records if each.info.client):
        metrics["total_cached_tokens"] = sum(int(one.cached_tokens[one.ok].sum()) for one in passes)
    metrics["cache_policy"] = next(
        (each.info.client.cache_policy for each in records if each.info.client), None
    )
    if cell.type == "latency" and (latencies := [value for one in passes for value in batch_latencies(one)]):
        points = np.percentile(latencies, LATENCY_PERCENTILES).tolist()
        metrics |= {"avg_latency": fmean(latencies), "latencies": latencies}
        metrics["percentiles"] = dict(zip(map(str, LATENCY_PERCENTILES), points, strict=True))
    elif cell.type != "latency":
        metrics |= _by_priority(passes)
    return metrics | _derived(metrics, cell.price_per_hour)


def _by_priority(passes: list[Requests]) -> Metrics:
    priority = np.concatenate([one.group for one in passes])
    if len(levels := np.unique(priority)) < 2:
        return {}
    series = {name: np.concatenate([getattr(one, name) for one in passes]) for name in ("ttft", "e2el")}
    return {
        "by_priority": {
            str(level): _statistics("ttft", series["ttft"][priority == level], [99])
            | _statistics("e2el", series["e2el"][priority == level], [99])
            for level in levels
        }
    }
