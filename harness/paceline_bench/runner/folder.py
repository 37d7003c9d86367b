"""Holds a name while its importers move."""

from pathlib import Path

from paceline_bench.outputs.folders import _new_folder


def default_folder(name: str) -> Path:
    return _new_folder(name)
