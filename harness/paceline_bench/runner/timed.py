"""The four timed tests: serving, throughput, latency and capacity."""

import math
from dataclasses import replace
from typing import cast

from paceline_bench.engines.monitor import Monitor
from paceline_bench.results.records import PassInfo, Record
from paceline_bench.results.verdicts import client_lag
from paceline_bench.runner.capacity import search_capacity
from paceline_bench.runner.provenance import usable_cores
from paceline_bench.runner.recording import make_record
from paceline_bench.runner.sender import Sender, generator
from paceline_bench.suite.fields import MAX_TOKENS
from paceline_bench.suite.schema import CapacityTest, LatencyTest, ServingTest
from paceline_bench.suite.workload import TRACES
from paceline_bench.workloads.arrivals import arrival_times
from paceline_bench.workloads.request import Request

WARMUP_TOKENS = 8
FEWEST_PROBE_REQUESTS = 16
BUSY = 0.5
"""A client that fell behind on less of a core than this was starved, and more processes would not help."""


def warm_up(sender: Sender) -> list[str]:
    """Untimed requests with prompts of their own. Returns notes."""
    test, failures = sender.test, []
    workload = test.workload.model_copy(update={"fresh": True, "adapter_assignment": "round-robin"})
    batch_size = getattr(test, "batch_size", None)
    for number in range(test.warmup if batch_size else min(1, test.warmup)):
        count = batch_size or (
            1 if workload.dataset in TRACES else max(test.warmup, len(workload.adapter_names))
        )
        drawn = sender.requests(count, "warm-up", number, workload=workload)
        longest = MAX_TOKENS if batch_size else WARMUP_TOKENS
        requests = [replace(r, at_s=0, output_len=min(r.output_len, longest)) for r in drawn if not r.follows]
        sent = sender.send(requests)
        failures += [outcome.reply.failure for outcome in sent.outcomes if outcome.reply.failure]
    return [f"A warm-up request failed ({cause}): {message}" for cause, message in failures[:1]]


def run_pass(sender: Sender, info: PassInfo) -> Record:
    test = sender.test
    if isinstance(test, LatencyTest):
        monitor, size = Monitor(sender.running), cast(int, test.batch_size)
        batches = [
            sender.send(_schedule(sender, sender.requests(size, "batch", number), math.inf), monitor)
            for number in range(test.iterations)
        ]
        return make_record(info, sender, batches, monitor)
    if isinstance(test, CapacityTest):

        def probe(qps: float) -> Record:
            return _open_loop(sender, info, max(FEWEST_PROBE_REQUESTS, math.ceil(qps * test.probe_s)), qps)

        return search_capacity(test, probe)
    qps: float | None = math.inf
    if isinstance(test, ServingTest):
        qps = None if test.qps == "trace" else float(cast(float, test.qps))
    return _open_loop(sender, info, test.workload.num_prompts, qps)


def _schedule(sender: Sender, requests: list[Request], qps: float) -> list[Request]:
    openers = [request for request in requests if not request.follows]
    burstiness, ramp = float(getattr(sender.test, "burstiness", 1)), getattr(sender.test, "ramp", None)
    times = arrival_times(len(openers), qps, generator(sender.seed, "arrivals"), burstiness, ramp)
    for request, at_s in zip(openers, times.tolist(), strict=True):
        request.at_s = at_s
    return requests


def _open_loop(
    sender: Sender, info: PassInfo, count: int | None, qps: float | None, spread: int = 1
) -> Record:
    """With no `qps`, a trace keeps its own times. A client that ran out of CPU tries again with more."""
    requests = sender.requests(count, qps, spread)
    if qps is not None:
        _schedule(sender, requests, qps)
    monitor = Monitor(sender.running)
    sent = sender.send(requests, monitor, spread)
    record = make_record(info, sender, [sent], monitor)
    processes, busiest = len(sent.costs), max(cost.cpu_share for cost in sent.costs)
    room = min(usable_cores(), sender.concurrency or len(requests))
    if not sender.test.client_processes and 2 * processes <= room and busiest > BUSY and client_lag(record):
        note = f"The pass was sent again, with new prompts: {processes} client processes were too few."
        info = info.model_copy(update={"notes": [*info.notes, note]})
        return _open_loop(sender, info, count, qps, 2 * spread)
    return record
