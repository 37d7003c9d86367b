"""The native suite format."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, SecretStr, model_validator

from paceline_bench.errors import nearest, repeated
from paceline_bench.results.headlines import check_headline
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest, ToolCallsTest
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
from paceline_bench.suite.placement import EngineSettings, check_args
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


Test = Annotated[
    ServingTest | ThroughputTest | LatencyTest | CapacityTest | AccuracyTest | ToolCallsTest | FidelityTest,
    Field(discriminator="type"),
]


class Suite(Strict):
    json_schema: str | None = Field(None, alias="$schema", exclude=True)
    version: Literal[1] = 1
    name: Name = "suite"
    description: str = ""
    model: Name | Several[Name] | None = None
    """The weights and the tokenizer: a Hugging Face name, a folder, or `random:SOURCE`."""
    tokenizer: Name | None = None
    args: CommonArgs = CommonArgs()
    engines: Annotated[dict[Name, Engine], Field(min_length=1, max_length=256)]
    tests: Annotated[list[Test], Field(min_length=1, max_length=MAX_CELLS)]
    baseline: Name | None = None
    """The engine that ratios are drawn against. By default, the last of those with the most timings."""
    goal: Goal | None = None
    """Asks which engine and settings to deploy."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Passes of each timed test. An interval needs two or more."""
    order: Literal["grouped", "interleaved"] = "interleaved"
    """`interleaved` restarts each server for each repeat. `grouped` starts it once: no interval."""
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
