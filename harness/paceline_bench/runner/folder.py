"""Holds two names while their importers move."""

import sys
from pathlib import Path

from paceline_bench.outputs.folders import _new_folder
from paceline_bench.suite.schema import Suite


def default_folder(name: str) -> Path:
    return _new_folder(name)


def suite_secrets(suite: Suite) -> list[str]:
    from paceline_bench.suite.secrets import find_secrets

    return find_secrets(suite.model_dump(), sys.argv)
