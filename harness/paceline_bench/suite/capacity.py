"""Searches for the highest rate at which a server meets an SLO: doubling, then bisection."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline_bench.results.metrics import meets_slo
from paceline_bench.results.records import Record, Requests
from paceline_bench.results.remarks import CLIENT_LIMITED, Remark
from paceline_bench.results.validity import client_lag

MAX_HALVINGS = 4
MAX_WAIT_GROWTH = 0.03
"""A queue counts as growing if the wait rises by more than this many seconds in each second."""


def queue_grows(requests: Requests) -> bool:
    """Return whether waits climbed throughout a probe, which can end before they break the SLO."""
    waited = np.where(np.isnan(requests.first), requests.e2el, requests.ttft)[requests.ok]
    if len(waited) < 8:
        return False
    waits, sends = (
        [float(np.median(quarter)) for quarter in np.array_split(column, 4)]
        for column in (waited, requests.sent[requests.ok])
    )
    return waits == sorted(waits) and waits[-1] - waits[0] > MAX_WAIT_GROWTH * (sends[-1] - sends[0])


def search_capacity(
    probe: Callable[[float], Record], *, start_qps: float, max_qps: float, attainment: float, precision: float
) -> Record:
    """Return the record of the highest rate at which the share `attainment` of requests met the SLO."""
    held, broke, qps = 0.0, math.inf, min(start_qps, max_qps)
    probes: list[dict[str, Any]] = []
    best: Record | None = None
    problems: list[Remark] = []
    while True:
        record = probe(qps)
        assert record.requests is not None
        share = float(meets_slo(record.requests, record).mean())
        lag, grows = client_lag(record), queue_grows(record.requests)
        probes.append({"qps": qps, "attainment": share, "queue_grows": grows, "client_behind": bool(lag)})
        if share >= attainment and not grows and not lag:
            held, best = qps, record
        else:
            broke = qps
            problems = []
            if lag:
                text = f"The search ended at the client's limit, not the server's. {lag.text}"
                problems.append(Remark.of(CLIENT_LIMITED, text, qps=qps))
        if held == max_qps or broke <= held * (1 + precision):
            break
        if not held and (len(probes) > MAX_HALVINGS or not record.requests.ok.any()):
            problems.append(
                Remark.of("no_capacity", f"No rate met the SLO, down to {qps:g} requests/s.", qps=qps)
            )
            break
        if not held:
            qps /= 2
        elif math.isinf(broke):
            qps = min(2 * held, max_qps)
        else:
            qps = math.sqrt(held * broke)
    record = best or record
    record.info.problems += problems
    record.info.measured |= {"capacity_qps": held, "probes": probes}
    if held == max_qps:
        text = f"The SLO still held at max_qps, {held:g}: the capacity is higher."
        record.info.notes.append(Remark.of("capacity_above_limit", text, max_qps=held))
    return record
