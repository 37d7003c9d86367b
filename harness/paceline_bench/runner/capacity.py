"""Searches for the highest rate at which a server meets an SLO: doubling, then bisection."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline_bench.results.metrics import meets_slo
from paceline_bench.results.records import Record, Requests
from paceline_bench.results.verdicts import client_lag
from paceline_bench.suite.schema import CapacityTest

MOST_HALVINGS = 4
GROWING = 0.03
"""Seconds of further waiting for each second of the probe."""


def queue_grows(requests: Requests) -> bool:
    """A short probe above capacity can end before its queue breaks the SLO, but its waits climb."""
    waited = np.where(np.isnan(requests.first), requests.e2el, requests.ttft)[requests.ok]
    if len(waited) < 8:
        return False
    waits, sends = (
        [float(np.median(quarter)) for quarter in np.array_split(column, 4)]
        for column in (waited, requests.sent[requests.ok])
    )
    return waits == sorted(waits) and waits[-1] - waits[0] > GROWING * (sends[-1] - sends[0])


def search_capacity(test: CapacityTest, probe: Callable[[float], Record]) -> Record:
    """Returns the record of the highest rate that held."""
    held, broke, qps = 0.0, math.inf, min(test.start_qps, test.max_qps)
    probes: list[dict[str, Any]] = []
    best, problems = None, []
    while True:
        record = probe(qps)
        assert record.requests is not None
        share = float(meets_slo(record.requests, record.info.cell.slo).mean())
        lag, grows = client_lag(record), queue_grows(record.requests)
        probes.append({"qps": qps, "attainment": share, "queue_grows": grows, "client_behind": bool(lag)})
        if share >= test.attainment and not grows and not lag:
            held, best = qps, record
        else:
            broke = qps
            problems = [f"The search ended at the client's limit, not the server's. {lag}"] if lag else []
        if held == test.max_qps or broke <= held * (1 + test.precision):
            break
        if not held and (len(probes) > MOST_HALVINGS or not record.requests.ok.any()):
            problems.append(f"No rate met the SLO, down to {qps:g} requests/s.")
            break
        if not held:
            qps /= 2
        elif math.isinf(broke):
            qps = min(2 * held, test.max_qps)
        else:
            qps = math.sqrt(held * broke)
    record = best or record
    record.info.problems += problems
    record.info.measured |= {"capacity_qps": held, "probes": probes}
    if held == test.max_qps:
        record.info.notes.append(f"The SLO still held at max_qps, {held:g}: the capacity is higher.")
    return record
