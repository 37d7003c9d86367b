"""A suite's `goal`: what to optimise, under which constraints, and how long to search."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from paceline_bench.errors import nearest
from paceline_bench.results.headlines import LATENCY, METRICS, describe
from paceline_bench.suite.fields import MAX_CELLS, Name, Seconds, Strict


class Goal(Strict):
    """Asks which engine and settings to deploy, for each timed test."""

    maximize: Name | None = None
    """A metric of which more is better, such as `output_throughput` or `request_goodput`."""
    minimize: Name | None = None
    """A metric of which less is better, such as `p99_ttft_ms` or `cost_per_million_tokens`."""
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet every limit of the test's `slo`. A `capacity` test takes it too,
    unless it has its own."""
    max_accuracy_drop: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """How far a score may fall below the baseline's, or else the best engine's: 0.02 is two points of a
    share, or 2% of any other score, such as a perplexity."""
    budget_s: Seconds | None = None
    """Search the sweep for this long, in place of running all of it."""
    max_trials: Annotated[int, Field(ge=1, le=MAX_CELLS)] | None = None
    """Search the sweep, and try at most this many settings for each test."""

    @property
    def metric(self) -> str:
        return self.maximize or self.minimize or ""

    @property
    def searches(self) -> bool:
        return bool(self.budget_s or self.max_trials)

    @model_validator(mode="after")
    def _has_one_direction(self) -> Self:
        if bool(self.maximize) == bool(self.minimize):
            raise ValueError("needs either maximize or minimize, with the name of a metric")
        if self.metric not in METRICS and not LATENCY.fullmatch(self.metric):
            known = [*METRICS, "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "median_e2el_ms"]
            raise ValueError(f"{self.metric!r} is no metric to rank by{nearest(self.metric, known)}")
        if describe(self.metric).higher_is_better != bool(self.maximize):
            better, key = ("less", "minimize") if self.maximize else ("more", "maximize")
            raise ValueError(f"{better} {self.metric} is better: write {key}")
        return self
