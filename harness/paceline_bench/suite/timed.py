"""The timed tests: serving, throughput, latency and capacity."""

import math
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from paceline_bench.results.records import CHAT_ENDPOINTS, GENERATING, Record, Window
from paceline_bench.suite.base import BaseTest, Load, LoadGenerator, PassRunner
from paceline_bench.suite.capacity import RATE, SESSIONS, search_capacity
from paceline_bench.suite.fields import Count, Name, Positive, Rate, Seconds, Several, Strict, Tokens, as_list
from paceline_bench.suite.workload import DATASETS, RECORDED_SESSIONS, SWEPT_LENGTHS, TRACES, Workload

Endpoint = Literal["completions", "chat", "responses", "messages", "embeddings", "rerank", "transcriptions"]
MIN_PROBE_REQUESTS = 16
SETTLING_SHARE = 0.2
"""How much of a pass of fixed duration lies before its steady window, by default."""
MAX_CHOICES = 1024
SET_BY_THE_HARNESS = {"model", "prompt", "messages", "input", "stream", "max_tokens", "max_output_tokens"}


class Slo(Strict):
    """Limits on each request's latencies. TTFT and E2EL include any wait in the client."""

    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    itl_ms: Positive | None = None
    """A limit on the longest gap between two of a reply's chunks."""
    e2el_ms: Positive | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.ttft_ms or self.tpot_ms or self.itl_ms or self.e2el_ms):
            raise ValueError("needs a limit: ttft_ms, tpot_ms, itl_ms or e2el_ms")
        return self


class Ramp(Strict):
    start_qps: Positive
    end_qps: Positive
    shape: Literal["linear", "exponential"] = "linear"


class Injection(Strict):
    """One more request, of random words, that arrives while the test's own are being answered."""

    at_s: Seconds
    input_len: Tokens
    output_len: Tokens = 1


