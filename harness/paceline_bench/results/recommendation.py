"""The answer to a suite's `goal`, as `summary.json` stores it. docs/goal.md describes each field."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from paceline_bench.results.remarks import Remark


class Margin(BaseModel):
    """How far the winner is ahead of another setting."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    ratio: float
    """Above 1 is better for the winner, whichever way the metric runs. A figure of 0 may make it infinite."""
    low: float | None = None
    high: float | None = None
    """The 95% interval, which needs two starts of each server."""
    verdict: Literal["clear", "tie", "untested"]


class Setting(BaseModel):
    """One thing that could be deployed: an engine with its swept arguments, a model, and a load."""

    name: str
    engine: str
    model: str
    load: dict[str, Any] = {}
    """The swept rate, concurrency or batch size."""
    rows: list[str]
    """The ids of its rows: one, or one for each combination of the workload's swept lengths."""
    value: float | None = None
    attainment: float | None = None
    """The share of requests that met the SLO, in its worst row."""
    accuracy_drop: float | None = None
    """Against the reference, in its worst accuracy test."""
    qualifies: bool = False
    margin: Margin | None = None
    outcome: Remark
    """Why it won, tied or lost."""


class SearchSummary(BaseModel):
    trials: int
    settings: int
    """How many a run of the whole grid would have measured."""
    trial_value: float | None = None
    """The winner's figure in its trial, which the fresh measurement has replaced."""


class Recommendation(BaseModel):
    test_name: str
    engine: str | None = None
    """The winner's engine, with the values of its sweep. None if no setting qualifies."""
    verdict: Literal["clear", "tie", "untested", "only", "none"]
    metric: str
    value: float | None = None
    load: dict[str, Any] = {}
    tied: list[str] = []
    """The names of the settings that tie with the winner."""
    runner_up: str | None = None
    margin: Margin | None = None
    """Over the runner-up."""
    command: str | None = None
    """The shell command that serves the winner. A server that was given by `url` has none."""
    url: str | None = None
    slo: dict[str, float] = {}
    required_attainment: float | None = None
    settings: list[Setting] = []
    """Every setting that was measured: the winner, then those that qualify, then the rest."""
    caveats: list[Remark] = []
    search: SearchSummary | None = None
