"""Forwards a name while its importers move."""

from paceline_bench.workloads.factory import RequestFactory as Source

__all__ = ["Source"]
