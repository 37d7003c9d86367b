"""What every timed test has: a workload, an endpoint, sampling fields and an SLO."""

from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from paceline_bench.errors import refuse_typos
from paceline_bench.results.records import CHAT_ENDPOINTS, GENERATING, Record
from paceline_bench.suite.base import BaseTest, Load, LoadGenerator, PassRunner
from paceline_bench.suite.fields import Name, Positive, Seconds, Several, Strict, Tokens
from paceline_bench.suite.sampling import SAMPLING_FIELDS, Sampling
from paceline_bench.suite.workload import DATASETS, RECORDED_SESSIONS, SWEPT_LENGTHS, Workload

Endpoint = Literal["completions", "chat", "responses", "messages", "embeddings", "rerank", "transcriptions"]
MAX_CHOICES = 1024
SET_BY_THE_HARNESS = {"model", "prompt", "messages", "input", "stream", "max_tokens", "max_output_tokens"}


class Slo(Strict):
    """Limits on each request's latencies. TTFT and E2EL include any wait in the client."""

    ttft_ms: Positive | None = None
    """A limit on the time to the first token. With a rate, it counts from when the request was due."""
    tpot_ms: Positive | None = None
    """A limit on a reply's time per output token."""
    itl_ms: Positive | None = None
    """A limit on the longest gap between two of a reply's chunks."""
    e2el_ms: Positive | None = None
    """A limit on the time to a reply's end, counted like `ttft_ms`."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.ttft_ms or self.tpot_ms or self.itl_ms or self.e2el_ms):
            raise ValueError("needs a limit: ttft_ms, tpot_ms, itl_ms or e2el_ms")
        return self


class Ramp(Strict):
    start_qps: Positive
    """The rate at the start."""
    end_qps: Positive
    """The rate at the end."""
    shape: Literal["linear", "exponential"] = "linear"
    """How the rate moves between them."""


class Injection(Strict):
    """One more request, of random words, that arrives while the test's own are being answered."""

    at_s: Seconds
    """When it is sent."""
    input_len: Tokens
    """Its prompt's tokens."""
    output_len: Tokens = 1
    """Its output's tokens."""


class TimedTest(BaseTest):
    """A test that sends a workload through the load client, and times the replies."""

    workload: Workload = Field(default_factory=Workload)
    """What the requests hold. By default, `random`."""
    endpoint: Endpoint = "completions"
    """The API to call: `responses` is OpenAI's, and `messages` Anthropic's. For `conversations` the default
    is `chat`."""
    sampling: Sampling = {}
    """Fields for each request's body, such as `temperature` (0 by default), `top_p` and `n`; null drops
    one."""
    slo: Slo | None = None
    """Limits on each request, for goodput, capacity and a goal."""
    timeout_s: Seconds = 600
    """The time limit for one request."""
    warmup: Annotated[int, Field(ge=0, le=10_000)] = 2
    """How many untimed requests of at most 8 tokens follow each start of a server; for `latency`, whole
    batches."""
    headline: Several[str] | None = None
    """The metrics that ratios and regression verdicts rest on: latencies, rates, energy, cost, memory or
    `ready_s`. By default, the test's type and load choose."""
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
        refuse_typos(self.sampling, SAMPLING_FIELDS, cutoff=0.9)  # a server would ignore the field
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
