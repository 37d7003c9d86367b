"""The harness behind `bench`. docs/api.md says what is public: here, only the names of `__all__`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline_bench.engines.kind import Kind
    from paceline_bench.report import plots
    from paceline_bench.report.run import load

__all__ = ["Kind", "load", "plots"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since pandas and matplotlib would slow every start of `bench`.
    if name == "plots":
        return import_module("paceline_bench.report.plots")
    if module := {"Kind": "engines.kind", "load": "report.run"}.get(name):
        return getattr(import_module(f"paceline_bench.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
