"""A run as a page, as Markdown, as CSV and as plots: all pure functions of its folder."""

from pathlib import Path


def write_reports(folder: Path) -> Path:
    """Ends a run, on the machine where it ran: stores that machine's ceilings, then reports."""
    # Here, so that a command that prints only a table imports neither pandas nor matplotlib.
    from paceline_bench.report.export import write_pages
    from paceline_bench.report.run import load
    from paceline_bench.runner.ceilings import record_ceilings

    record_ceilings(folder)
    return write_pages(load(folder))
