"""The native suite format."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, SecretStr, model_validator

from paceline_bench.errors import nearest, repeated
from paceline_bench.results.headlines import check_headline
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest, ToolCallsTest
from paceline_bench.suite.engine_settings import EngineSettings, check_args
from paceline_bench.suite.fields import (
    MAX_CELLS,
    AdapterCount,
    Name,
    Positive,
    Seconds,
    Several,
    Strict,
)
from paceline_bench.suite.goal import Goal
from paceline_bench.suite.timed import CapacityTest, LatencyTest, ServingTest, ThroughputTest


def check_url(url: str) -> str:
    if "${" not in url and not re.fullmatch(
        r"https?://([\w.-]+|\[[\w:]+\])(:[1-6]?\d{1,4})?(/[^\s?#]*)?", url
    ):
        raise ValueError("should be a URL such as http://127.0.0.1:8000, with no user name or query")
    return url


class CommonArgs(Strict):
    """The settings that every kind of server translates to its own flags."""

    dtype: str | None = None
    """The type of weights and activations."""
    max_model_len: Annotated[int, Field(ge=1)] | None = None
    """The most tokens in a prompt and its output together."""
    tensor_parallel_size: Annotated[int, Field(ge=1)] | None = None
    """The GPUs that each layer is sharded across."""
    enable_prefix_caching: bool | None = None
    """Turns the prefix cache on or off."""


class RandomAdapters(Strict):
    """LoRA adapters for a `random:` model, named adapter-0, adapter-1 and so on."""

    count: AdapterCount
    """How many to write."""
    rank: Literal[8, 16, 32, 64, 128, 256] = 16
    """The rank of each."""


class Process(EngineSettings):
    kind: Name
    """The kind of server, such as `paceline`, `vllm`, `sglang` or `openai`."""
    python: str | None = None
    """The interpreter that has the server installed; by default this one."""
    program: str | None = None
    """The server's executable, when it is not on PATH."""
    command: Several[str] | None = None
    """The whole command line, with `{model}`, `{host}` and `{port}` filled in."""
    image: str | None = None
    """A container image, run with Docker."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """By default a free one. A port in use is an error."""
    api_key: SecretStr | None = None
    """Sent as a bearer token, and given to a launched paceline, vLLM, TGI or llama.cpp. `{api_key}` in a
    `command`."""
    served_name: str | None = None
    """The name to send in requests. By default the model's if `/v1/models` lists it, else the first
    listed."""
    ready_timeout_s: Seconds | None = None
    """By default 1200 for a server that is launched, and 30 for a URL."""
    random_adapters: RandomAdapters | None = None
    """LoRA adapters for a `random:` model, written once and passed with vLLM's flags."""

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
    """Arguments with several values. Each combination is an engine, named like `paceline[max_num_seqs=8]`."""
    price_per_hour: Positive | None = None
    """Replaces the suite's `price_per_hour` for this engine."""

    @model_validator(mode="after")
    def _running_is_unchanged(self) -> Self:
        for key in ("args", "sweep", "env", "parts", "random_adapters"):
            if self.url and getattr(self, key):
                raise ValueError(f"{key} cannot change a server that is already running")
        return self


Test = Annotated[
    ServingTest | ThroughputTest | LatencyTest | CapacityTest | AccuracyTest | ToolCallsTest | FidelityTest,
    Field(discriminator="type"),
]


class Suite(Strict):
    json_schema: str | None = Field(None, alias="$schema", exclude=True)
    """Where an editor finds the JSON Schema. `bench` does not read it."""
    version: Literal[1] = 1
    """The format's version. A later one is refused."""
    name: Name = "suite"
    """Names the run and its folder. A file's default is its own name."""
    description: str = ""
    """Free text."""
    model: Name | Several[Name] | None = None
    """The weights and the tokenizer: a Hugging Face name, a folder, or `random:SOURCE`. A list sweeps."""
    tokenizer: Name | None = None
    """For building prompts. By default the model's."""
    args: CommonArgs = CommonArgs()
    """Settings for every engine."""
    engines: Annotated[dict[Name, Engine], Field(min_length=1, max_length=256)]
    """The servers, by name."""
    tests: Annotated[list[Test], Field(min_length=1, max_length=MAX_CELLS)]
    """What to run on each engine."""
    baseline: Name | None = None
    """The engine that ratios are drawn against. Of a sweep, its first variant, or one named in full. By
    default, the last of those with the most timings."""
    goal: Goal | None = None
    """Asks which engine and settings to deploy."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Passes of each timed test. An interval needs two or more."""
    order: Literal["grouped", "interleaved"] = "interleaved"
    """`interleaved` restarts the servers in turn for each repeat, so that intervals cover the noise between
    starts. `grouped` starts each once: it is quicker, but gives no interval and no verdict."""
    seed: NonNegativeInt = 0
    """Fixes lengths and arrival times."""
    prompt_seed: NonNegativeInt | None = None
    """Fixes the prompts' tokens, which are otherwise new in each run so that no cache has seen them.
    `run.json` records it."""
    percentiles: Annotated[list[Annotated[float, Field(ge=0, le=100)]], Field(max_length=100)] = [90, 95, 99]
    """The percentiles of each latency to report."""
    price_per_hour: Positive | None = None
    """The machine's price, for the cost of a million tokens."""

    @model_validator(mode="after")
    def _tests_are_placed(self) -> Self:
        if twice := repeated(test.name for test in self.tests):
            raise ValueError(f"two tests are named {twice[0]!r}")
        if self.baseline and not {self.baseline, self.baseline.partition("[")[0]} & set(self.engines):
            raise ValueError(f"baseline {self.baseline!r} is no engine{nearest(self.baseline, self.engines)}")
        for test in self.tests:
            if not (test.model or self.model):
                raise ValueError(f"test {test.name!r} has no model, and neither has the suite")
            for headline in test.headline_metrics():
                check_headline(headline, self.percentiles)
            for engine in test.engine_names():
                if engine not in self.engines:
                    known = ", ".join(self.engines)
                    raise ValueError(f"test {test.name!r} names engine {engine!r}; the engines are {known}")
        return self

    @model_validator(mode="after")
    def _goal_can_be_met(self) -> Self:
        if not self.goal:
            return self
        metric, timed = self.goal.metric, [test for test in self.tests if test.headline_metrics()]
        capacity_tests = [test for test in self.tests if isinstance(test, CapacityTest)]
        has_price = self.price_per_hour or any(engine.price_per_hour for engine in self.engines.values())
        if not timed:
            raise ValueError("goal needs a timed test")
        if metric in ("request_goodput", "slo_attainment") and not any(test.slo_limits() for test in timed):
            raise ValueError(f"goal: {metric} needs a test with an slo")
        unit = metric.removeprefix("capacity_")
        if unit != metric and not any(test.unit == unit for test in capacity_tests):
            raise ValueError(f'goal: {metric} needs a test of type capacity, with "unit": "{unit}"')
        if metric == "cost_per_million_tokens" and not has_price:
            raise ValueError(f"goal: {metric} needs a price_per_hour")
        try:
            check_headline(metric, self.percentiles)
        except ValueError as error:
            raise ValueError(f"goal: {str(error).removeprefix('headline ')}") from None
        for test in capacity_tests:
            if "attainment" not in test.model_fields_set:
                test.attainment = self.goal.attainment
        return self
