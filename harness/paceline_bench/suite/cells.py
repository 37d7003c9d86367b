"""Moved to runner/cells.py and suite/launch.py. This file goes once nothing imports it."""

from typing import Any

from paceline_bench.suite.launch import Launch as Launch


def __getattr__(name: str) -> Any:
    from importlib import import_module

    return getattr(import_module("paceline_bench.runner.cells"), name)
