"""Samples a server's queue and its use of the KV cache while a pass is timed."""

import math
import threading
import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from paceline_bench.engines.counters import read_series
from paceline_bench.engines.server import Server
from paceline_bench.errors import NO_SUCH_ROUTE, ServerError
from paceline_bench.results.records import Timeline

FIRST_SAMPLE_S = 0.25
MAX_SAMPLES = 2000
"""When a pass has this many, every other one is dropped and the interval doubles."""


class Gauges(NamedTuple):
    """One reading. What the server does not report is None."""

    running: float | None
    waiting: float | None
    kv_cache_usage: float | None

    @classmethod
    def of_replicas(cls, running: list[float], waiting: list[float], usage: list[float]) -> "Gauges":
        """Sum the requests of a server's replicas, and average their caches' use."""
        running, waiting, usage = (list(filter(math.isfinite, each)) for each in (running, waiting, usage))
        return cls(
            sum(running) if running else None,
            sum(waiting) if waiting else None,
            fmean(usage) if usage else None,
        )


def gauges_from_metrics(prefix: str) -> Callable[[Server], Gauges]:
    """Return a `Kind.read_gauges` for a /metrics page with vLLM's names under this prefix."""
    running, waiting, *usage = (
        f"{prefix}:{name}"
        for name in (
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "gpu_cache_usage_perc",
        )
    )

    def read(server: Server) -> Gauges:
        series = read_series(server, [running, waiting, *usage])
        return Gauges.of_replicas(series[running], series[waiting], series[usage[0]] or series[usage[1]])

    return read


class GaugeSampler:
    """Fills a `Timeline` from a thread. Several timed stretches lie end to end on its time axis."""

    def __init__(self, read: Callable[[], Gauges], interval_s: float) -> None:
        self.read, self.interval_s = read, interval_s
        self.samples: list[tuple[float, Gauges]] = []
        self.earlier_s = 0.0

    def start(self) -> None:
        self.origin, self.stopped = time.monotonic() - self.earlier_s, threading.Event()
        threading.Thread(target=self._sample_until, args=[self.stopped], daemon=True).start()

    def stop(self) -> None:
        self.stopped.set()
        self.earlier_s = time.monotonic() - self.origin

    def _sample_until(self, stopped: threading.Event) -> None:
        pause = min(FIRST_SAMPLE_S, self.interval_s)
        while not stopped.wait(pause):
            pause = self.interval_s
            try:
                gauges = self.read()
            except ServerError as error:
                if error.status in NO_SUCH_ROUTE:
                    return
                continue  # A busy server may miss a sample.
            except (AttributeError, LookupError, TypeError, ValueError):  # It answers in another shape.
                return
            if stopped.is_set() or gauges == (None, None, None):
                return
            self.samples.append((round(time.monotonic() - self.origin, 3), gauges))
            if len(self.samples) == MAX_SAMPLES:
                self.samples, self.interval_s = self.samples[::2], 2 * self.interval_s

    def timeline(self) -> Timeline | None:
        if not (samples := list(self.samples)):
            return None
        columns = {name: [getattr(gauges, name) for _, gauges in samples] for name in Gauges._fields}
        return Timeline(time_s=[at for at, _ in samples], **columns)
