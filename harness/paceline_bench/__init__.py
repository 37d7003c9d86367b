"""The harness behind `bench`. docs/api.md says what is public: here, only the names of `__all__`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline_bench.api import compare, load, run
    from paceline_bench.engines.kind import Kind
    from paceline_bench.report import plots

__all__ = ["Kind", "compare", "load", "plots", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since pandas and matplotlib would slow every start of `bench`.
    if name == "plots":
        return import_module("paceline_bench.report.plots")
    if name in __all__:
        return getattr(import_module(f"paceline_bench.{'engines.kind' if name == 'Kind' else 'api'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
