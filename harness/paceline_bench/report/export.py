"""Writes a run's reports, CSV tables and plots into its folder."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from paceline_bench.outputs.files import refuse_foreign_report, write_report, write_whole
from paceline_bench.report.markdown import report_markdown
from paceline_bench.report.page import report_page
from paceline_bench.report.run import Run


def write_pages(run: Run) -> Path:
    for name in ("report.md", "report.html"):
        refuse_foreign_report(run.folder / name)
    write_report(run.folder / "report.md", report_markdown(run))
    write_report(run.folder / "report.html", report_page(run))
    return run.folder / "report.html"


def write_csv(run: Run) -> Path:
    for name in ("rows", "requests", "samples", "ratios"):
        frame: pd.DataFrame = getattr(run, name).rename(columns=_as_text)
        for column in frame.select_dtypes(exclude=["number", "bool"]):
            frame[column] = frame[column].map(_as_text)
        # Excel needs the byte-order mark to read the file as UTF-8.
        text = frame.to_csv(index=False, lineterminator="\r\n")
        write_whole(run.folder / "csv" / f"{name}.csv", text.encode("utf-8-sig"))
    return run.folder / "csv"


def write_plots(run: Run, kind: str) -> Path:
    from paceline_bench.report.gallery import gallery  # Only this needs matplotlib.

    for place, figure in enumerate(gallery(run)):
        name = re.sub(r"[^a-z0-9]+", "-", figure.get_suptitle().lower())[:60].strip("-")
        write_whole(run.folder / "plots" / f"{place:02}-{name}.{kind}", figure.as_bytes(kind))
    return run.folder / "plots"


def _as_text(cell: Any) -> Any:
    """Put a quote before text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell) else cell
