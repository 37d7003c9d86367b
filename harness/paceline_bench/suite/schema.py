"""The native suite format."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, SecretStr, model_validator

from paceline_bench.errors import repeated
from paceline_bench.results.headlines import check_headline
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest
from paceline_bench.suite.fields import (
    MAX_CELLS,
    AdapterCount,
    Count,
    Name,
    Positive,
    Rate,
    Seconds,
    Several,
    Strict,
)
from paceline_bench.suite.placement import EngineSettings, Placement, check_args
from paceline_bench.suite.workload import TRACES, Workload

Endpoint = Literal["completions", "chat", "embeddings", "rerank", "transcriptions"]


def check_url(url: str) -> str:
    if "${" not in url and not re.fullmatch(
        r"https?://([\w.-]+|\[[\w:]+\])(:[1-6]?\d{1,4})?(/[^\s?#]*)?", url
    ):
        raise ValueError("should be a URL such as http://127.0.0.1:8000, with no user name or query")
    return url


class CommonArgs(Strict):
    """The settings that every kind of server translates to its own flags."""

    dtype: str | None = None
    max_model_len: Annotated[int, Field(ge=1)] | None = None
    tensor_parallel_size: Annotated[int, Field(ge=1)] | None = None
    enable_prefix_caching: bool | None = None


class RandomAdapters(Strict):
    """LoRA adapters for a `random:` model, named adapter-0, adapter-1 and so on."""

    count: AdapterCount
    rank: Literal[8, 16, 32, 64, 128, 256] = 16


class Process(EngineSettings):
    kind: Name
    python: str | None = None
    """The interpreter that has the server installed; by default this one."""
    program: str | None = None
    """The server's executable, when it is not on PATH."""
    command: Several[str] | None = None
    """The whole command line, with `{model}`, `{host}` and `{port}` filled in."""
    image: str | None = None
    """A container image, run with Docker."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    api_key: SecretStr | None = None
    served_name: str | None = None
    """The name to send in requests, when the server lists several."""
    ready_timeout_s: Seconds | None = None
    """By default 1200 for a server that is launched, and 30 for a URL."""
    random_adapters: RandomAdapters | None = None
    """Written once, and passed with vLLM's flags."""

    @model_validator(mode="after")
    def _one_way_to_start(self) -> Self:
        given = [key for key in ("python", "program", "command", "image", "url") if getattr(self, key, None)]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other")
        return self


class Engine(Process):
    url: Annotated[str, AfterValidator(check_url)] | None = None
    """A server that is already running."""
    parts: Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], Process], Field(max_length=64)] | None = (
        None
    )
    """Further processes, started and ended with this one. Part NAME listens on `{NAME_port}`."""
    sweep: Annotated[dict[str, Several[Any]], AfterValidator(check_args)] = {}
    """Arguments with several values; every combination runs."""
    price_per_hour: Positive | None = None

    @model_validator(mode="after")
    def _running_is_unchanged(self) -> Self:
        for key in ("args", "sweep", "env", "parts", "random_adapters"):
            if self.url and getattr(self, key):
                raise ValueError(f"{key} cannot change a server that is already running")
        return self


class Slo(Strict):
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


class TimedTest(Placement):
    workload: Workload = Field(default_factory=Workload)
    endpoint: Endpoint = "completions"
    sampling: dict[str, Any] = {}
    """Fields for each request's body, such as `temperature` (0 by default) and `top_p`; null drops one."""
    slo: Slo | None = None
    timeout_s: Seconds = 600
    """For one request."""
    warmup: Annotated[int, Field(ge=0, le=10_000)] = 2
    """Short untimed requests before the first pass; for `latency`, whole batches."""
    headline: Several[str] | None = None
    """The metrics that ratios and regression verdicts rest on."""
    client_processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """By default, as many as the load needs."""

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


class ServingTest(TimedTest):
    """Requests that arrive at a rate, in a closed loop, or as a trace recorded them."""

    type: Literal["serving"]
    qps: Rate | Several[Rate] | Literal["trace"] = "inf"
    """For a trace the default is "trace": its own times."""
    concurrency: Count | Several[Count | None] | None = None
    burstiness: Rate = 1.0
    """Gamma shape of the gaps: 1 is Poisson, less is burstier, "inf" is evenly spaced."""
    ramp: Ramp | None = None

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


class ThroughputTest(TimedTest):
    """Every request at once."""

    type: Literal["throughput"]


class LatencyTest(TimedTest):
    """One batch at a time, each timed as a whole."""

    type: Literal["latency"]
    batch_size: Count | Several[Count] = 8
    iterations: Annotated[int, Field(ge=1, le=10_000)] = 10


class CapacityTest(TimedTest):
    """The highest rate that meets the SLO without a growing queue."""

    type: Literal["capacity"]
    slo: Slo
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet the SLO."""
    start_qps: Positive = 1
    max_qps: Positive = 10_000
    probe_s: Annotated[float, Field(gt=0, le=3600)] = 20
    """How long each rate is tried."""
    precision: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    burstiness: Rate = 1.0


Test = Annotated[
    ServingTest | ThroughputTest | LatencyTest | CapacityTest | AccuracyTest | FidelityTest,
    Field(discriminator="type"),
]


class Suite(Strict):
    json_schema: str | None = Field(None, alias="$schema", exclude=True)
    version: Literal[1] = 1
    name: Name = "suite"
    description: str = ""
    model: Name | Several[Name] | None = None
    """The weights and the tokenizer: a Hugging Face name, a folder, or `random:SHAPE`."""
    tokenizer: Name | None = None
    args: CommonArgs = CommonArgs()
    engines: Annotated[dict[Name, Engine], Field(min_length=1, max_length=256)]
    tests: Annotated[list[Test], Field(min_length=1, max_length=MAX_CELLS)]
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    order: Literal["grouped", "interleaved"] = "grouped"
    seed: NonNegativeInt = 0
    """Fixes lengths and arrival times."""
    prompt_seed: NonNegativeInt | None = None
    """Fixes the prompts' content, which is otherwise new in each run so that no cache has seen it."""
    percentiles: Annotated[list[Annotated[float, Field(ge=0, le=100)]], Field(max_length=100)] = [90, 95, 99]
    price_per_hour: Positive | None = None

    @model_validator(mode="after")
    def _tests_are_placed(self) -> Self:
        if twice := repeated(test.name for test in self.tests):
            raise ValueError(f"two tests are named {twice[0]!r}")
        for test in self.tests:
            if not (test.model or self.model):
                raise ValueError(f"test {test.name!r} has no model, and neither has the suite")
            for headline in getattr(test, "headline", None) or ():
                check_headline(headline, self.percentiles)
            limited = [name.partition("[")[0] for name in getattr(test, "limits", ())]
            for engine in (*(test.engines or ()), *limited):
                if engine not in self.engines:
                    known = ", ".join(self.engines)
                    raise ValueError(f"test {test.name!r} names engine {engine!r}; the engines are {known}")
        return self
