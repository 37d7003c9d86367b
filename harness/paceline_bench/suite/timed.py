"""The timed tests: serving, throughput, latency and capacity."""

import math
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from paceline_bench.results.records import GENERATING, Record, Window
from paceline_bench.suite.base import Load, LoadGenerator
from paceline_bench.suite.capacity import RATE, SESSIONS, search_capacity
from paceline_bench.suite.fields import Count, Positive, Rate, Seconds, Several, as_list
from paceline_bench.suite.timed_base import Injection, Ramp, Slo, TimedTest
from paceline_bench.suite.workload import TRACES

MIN_PROBE_REQUESTS = 16
SETTLING_SHARE = 0.2
"""How much of a pass of fixed duration lies before its steady window, by default."""


class ServingTest(TimedTest):
    """Requests that arrive at a rate, in a closed loop, or as a trace recorded them."""

    type: Literal["serving"]
    qps: Rate | Several[Rate] | Literal["trace"] = "inf"
    """Sessions that begin in a second. For a trace the default is `trace`: its own times."""
    concurrency: Count | Several[Count | None] | None = None
    """The most sessions at once, where a single request is a session. By default there is no cap."""
    burstiness: Rate = 1.0
    """Gamma shape of the gaps: 1 is Poisson, less is burstier, "inf" is evenly spaced."""
    ramp: Ramp | None = None
    """A rate that changes, in place of `qps`."""
    duration_s: Seconds | None = None
    """Keeps up the load for this long, whatever `num_prompts` says, and reports on its steady window."""
    settle_s: NonNegativeFloat | None = None
    """When the steady window begins. By default, after a fifth of `duration_s`."""
    inject: Injection | None = None
    """One more request in mid-run, outside any cap on `concurrency`."""

    @field_validator("qps", mode="before")
    @classmethod
    def _trace_stands_alone(cls, qps: Any) -> Any:
        if isinstance(qps, list) and "trace" in qps:
            raise ValueError(
                '"trace" cannot stand in a list of rates; write one test for it, and one for the rates'
            )
        return qps

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.ramp and self.qps != "inf":
            raise ValueError("ramp and qps exclude each other")
        if self.workload.dataset in TRACES and not self.ramp and "qps" not in self.model_fields_set:
            self.qps = "trace"
        if self.qps == "trace" and self.workload.dataset not in TRACES:
            raise ValueError(f'qps "trace" needs a dataset with times: {", ".join(TRACES)}')
        if self.qps == "trace" and self.burstiness != 1:
            raise ValueError("burstiness needs a rate in qps: a trace has gaps of its own")
        if self.qps != "trace" and self.workload.speedup not in (None, 1):
            raise ValueError('speedup needs qps "trace": a rate replaces the times that it would change')
        return self

    @model_validator(mode="after")
    def _can_be_steady(self) -> Self:
        if self.inject and self.endpoint not in GENERATING:
            raise ValueError("inject needs an endpoint that generates text")
        if not (window := self.window):
            if self.settle_s is not None:
                raise ValueError("settle_s needs duration_s")
            return self
        if self.ramp or self.qps == "trace":
            raise ValueError("duration_s needs a steady load: a rate in qps, or a concurrency")
        if "inf" in as_list(self.qps) and None in as_list(self.concurrency):
            raise ValueError("duration_s needs a rate in qps, or a concurrency")
        if not self.workload.fresh:
            raise ValueError("duration_s needs fresh prompts, since it sends as many as the server takes")
        if window.from_s >= window.to_s:
            raise ValueError("settle_s must be less than duration_s")
        if self.inject and not window.from_s <= self.inject.at_s < window.to_s:
            raise ValueError(f"inject's at_s must lie in the steady window, from {window.from_s:g} s")
        return self

    @property
    def window(self) -> Window | None:
        if self.duration_s is None:
            return None
        settle_s = SETTLING_SHARE * self.duration_s if self.settle_s is None else self.settle_s
        return Window(settle_s, self.duration_s)

    @property
    def injection(self) -> Injection | None:
        return self.inject

    @property
    def max_concurrency(self) -> int | None:
        return cast(int | None, self.concurrency)

    def load(self) -> Load:
        if not self.duration_s:
            return super().load()
        cap = self.max_concurrency
        count = cap if self.qps == "inf" else self._arrivals()
        connections = cap and cap // (self.client_processes or 1)
        return super().load()._replace(num_requests=count, connections=connections)

    def _arrivals(self) -> int:
        """Return how many sessions begin within `duration_s`."""
        return max(1, round(cast(float, self.qps) * cast(float, self.duration_s)))

    def load_axes(self) -> dict[str, Any]:
        rate = {} if self.ramp or self.qps == "trace" else {"qps": self.qps}
        return rate | {"concurrency": self.concurrency}

    def default_headline(self) -> list[str]:
        saturates = self.qps == "inf" and not self.ramp and self.concurrency != 1
        if saturates:
            return super().default_headline()
        return ["median_ttft_ms", "median_tpot_ms"] if self.endpoint in GENERATING else ["median_e2el_ms"]

    def arrival_shape(self) -> tuple[float, Ramp | None]:
        return float(self.burstiness), self.ramp

    def measure(self, load: LoadGenerator) -> Record:
        qps = None if self.qps == "trace" else float(cast(float, self.qps))
        if not (window := self.window):
            return load.send(self.workload.num_prompts, qps)
        if self.qps == "inf":
            return load.keep_busy(cast(int, self.concurrency), window)
        return load.send(self._arrivals(), qps, window)