class TimedTest(BaseTest):
    """A test that sends a workload through the load client, and times the replies."""

    workload: Workload = Field(default_factory=Workload)
    endpoint: Endpoint = "completions"
    """For `conversations` the default is "chat"."""
    sampling: dict[str, Any] = {}
    """Fields for each request's body, such as `temperature` (0 by default) and `top_p`; null drops one."""
    slo: Slo | None = None
    timeout_s: Seconds = 600
    """The time limit for one request."""
    warmup: Annotated[int, Field(ge=0, le=10_000)] = 2
    """How many short untimed requests follow each start of a server; for `latency`, whole batches."""
    headline: Several[str] | None = None
    """The metrics that ratios and regression verdicts rest on."""
    client_processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many processes send the load. By default, as many as it needs."""
    sample_server_s: Annotated[float, Field(ge=0.01, le=3600)] | None = 1
    """How often the server is asked for its queue and its cache use while it is timed; null for never."""
    seed: NonNegativeInt | None = None
    """Replaces the suite's `seed` for this test."""
    tokenizer: Name | None = None
    """Replaces the suite's `tokenizer` for this test."""

    sends_batches: ClassVar[bool] = False

    @model_validator(mode="after")
    def _endpoint_fits_workload(self) -> Self:
        if self.workload.dataset == "conversations" and "endpoint" not in self.model_fields_set:
            self.endpoint = "chat"
        workload, endpoint = self.workload, self.endpoint
        if workload.dataset in RECORDED_SESSIONS and endpoint not in GENERATING:
            raise ValueError(f"dataset {workload.dataset} needs an endpoint that generates text")
        if (workload.dataset == "audio") != (endpoint == "transcriptions"):
            raise ValueError('dataset "audio" and endpoint "transcriptions" go together')
        if workload.images and endpoint not in CHAT_ENDPOINTS:
            raise ValueError('images need endpoint "chat", "responses" or "messages"')
        if workload.documents > 1 and endpoint not in ("embeddings", "rerank"):
            raise ValueError('documents need endpoint "embeddings" or "rerank"')
        for name in ("request_goodput", "slo_attainment"):
            if name in (self.headline or ()) and not self.slo:
                raise ValueError(f"headline {name} needs an slo")
        return self

    @model_validator(mode="after")
    def _sampling_can_be_sent(self) -> Self:
        if taken := SET_BY_THE_HARNESS & set(self.sampling):
            raise ValueError(f"sampling cannot set {', '.join(sorted(taken))}")
        if type(self.num_choices) is not int or not 1 <= self.num_choices <= MAX_CHOICES:
            raise ValueError(f"sampling's n must be a whole number from 1 to {MAX_CHOICES}")
        if self.num_choices > 1:
            if self.endpoint not in ("completions", "chat"):
                raise ValueError('sampling\'s n needs endpoint "completions" or "chat"')
            if self.workload.json_schema is not None:
                raise ValueError("sampling's n and json_schema exclude each other")
            if self.sampling.get("temperature", 0) == 0:
                raise ValueError("sampling's n needs a temperature above 0, or its choices would be equal")
        return self

    @property
    def num_choices(self) -> int:
        return 1 if self.sampling.get("n") is None else self.sampling["n"]

    @property
    def injection(self) -> Injection | None:
        return None

    @property
    def max_concurrency(self) -> int | None:
        return None

    def load_axes(self) -> dict[str, Any]:
        """Return the axes that are fields of the test itself. The others are its workload's lengths."""
        return {}

    def axes(self) -> dict[str, Any]:
        lengths = {key: value for key in SWEPT_LENGTHS if (value := vars(self.workload)[key])}
        return self.load_axes() | lengths

    def naming_axes(self) -> list[str]:
        return [
            key
            for key, value in self.axes().items()
            if key in ("qps", "concurrency") or isinstance(value, list)
        ]

    def at(self, point: dict[str, Any], may_stop_early: bool) -> Self:
        settings = {key: value for key, value in point.items() if key in SWEPT_LENGTHS}
        if self.workload.counting is None and "counting" in DATASETS[self.workload.dataset]:
            # These APIs have no `ignore_eos`, and only some servers add it.
            may_stop_early |= self.endpoint in ("responses", "messages")
            settings["counting"] = may_stop_early and self.workload.forces_length
        workload = self.workload.model_copy(update=settings)
        return self.model_copy(update={"workload": workload} | {key: point[key] for key in self.load_axes()})

    def headline_metrics(self) -> list[str]:
        return self.headline or self.default_headline()

    def default_headline(self) -> list[str]:
        return ["output_throughput" if self.endpoint in GENERATING else "request_throughput"]

    def slo_limits(self) -> dict[str, float]:
        return self.slo.model_dump(exclude_none=True) if self.slo else {}

    def row_endpoint(self) -> str:
        return self.endpoint

    def input_files(self) -> list[Path]:
        return [self.workload.path] if self.workload.path else []

    def load(self) -> Load:
        count, cap = self.workload.num_prompts, self.max_concurrency
        connections = min(cap, count or cap) // (self.client_processes or 1) if cap else None
        return Load(
            workload=self.workload,
            num_requests=count,
            connections=connections,
            sampling=self.sampling,
            seed=self.seed,
            tokenizer=self.tokenizer,
        )

    def arrival_shape(self) -> tuple[float, Ramp | None]:
        """Return the burstiness of the arrivals, and their ramp if they have one."""
        return 1.0, None

    def run(self, runner: PassRunner) -> Record:
        return runner.time_load(self)

    def warm_up(self, load: LoadGenerator) -> None:
        load.warm_up()

    @abstractmethod
    def measure(self, load: LoadGenerator) -> Record:
        """Send the timed requests of one pass."""


class ServingTest(TimedTest):
    """Requests that arrive at a rate, in a closed loop, or as a trace recorded them."""

    type: Literal["serving"]
    qps: Rate | Several[Rate] | Literal["trace"] = "inf"
    """For a trace the default is "trace": its own times. It counts the sessions that begin."""
    concurrency: Count | Several[Count | None] | None = None
    """The most sessions at once, where a single request is a session."""
    burstiness: Rate = 1.0
    """Gamma shape of the gaps: 1 is Poisson, less is burstier, "inf" is evenly spaced."""
    ramp: Ramp | None = None
    duration_s: Seconds | None = None
    """Keeps up the load for this long, whatever `num_prompts` says, and reports on its steady window."""
    settle_s: NonNegativeFloat | None = None
    """When the steady window begins. By default, after a fifth of `duration_s`."""
    inject: Injection | None = None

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
    iterations: Annotated[int, Field(ge=1, le=10_000)] = 10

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
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet the SLO."""
    unit: Literal["qps", "sessions"] = "qps"
    """What is raised: the rate of arrivals, or the number of sessions in a closed loop."""
    start_qps: Positive = 1
    max_qps: Positive = 10_000
    start_sessions: Count = 1
    max_sessions: Count = 4096
    probe_s: Annotated[float, Field(gt=0, le=3600)] = 20
    """How long each load is tried."""
    precision: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    """The search ends when a load that held and one that did not are within this share of each other."""
    burstiness: Rate = 1.0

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
        return search(at_rate, RATE, start=self.start_qps, limit=self.max_qps)
