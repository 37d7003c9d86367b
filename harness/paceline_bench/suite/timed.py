"""The timed tests: serving, throughput, latency and capacity."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from paceline_bench.results.records import GENERATING, Record
from paceline_bench.suite.base import BaseTest, Load, LoadGenerator, PassRunner
from paceline_bench.suite.capacity import search_capacity
from paceline_bench.suite.fields import Count, Name, Positive, Rate, Seconds, Several, Strict
from paceline_bench.suite.workload import DATASETS, SWEPT_LENGTHS, TRACES, Workload

Endpoint = Literal["completions", "chat", "embeddings", "rerank", "transcriptions"]
MIN_PROBE_REQUESTS = 16


class Slo(Strict):
    """Limits on each request's latencies. TTFT and E2EL include any wait in the client."""

    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    e2el_ms: Positive | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.ttft_ms or self.tpot_ms or self.e2el_ms):
            raise ValueError("needs a limit: ttft_ms, tpot_ms or e2el_ms")
        return self


class Ramp(Strict):
    start_qps: Positive
    end_qps: Positive
    shape: Literal["linear", "exponential"] = "linear"


class TimedTest(BaseTest):
    """A test that sends a workload through the load client, and times the replies."""

    workload: Workload = Field(default_factory=Workload)
    endpoint: Endpoint = "completions"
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
    seed: NonNegativeInt | None = None
    """Replaces the suite's `seed` for this test."""
    tokenizer: Name | None = None
    """Replaces the suite's `tokenizer` for this test."""

    sends_batches: ClassVar[bool] = False

    @model_validator(mode="after")
    def _endpoint_fits_workload(self) -> Self:
        workload, endpoint = self.workload, self.endpoint
        if (workload.dataset == "audio") != (endpoint == "transcriptions"):
            raise ValueError('dataset "audio" and endpoint "transcriptions" go together')
        if workload.images and endpoint != "chat":
            raise ValueError('images need endpoint "chat"')
        if workload.documents > 1 and endpoint not in ("embeddings", "rerank"):
            raise ValueError('documents need endpoint "embeddings" or "rerank"')
        if "request_goodput" in (self.headline or ()) and not self.slo:
            raise ValueError("headline request_goodput needs an slo")
        if taken := {"model", "prompt", "messages", "stream", "max_tokens", "n"} & set(self.sampling):
            raise ValueError(f"sampling cannot set {', '.join(sorted(taken))}")
        return self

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
    """For a trace the default is "trace": its own times."""
    concurrency: Count | Several[Count | None] | None = None
    burstiness: Rate = 1.0
    """Gamma shape of the gaps: 1 is Poisson, less is burstier, "inf" is evenly spaced."""
    ramp: Ramp | None = None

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

    @property
    def max_concurrency(self) -> int | None:
        return cast(int | None, self.concurrency)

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
        return load.send(self.workload.num_prompts, qps)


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
    """Searches for the highest rate that meets the SLO without a growing queue."""

    type: Literal["capacity"]
    slo: Slo
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet the SLO."""
    start_qps: Positive = 1
    max_qps: Positive = 10_000
    probe_s: Annotated[float, Field(gt=0, le=3600)] = 20
    """How long each rate is tried."""
    precision: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    """The search ends when a rate that held and one that did not are within this share of each other."""
    burstiness: Rate = 1.0

    may_overload: ClassVar[bool] = True

    def default_headline(self) -> list[str]:
        return ["capacity_qps"]

    def arrival_shape(self) -> tuple[float, Ramp | None]:
        return float(self.burstiness), None

    def measure(self, load: LoadGenerator) -> Record:
        def probe(qps: float) -> Record:
            return load.send(max(MIN_PROBE_REQUESTS, math.ceil(qps * self.probe_s)), qps)

        return search_capacity(
            probe,
            start_qps=self.start_qps,
            max_qps=self.max_qps,
            attainment=self.attainment,
            precision=self.precision,
        )
