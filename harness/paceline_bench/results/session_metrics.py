"""The metrics of sessions and of prefix reuse: time to finish, TTFT by turn, and cache hits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline_bench.results.latencies import latency_statistics
from paceline_bench.results.request_columns import Requests

SINGLE_TURNS = 32
"""`by_turn` has an entry for each of this many turns, and then for ranges that double in size."""


class Sessions(NamedTuple):
    """Columns with one entry a session."""

    sent: np.ndarray
    end: np.ndarray
    failed: np.ndarray
    completed: np.ndarray
    """Every turn was sent, and succeeded."""

    @property
    def seconds(self) -> np.ndarray:
        return np.where(self.completed, self.end - self.sent, np.nan)


def sessions_of(requests: Requests) -> Sessions:
    starts = requests.session_starts
    failed = np.logical_or.reduceat(~requests.ok, starts)
    return Sessions(
        sent=np.fmin.reduceat(requests.sent, starts),
        end=np.fmax.reduceat(requests.end, starts),
        failed=failed,
        completed=~failed & ~requests.session_cut[starts] & ~requests.injected[starts],
    )


def _pooled(passes: list[Requests], column: str) -> np.ndarray:
    return np.concatenate([getattr(one, column)[one.ok] for one in passes])


def turn_metrics(passes: list[Requests], percentiles: Sequence[float], knows_hits: bool) -> dict[str, Any]:
    """Return TTFT for first turns and for later ones, and `by_turn`, whose turns count from 1."""
    turn, ttft = _pooled(passes, "turn") + 1, _pooled(passes, "ttft")
    inputs, cached = _pooled(passes, "input_tokens"), _pooled(passes, "cached_tokens")
    range_end = np.where(turn <= SINGLE_TURNS, turn, 2 ** np.ceil(np.log2(turn)).astype(int))
    by_turn = {}
    for end in np.unique(range_end).tolist():
        chosen = range_end == end
        entry = {"requests": int(chosen.sum()), "mean_input_len": float(inputs[chosen].mean())}
        entry |= latency_statistics("ttft", ttft[chosen], [99])
        if knows_hits and inputs[chosen].any():
            entry["cache_hit_rate"] = float(cached[chosen].sum() / inputs[chosen].sum())
        by_turn[str(end) if end <= SINGLE_TURNS else f"{end // 2 + 1}-{end}"] = entry
    return (
        latency_statistics("first_turn_ttft", ttft[turn == 1], percentiles)
        | latency_statistics("later_turn_ttft", ttft[turn > 1], percentiles)
        | {"by_turn": by_turn}
    )


def cache_metrics(passes: list[Requests], knows_hits: bool) -> dict[str, float]:
    """Return the share of prompt tokens that the server had cached, and the most that it could have."""
    inputs, cached, reusable = (
        _pooled(passes, column) for column in ("input_tokens", "cached_tokens", "reusable_tokens")
    )
    if not inputs.any() or (reusable < 0).any():
        return {}
    metrics = {"ideal_cache_hit_rate": float(reusable.sum() / inputs.sum())}
    if knows_hits:
        metrics["cache_hit_rate"] = float(cached.sum() / inputs.sum())
        if reusable.any():
            metrics["cache_efficiency"] = float(cached.sum() / reusable.sum())
    return metrics
