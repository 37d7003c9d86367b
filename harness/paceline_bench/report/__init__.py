"""A run as HTML, Markdown, CSV and plots. Each follows from the run's folder alone, and measures nothing."""

from pathlib import Path


def write_reports(folder: Path) -> Path:
    """Write `report.md` and `report.html`, and return the path of the second."""
    # Imported here, so that a command that prints only a table does not import pandas.
    from paceline_bench.report.export import write_pages
    from paceline_bench.report.run import Run

    return write_pages(Run.open(folder))
