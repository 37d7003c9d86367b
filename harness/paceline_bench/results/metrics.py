"""The metrics of a cell, from its raw records. docs/metrics.md defines each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from paceline_bench.results.latencies import latency_statistics
from paceline_bench.results.records import Record, Window
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.session_metrics import cache_metrics, sessions_of, turn_metrics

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
SUMMED = (
    *("duration", "completed", "failed", "completed_sessions", "failed_sessions", "audio_s"),
    *("total_input_tokens", "total_output_tokens", "total_cached_tokens", *COUNTED),
)
PER_SECOND = (
    *("request_throughput", "output_throughput", "total_token_throughput", "request_goodput"),
    *("session_throughput", "gpu_utilization"),
)
"""Over repeats, each pass's value counts in proportion to its duration, which gives total over total."""
SHARES = {
    "prefix_cache_hit_rate": ("prefix_cache_hits", "prefix_cache_queries"),
    "external_cache_hit_rate": ("external_cache_hits", "external_cache_queries"),
    "acceptance_rate": ("accepted_tokens", "draft_tokens"),
}


def _arrivals(requests: Requests, record: Record) -> np.ndarray:
    """In a closed loop a request arrives when a slot is free. On a schedule it arrives when it is due."""
    return requests.due if is_scheduled(record) else requests.ready


def is_measured(record: Record) -> np.ndarray:
    """Return which requests latencies and SLO attainment rest on.

    They are all but an injected one, and in a pass of fixed duration only those that arrived in its window.
    """
    requests, window = record.requests, record.info.window
    assert requests is not None
    in_window = window.holds(_arrivals(requests, record)) | ~requests.ok if window else True
    return in_window & ~requests.injected


def measured(record: Record) -> Requests:
    assert record.requests is not None
    return record.requests.where(is_measured(record))


def _meets_each_limit(requests: Requests, record: Record) -> dict[str, np.ndarray]:
    waited = requests.sent - _arrivals(requests, record)
    seconds = {
        "ttft_ms": waited + requests.ttft,
        "tpot_ms": np.where(requests.later_tokens <= 0, 0, requests.tpot),
        "itl_ms": requests.longest_gap,
        "e2el_ms": waited + requests.e2el,
    }
    limits = record.info.cell.slo.items()
    return {name: requests.ok & (seconds[name] * 1000 <= limit) for name, limit in limits}


def meets_slo(requests: Requests, record: Record) -> np.ndarray:
    """Return which requests met every limit of their cell's SLO, their wait in the client included.

    A reply with no first token meets no limit on TTFT. One with a single chunk meets any on TPOT and ITL.
    """
    return np.logical_and.reduce([requests.ok, *_meets_each_limit(requests, record).values()])


