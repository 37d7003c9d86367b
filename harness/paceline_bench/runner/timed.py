"""Generates the load of a timed test: its warm-up, its arrival times and its timed requests."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from paceline_bench.client.driver import Pacing
from paceline_bench.engines.monitor import Monitor
from paceline_bench.errors import BadInput
from paceline_bench.results.records import PassInfo, Record, Window
from paceline_bench.results.remarks import Remark
from paceline_bench.results.session_metrics import sessions_of
from paceline_bench.results.validity import client_lag
from paceline_bench.runner.provenance import usable_cores
from paceline_bench.runner.recording import make_record
from paceline_bench.runner.sender import Sender, seeded_rng
from paceline_bench.suite.workload import RECORDED_SESSIONS, TRACES, Workload
from paceline_bench.workloads.arrivals import arrival_times
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.sessions import context_needed, sessions_text, split_sessions

WARMUP_TOKENS = 8
BUSY_CLIENT = 0.5
"""A client that fell behind on less of a core than this was starved, and more processes would not help."""
SPARE_SESSIONS = 1.5
"""A closed loop of fixed duration gets at least this many times the sessions that it is expected to use."""
MAX_DOUBLINGS = 6
"""How far one try may raise that number. A server is faster in a short try than under the full load."""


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
        num_adapters, num_turns = len(workload.adapter_names), 1
        if batch_size:
            count = batch_size
        elif workload.dataset in RECORDED_SESSIONS:  # Later turns take the path of a prefix cache hit.
            count, num_turns = max(1, num_adapters), test.warmup
        else:
            count = 1 if workload.dataset in TRACES else max(test.warmup, num_adapters)
        for number in range(test.warmup if batch_size else min(1, test.warmup)):
            drawn = self.sender.requests(count, "warm-up", number, workload=workload)
            requests = [request for session in split_sessions(drawn) for request in session[:num_turns]]
            requests = [replace(request, at_s=0) for request in requests + self._injected("warm-up")]
            self._send_untimed(requests if batch_size else _with_short_outputs(requests))

    def send(self, num_sessions: int | None, qps: float | None, window: Window | None = None) -> Record:
        pacing = Pacing(self.sender.test.max_concurrency, stop_s=window.to_s if window else math.inf)
        return self._time(num_sessions, qps, pacing, window)[0]

    def keep_busy(self, concurrency: int, window: Window) -> Record:
        """Requests are built ahead, so a short first try finds out how many the server will take."""
        pacing = Pacing(concurrency, stop_s=window.to_s, stagger_s=window.from_s / 2)
        count = 2 * concurrency
        while True:
            try:
                record, ran_out = self._time(count, math.inf, pacing, window)
            except BadInput as error:
                raise BadInput(
                    f"{window.to_s:g} s of this load need about {count:,} sessions, but {error}"
                ) from None
            if not ran_out or record.requests is None or record.info.problems or not record.requests.ok.all():
                return record
            needed = concurrency * window.to_s / np.nanmean(sessions_of(record.requests).seconds)
            # Doubling keeps the count, and so the drawn lengths, the same for engines of like speed.
            count *= 2 ** int(np.clip(np.ceil(np.log2(SPARE_SESSIONS * needed / count)), 1, MAX_DOUBLINGS))

    def _time(
        self, count: int | None, qps: float | None, pacing: Pacing, window: Window | None, spread: int = 1
    ) -> tuple[Record, bool]:
        """Time one stream of sessions. Return its record, and whether a client process sent all that it had.

        If the client ran out of CPU, try again with twice the processes.
        """
        sender, info = self.sender, self.info.model_copy(deep=True)
        label = (qps, spread, pacing.concurrency, count) if window else (qps, spread)
        requests = self._that_fit(sender.requests(count, *label, notes=info.notes), info)
        if not requests:
            return Record(info), False
        if qps is not None:
            self._schedule(requests, qps)
        self._fill_prefix_cache(requests)
        monitor = Monitor(sender.running, sender.test.sample_server_s, window)
        sent = sender.send(requests + self._injected(*label), pacing, monitor, spread)
        record = make_record(info, sender, [sent], monitor)
        record.info.notes += self.warm_up_notes
        processes, busiest = len(sent.costs), max(cost.cpu_share for cost in sent.costs)
        max_processes = min(usable_cores(), pacing.concurrency or len(requests))
        may_grow = not sender.test.client_processes and 2 * processes <= max_processes
        if may_grow and busiest > BUSY_CLIENT and client_lag(record):
            text = f"The pass was sent again, with new prompts: {processes} client processes were too few."
            notes = [*self.info.notes, Remark.of("pass_sent_again", text, processes=processes)]
            again = replace(self, info=self.info.model_copy(update={"notes": notes}))
            return again._time(count, qps, pacing, window, 2 * spread)
        # The processes take the sessions in turn, so these are the last of each.
        last_sessions = np.flatnonzero([not request.follows for request in requests])[-processes:]
        return record, not sent.unneeded[last_sessions].all()

    def send_batches(self, batch_size: int, iterations: int) -> Record:
        sender, info = self.sender, self.info.model_copy(deep=True)

        def batch(number: int) -> list[Request]:
            requests = self._that_fit(sender.requests(batch_size, "batch", number, notes=info.notes), info)
            return self._schedule(requests, math.inf) if requests else []

        if not (first := batch(0)):
            return Record(info)
        self._fill_prefix_cache(first)
        monitor = Monitor(sender.running, sender.test.sample_server_s)
        sent = [sender.send(batch(number), Pacing(), monitor) for number in range(iterations)]
        record = make_record(info, sender, sent, monitor)
        record.info.notes += self.warm_up_notes
        return record

    def _that_fit(self, requests: list[Request], info: PassInfo) -> list[Request]:
        """Leave out whole any recorded session that passes the server's context, and add a problem for it."""
        limit = self.sender.running.server.facts.max_model_len
        if not limit or self.sender.test.workload.dataset not in RECORDED_SESSIONS:
            return requests
        sessions = split_sessions(requests)
        if too_long := [session for session in sessions if context_needed(session) > limit]:
            longest, names = max(map(context_needed, too_long)), [each[0].session_name for each in too_long]
            text = (
                f"{len(too_long)} of {len(sessions)} sessions are too long for the server's context of "
                f"{limit:,} tokens, and were not sent: {sessions_text(names)}. Raise max_model_len to "
                f"{longest}, or leave them out for every engine with the workload's max_context_len."
            )
            details = {"sessions": len(too_long), "limit": limit, "longest": longest}
            info.problems.append(Remark.of("sessions_too_long", text, **details))
        return [request for session in sessions if context_needed(session) <= limit for request in session]

    def _injected(self, *label: object) -> list[Request]:
        if not (injection := self.sender.test.injection):
            return []
        lengths = {"input_len": injection.input_len, "output_len": injection.output_len}
        (request,) = self.sender.requests(1, "injected", *label, workload=Workload.model_validate(lengths))
        return [replace(request, at_s=injection.at_s, injected=True)]

    def _schedule(self, requests: list[Request], qps: float) -> list[Request]:
        """Set the arrival time of each session's first request."""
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
        for outcome in self.sender.send(requests, Pacing(self.sender.test.max_concurrency)).outcomes:
            if outcome.reply.failure and not self.warm_up_notes:
                cause, message = outcome.reply.failure
                text = f"A warm-up request failed ({cause}): {message}"
                self.warm_up_notes.append(Remark.of("warm_up_failed", text, cause=cause))


def run_pass(sender: Sender, info: PassInfo) -> Record:
    """Time one pass, with no warm-up."""
    return sender.test.measure(SenderLoad(sender, info))


def _with_short_outputs(requests: list[Request]) -> list[Request]:
    return [replace(request, output_len=min(request.output_len, WARMUP_TOKENS)) for request in requests]
