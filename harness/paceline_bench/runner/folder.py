"""Forwards two names while their importers move."""

from paceline_bench.runner.manifest import default_folder, suite_secrets

__all__ = ["default_folder", "suite_secrets"]