def _attainment(records: list[Record], passes: list[Requests]) -> Metrics:
    each = [_meets_each_limit(requests, record) for record, requests in zip(records, passes, strict=True)]
    met = {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    if not met or not sum(map(len, passes)):
        return {}
    return {
        "slo_requests": sum(map(len, passes)),
        "slo_attainment": float(np.logical_and.reduce(list(met.values())).mean()),
        "slo_attainment_by_limit": {name: float(column.mean()) for name, column in met.items()},
    }


def batch_latencies(requests: Requests) -> list[float]:
    """Return the seconds from first send to last end, for each batch in which nothing failed."""
    batches = np.split(np.arange(len(requests)), np.flatnonzero(np.diff(requests.group)) + 1)
    ok = requests.ok
    return [float(requests.end[b].max() - requests.sent[b].min()) for b in batches if ok[b].all()]


def peak_concurrency(requests: Requests) -> int:
    sent = ~np.isnan(requests.sent)
    starts, ends = np.sort(requests.sent[sent]), np.sort(requests.end[sent])
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")).max(initial=0))


def _chunks(requests: Requests) -> tuple[np.ndarray, np.ndarray]:
    """Return when each chunk arrived, and its tokens. A reply's tokens are spread evenly over its chunks."""
    seen = requests.ok & ~np.isnan(requests.first)
    gaps = requests.gaps_by_request
    times = [
        requests.first[n] + np.concatenate([[0], gaps[n].cumsum()])
        if requests.choices[n] == 1
        else np.linspace(requests.first[n], requests.last[n], len(gaps[n]) + 1)  # Their order is not stored.
        for n in np.flatnonzero(seen)
    ]
    chunks = requests.gap_counts[seen] + 1
    return np.concatenate([[], *times]), np.repeat(requests.output_tokens[seen] / chunks, chunks)


def rate_of(times: np.ndarray) -> float | None:
    """Return how many of these events there were in a second, counted from the start of the pass."""
    times = times[~np.isnan(times)]
    return float(len(times) / times.max()) if len(times) and times.max() > 0 else None


def is_scheduled(record: Record) -> bool:
    """Return whether the sessions had arrival times, and were not all due at once."""
    cell, requests = record.info.cell, record.requests
    assert requests is not None
    starts = requests.session_starts
    return (
        cell.type in ("serving", "capacity")
        and cell.swept.get("qps") != "inf"
        and bool((requests.due[starts][~requests.injected[starts]] > 0).any())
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


def _totals(record: Record, requests: Requests) -> Metrics:
    """Return a pass's counts and rates. With a steady window, they count what happened within it."""
    ok, info = requests.ok, record.info
    window = info.window or Window(-np.inf, np.inf)
    duration = window.to_s - window.from_s if info.window else float(np.nanmax(requests.end))
    ended, streamed = ok & window.holds(requests.end), ~np.isnan(requests.first)
    prefilled = ok & window.holds(np.where(streamed, requests.first, requests.end))
    chunk_times, chunk_tokens = _chunks(requests)
    completed, inputs = int(ended.sum()), int(requests.input_tokens[prefilled].sum())
    outputs = round(
        chunk_tokens[window.holds(chunk_times)].sum() + requests.output_tokens[ended & ~streamed].sum()
    )
    good = ended & ~requests.injected & meets_slo(requests, record) if info.cell.slo else None
    totals = {
        "duration": duration,
        "completed": completed,
        "failed": int((~ok).sum()),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "total_cached_tokens": int(requests.cached_tokens[prefilled].sum()),
        "request_throughput": completed / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "request_goodput": None if good is None else int(good.sum()) / duration,
        "max_concurrent_requests": peak_concurrency(requests),
        "max_output_tokens_per_s": float(np.bincount(chunk_times.astype(int), chunk_tokens).max(initial=0)),
    }
    if info.client and info.client.sends_sessions:
        sessions = sessions_of(requests)
        finished = int((sessions.completed & window.holds(sessions.end)).sum())
        totals |= {"completed_sessions": finished, "failed_sessions": int(sessions.failed.sum())}
        totals["session_throughput"] = finished / duration
    if timeline := info.timeline:
        peaks = {"max_waiting_requests": timeline.waiting, "peak_kv_cache_usage": timeline.kv_cache_usage}
        for key, samples in peaks.items():
            totals[key] = max((sample for sample in samples if sample is not None), default=None)
    if is_scheduled(record):
        own = ~requests.injected
        totals |= {"target_qps": rate_of(requests.due[own]), "achieved_qps": rate_of(requests.sent[own])}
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


def _mean_lengths(passes: list[Requests]) -> Metrics:
    inputs = np.concatenate([one.input_tokens[one.ok] for one in passes])
    outputs = np.concatenate([one.output_tokens[one.ok] for one in passes])
    return (
        {"mean_input_len": float(inputs.mean()), "mean_output_len": float(outputs.mean())}
        if len(inputs)
        else {}
    )


def _derived(metrics: Metrics, price_per_hour: float | None) -> Metrics:
    inputs, outputs, derived = metrics["total_input_tokens"], metrics["total_output_tokens"], {}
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
    timed = [record for record in records if record.requests is not None]
    whole_passes = [record.requests for record in records if record.requests is not None]
    passes = list(map(measured, timed))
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
        metrics |= latency_statistics(name, np.concatenate([one[name] for one in series]), percentiles)
    injected = np.concatenate([one.ttft[one.injected] for one in whole_passes])
    metrics |= latency_statistics("injected_ttft", injected, percentiles)
    causes, counts = np.unique(
        np.concatenate([one.error[~one.ok] for one in whole_passes]), return_counts=True
    )
    metrics["errors"] = dict(zip(causes.tolist(), counts.tolist(), strict=True))
    metrics["estimated_counts"] = sum(int((one.estimated & one.ok).sum()) for one in passes)
    clients = [record.info.client for record in records if record.info.client]
    if not (knows_hits := all(client.reports_cached_tokens for client in clients)):
        del metrics["total_cached_tokens"]
    metrics["cache_policy"] = clients[0].cache_policy if clients else None
    metrics |= _mean_lengths(passes) | _attainment(timed, passes) | cache_metrics(passes, knows_hits)
    if clients and clients[0].sends_sessions:
        seconds = np.concatenate([sessions_of(one).seconds for one in whole_passes])
        metrics |= latency_statistics("session", seconds, percentiles)
        metrics |= turn_metrics(passes, percentiles, knows_hits)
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
            str(level): latency_statistics("ttft", series["ttft"][priority == level], [99])
            | latency_statistics("e2el", series["e2el"][priority == level], [99])
            for level in levels
        }
    }
