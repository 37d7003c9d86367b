"""Searches for the highest load at which a server meets an SLO: doubling, then bisection."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline_bench.results.metrics import measured, meets_slo
from paceline_bench.results.records import Record
from paceline_bench.results.remarks import CLIENT_LIMITED, Remark
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.session_metrics import sessions_of
from paceline_bench.results.validity import client_lag

MAX_HALVINGS = 4
SESSION_LENGTHS = 4
"""Sessions must keep arriving for this many times their mean length before a rate counts as held.

The load is full only once the first sessions are at their last turns.
"""
MAX_WAIT_GROWTH = 0.03
"""A queue counts as growing if the wait rises by more than this many seconds in each second."""


def queue_grows(requests: Requests) -> bool:
    """Return whether waits climbed throughout a probe, which can end before they break the SLO."""
    # Once the last session has begun, the queue drains.
    last_arrival = np.nanmax(requests.sent[requests.session_starts], initial=0)
    requests = requests.where(requests.ok & (requests.sent <= last_arrival))
    if len(requests) < 8:
        return False
    waited = np.where(np.isnan(requests.first), requests.e2el, requests.ttft)
    waits, sends = (
        [float(np.median(quarter)) for quarter in np.array_split(column[requests.sent.argsort()], 4)]
        for column in (waited, requests.sent)
    )
    return waits == sorted(waits) and waits[-1] - waits[0] > MAX_WAIT_GROWTH * (sends[-1] - sends[0])


def _sessions_to_confirm(record: Record, qps: float) -> int | None:
    """Return how many sessions make a full load at this rate, if the probe had fewer."""
    lengths = sessions_of(measured(record)).seconds
    needed = math.ceil(qps * SESSION_LENGTHS * np.nanmean(lengths)) if np.isfinite(lengths).any() else 0
    return needed if needed > len(lengths) else None


class LoadUnit(NamedTuple):
    """What a search varies."""

    key: str
    """As in `capacity_KEY`, `max_KEY` and each probe's entry."""
    words: str
    is_whole: bool


RATE = LoadUnit("qps", "requests/s", is_whole=False)
SESSIONS = LoadUnit("sessions", "sessions at once", is_whole=True)


def _next_load(held: float, broke: float, limit: float, unit: LoadUnit) -> float:
    if math.isinf(broke):
        return min(2 * held, limit)
    load = math.sqrt(held * broke) if held else broke / 2
    return min(round(load), int(broke) - 1) if unit.is_whole else load


class _Judgement(NamedTuple):
    holds: bool
    outcome: dict[str, Any]
    """What is stored of the probe."""
    problem: Remark | None
    """Set if the probe says nothing of the server."""


def _judge(record: Record, unit: LoadUnit, attainment: float) -> _Judgement:
    requests, lag = measured(record), client_lag(record)
    attained = float(meets_slo(requests, record).mean()) if len(requests) else 0.0
    # In a closed loop no queue can grow, since a session waits for its reply.
    grows = unit is RATE and queue_grows(requests)
    outcome = {"attainment": attained, "queue_grows": grows, "client_behind": bool(lag)}
    if lag:
        text = f"The search ended at the client's limit, not the server's. {lag.text}"
        return _Judgement(False, outcome, Remark.of(CLIENT_LIMITED, text))
    return _Judgement(attained >= attainment and not grows, outcome, None)


def search_capacity(
    probe: Callable[[Any], Record],
    unit: LoadUnit,
    *,
    start: float,
    limit: float,
    attainment: float,
    precision: float,
    resend: Callable[[int, float], Record] | None = None,
) -> Record:
    """Return the record of the highest load at which the share `attainment` of requests met the SLO.

    `resend` takes a number of sessions and their rate. It repeats a probe that held, but was too short.
    """
    held: float = 0
    broke, load = math.inf, min(start, limit)
    probes: list[dict[str, Any]] = []
    best: Record | None = None
    problems: list[Remark] = []
    while True:
        record = probe(load)
        if resend and record.requests is not None and _judge(record, unit, attainment).holds:
            count = _sessions_to_confirm(record, load)
            record = resend(count, load) if count else record
        if record.requests is None:  # Nothing could be sent, and its problem says why.
            return record
        holds, outcome, problem = _judge(record, unit, attainment)
        probes.append({unit.key: load} | outcome)
        if holds:
            held, best = load, record
        else:
            broke = load
            problems = [problem.model_copy(update={"details": {unit.key: load}})] if problem else []
        if held == limit or broke <= held * (1 + precision):
            break
        next_load = _next_load(held, broke, limit, unit)
        if not held and (not next_load or len(probes) > MAX_HALVINGS or not record.requests.ok.any()):
            text = f"No {'rate' if unit is RATE else 'load'} met the SLO, down to {load:g} {unit.words}."
            problems.append(Remark.of("no_capacity", text, **{unit.key: load}))
            break
        if (load := next_load) == held:  # No whole number is left between the two.
            break
    record = best or record
    record.info.problems += problems
    record.info.measured |= {f"capacity_{unit.key}": held, "probes": probes}
    if held == limit:
        text = f"The SLO still held at max_{unit.key}, {held:g}: the capacity is higher."
        record.info.notes.append(Remark.of("capacity_above_limit", text, **{f"max_{unit.key}": held}))
    return record
