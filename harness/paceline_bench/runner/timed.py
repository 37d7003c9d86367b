"""Generates the load of a timed test: its warm-up, its arrival times and its timed requests."""

import math
from dataclasses import dataclass, field, replace

from paceline_bench.engines.monitor import Monitor
from paceline_bench.results.records import PassInfo, Record
from paceline_bench.results.remarks import Remark
from paceline_bench.results.validity import client_lag
from paceline_bench.runner.provenance import usable_cores
from paceline_bench.runner.recording import make_record
from paceline_bench.runner.sender import Sender, seeded_rng
from paceline_bench.suite.workload import TRACES
from paceline_bench.workloads.arrivals import arrival_times
from paceline_bench.workloads.request import Request

WARMUP_TOKENS = 8
BUSY_CLIENT = 0.5
"""A client that fell behind on less of a core than this was starved, and more processes would not help."""


@dataclass
class SenderLoad:
    """The `LoadGenerator` for one pass: it sends through `sender`, and makes its records from `info`."""

    sender: Sender
    info: PassInfo
    warm_up_notes: list[Remark] = field(default_factory=list)

    def warm_up(self, batch_size: int | None = None) -> None:
        """Send untimed requests. They have prompts of their own, so that they fill no cache."""
        test = self.sender.test
        workload = test.workload.model_copy(update={"fresh": True, "adapter_assignment": "round-robin"})
        if batch_size:
            rounds, count = test.warmup, batch_size
        else:
            rounds = min(1, test.warmup)
            count = 1 if workload.dataset in TRACES else max(test.warmup, len(workload.adapter_names))
        for number in range(rounds):
            drawn = self.sender.requests(count, "warm-up", number, workload=workload)
            requests = [replace(request, at_s=0) for request in drawn if not request.follows]
            self._send_untimed(requests if batch_size else _with_short_outputs(requests))

    def send(self, num_requests: int | None, qps: float | None, spread: int = 1) -> Record:
        """Time one stream of requests. If the client ran out of CPU, try again with twice the processes."""
        sender = self.sender
        requests = sender.requests(num_requests, qps, spread)
        if qps is not None:
            self._schedule(requests, qps)
        self._fill_prefix_cache(requests)
        monitor = Monitor(sender.running)
        sent = sender.send(requests, monitor, spread)
        record = make_record(self.info, sender, [sent], monitor)
        record.info.notes += self.warm_up_notes
        processes, busiest = len(sent.costs), max(cost.cpu_share for cost in sent.costs)
        max_processes = min(usable_cores(), sender.test.max_concurrency or len(requests))
        may_grow = not sender.test.client_processes and 2 * processes <= max_processes
        if may_grow and busiest > BUSY_CLIENT and client_lag(record):
            text = f"The pass was sent again, with new prompts: {processes} client processes were too few."
            notes = [*self.info.notes, Remark.of("pass_sent_again", text, processes=processes)]
            again = replace(self, info=self.info.model_copy(update={"notes": notes}))
            return again.send(num_requests, qps, 2 * spread)
        return record

    def send_batches(self, batch_size: int, iterations: int) -> Record:
        def batch(number: int) -> list[Request]:
            return self._schedule(self.sender.requests(batch_size, "batch", number), math.inf)

        self._fill_prefix_cache(batch(0))
        monitor = Monitor(self.sender.running)
        sent = [self.sender.send(batch(number), monitor) for number in range(iterations)]
        record = make_record(self.info, self.sender, sent, monitor)
        record.info.notes += self.warm_up_notes
        return record

    def _schedule(self, requests: list[Request], qps: float) -> list[Request]:
        """Set the arrival time of each conversation's first request."""
        first_turns = [request for request in requests if not request.follows]
        random = seeded_rng(self.sender.seed, "arrivals")
        times = arrival_times(len(first_turns), qps, random, *self.sender.test.arrival_shape())
        for request, at_s in zip(first_turns, times.tolist(), strict=True):
            request.at_s = at_s
        return requests

    def _fill_prefix_cache(self, requests: list[Request]) -> None:
        """`fresh: false` asks for a warm prefix cache, so its prompts are sent once before they are timed."""
        if not self.sender.test.workload.fresh:
            self._send_untimed(_with_short_outputs(requests))

    def _send_untimed(self, requests: list[Request]) -> None:
        for outcome in self.sender.send(requests).outcomes:
            if outcome.reply.failure and not self.warm_up_notes:
                cause, message = outcome.reply.failure
                text = f"A warm-up request failed ({cause}): {message}"
                self.warm_up_notes.append(Remark.of("warm_up_failed", text, cause=cause))


def run_pass(sender: Sender, info: PassInfo) -> Record:
    """Time one pass, with no warm-up."""
    return sender.test.measure(SenderLoad(sender, info))


def _with_short_outputs(requests: list[Request]) -> list[Request]:
    return [replace(request, output_len=min(request.output_len, WARMUP_TOKENS)) for request in requests]
