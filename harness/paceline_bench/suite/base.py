"""The base of every type of test. Each type owns its axes, its headline metrics and how it runs."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from paceline_bench.results.records import Record, Window
from paceline_bench.suite.engine_settings import EngineSettings
from paceline_bench.suite.fields import Name, Several, Strict
from paceline_bench.suite.workload import Workload


class Load(NamedTuple):
    """What a timed test will send, so that it can be checked before any server starts."""

    workload: Workload
    num_requests: int | None
    """How many are built at a time. None means every row of the workload's file."""
    connections: int | None
    """The most that one client process holds open, if the test limits its concurrency."""
    sampling: dict[str, Any]
    seed: int | None
    tokenizer: str | None
    """The test's own seed and tokenizer, where they replace the suite's."""


class LoadGenerator(Protocol):
    """The ways in which a timed test can put load on a server. The runner implements them."""

    def warm_up(self, batch_size: int | None = None) -> None:
        """Send the test's `warmup` untimed requests, or that many whole batches."""

    def send(self, num_sessions: int | None, qps: float | None, window: Window | None = None) -> Record:
        """Time sessions that arrive at a mean rate of `qps`, or at a trace's own times if it is None.

        With a `window`, no turn begins after its end.
        """

    def keep_busy(self, concurrency: int, window: Window) -> Record:
        """Keep this many sessions running until the window ends."""

    def send_batches(self, batch_size: int, iterations: int) -> Record:
        """Time one batch after another."""


class PassRunner(Protocol):
    """Runs one pass of one test on a server that is up. A test's `run` picks the method."""

    def time_load(self, test: Any) -> Record:
        """Hand a `LoadGenerator` to a timed test."""

    def collect_answers(self, test: Any) -> Record:
        """Run an accuracy test's lm-eval task."""

    def collect_tool_calls(self, test: Any) -> Record:
        """Ask a `tool_calls` test's cases."""

    def collect_generations(self, test: Any) -> Record:
        """Store the replies that a fidelity test will check against the reference."""


class BaseTest(Strict):
    name: Name
    """Names its rows. No two tests share one."""
    model: Name | Several[Name] | None = None
    """Replaces the suite's `model` for this test."""
    engines: Several[Name] | dict[Name, EngineSettings] | None = None
    """Limits the test to these engines. As `{"vllm": {"args": {...}}}`, also changes their settings for
    it."""

    scored_afterwards: ClassVar[bool] = False
    """Whether the result is known only once every server has stopped and the reference model has run."""
    may_overload: ClassVar[bool] = False
    """Whether a pass can bring its server down and still return a record without failures."""

    def axes(self) -> dict[str, Any]:
        """Return the settings that the test sweeps, each with its value or list of values."""
        return {}

    def naming_axes(self) -> list[str]:
        """Return the axes whose values stand in a row's id."""
        return []

    def at(self, point: dict[str, Any], may_stop_early: bool) -> Self:
        """Return the test with one value for each axis.

        `may_stop_early` says that one of the test's engines cannot be told to ignore EOS.
        """
        return self

    def headline_metrics(self) -> list[str]:
        """Return the metrics on which speed ratios and regression verdicts rest."""
        return []

    def slo_limits(self) -> dict[str, float]:
        return {}

    def row_endpoint(self) -> str | None:
        """Return the endpoint that the test's rows name."""
        return None

    def engine_names(self) -> list[str]:
        """Return every engine that the test's settings mention."""
        return list(self.engines or ())

    def input_files(self) -> list[Path]:
        """Return the files and folders that the test reads."""
        return []

    def check_files(self) -> None:
        """Raise `BadInput` if a file that is not a workload's cannot be used. No server has started yet."""

    def load(self) -> Load | None:
        """Return what the test sends through the load client, if it is a timed test."""
        return None

    @abstractmethod
    def run(self, runner: PassRunner) -> Record:
        """Run one pass."""