class ThroughputTest(TimedTest):
    """Sends every request at once."""

    type: Literal["throughput"]

    def measure(self, load: LoadGenerator) -> Record:
        return load.send(self.workload.num_prompts, math.inf)


class LatencyTest(TimedTest):
    """Sends one batch at a time, and times each as a whole."""

    type: Literal["latency"]
    batch_size: Count | Several[Count] = 8
    """Requests in a batch."""
    iterations: Annotated[int, Field(ge=1, le=10_000)] = 10
    """Batches to time."""

    sends_batches: ClassVar[bool] = True

    def load_axes(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def default_headline(self) -> list[str]:
        return ["avg_latency"]

    def load(self) -> Load:
        return super().load()._replace(num_requests=cast(int, self.batch_size))

    def warm_up(self, load: LoadGenerator) -> None:
        load.warm_up(cast(int, self.batch_size))

    def measure(self, load: LoadGenerator) -> Record:
        return load.send_batches(cast(int, self.batch_size), self.iterations)


class CapacityTest(TimedTest):
    """Searches for the highest rate, or the most sessions at once, at which the SLO is met."""

    type: Literal["capacity"]
    slo: Slo
    """The limits that a load must meet."""
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet the SLO."""
    unit: Literal["qps", "sessions"] = "qps"
    """What is raised: the rate of arrivals, or the number of sessions in a closed loop."""
    start_qps: Positive = 1
    """The first rate to try."""
    max_qps: Positive = 10_000
    """The highest rate to try."""
    start_sessions: Count = 1
    """The first number of sessions to try."""
    max_sessions: Count = 4096
    """The most sessions to try."""
    probe_s: Annotated[float, Field(gt=0, le=3600)] = 20
    """How long each load is tried."""
    precision: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    """The search ends when a load that held and one that did not are within this share of each other."""
    burstiness: Rate = 1.0
    """As in a `serving` test."""

    may_overload: ClassVar[bool] = True

    @model_validator(mode="after")
    def _keys_fit_unit(self) -> Self:
        by_sessions = self.unit == "sessions"
        for key in (
            ("start_qps", "max_qps", "burstiness") if by_sessions else ("start_sessions", "max_sessions")
        ):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f'{key} needs "unit": "{"qps" if by_sessions else "sessions"}"')
        if by_sessions and not self.workload.fresh:
            raise ValueError("a capacity in sessions needs fresh prompts")
        return self

    def default_headline(self) -> list[str]:
        return [f"capacity_{self.unit}"]

    def arrival_shape(self) -> tuple[float, Ramp | None]:
        return float(self.burstiness), None

    def measure(self, load: LoadGenerator) -> Record:
        def at_rate(qps: float) -> Record:
            return load.send(max(MIN_PROBE_REQUESTS, math.ceil(qps * self.probe_s)), qps)

        def with_sessions(count: int) -> Record:
            return load.keep_busy(count, Window(SETTLING_SHARE * self.probe_s, self.probe_s))

        search = partial(search_capacity, attainment=self.attainment, precision=self.precision)
        if self.unit == "sessions":
            return search(with_sessions, SESSIONS, start=self.start_sessions, limit=self.max_sessions)
        resend = load.send if self.workload.has_sessions else None
        return search(at_rate, RATE, start=self.start_qps, limit=self.max_qps, resend=resend)
