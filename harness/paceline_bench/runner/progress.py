"""Shows a run's progress, in a terminal or in a notebook's cell."""

import html
import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from paceline_bench.results.headlines import value_of
from paceline_bench.results.rows import Row
from paceline_bench.table import number, plain

NOTEBOOK_REFRESH_S = 0.5


def run_progress() -> Progress:
    # Bound to the stream itself, so that it still draws while lm-eval's output is redirected.
    console = Console(file=sys.stderr)
    return NotebookProgress() if console.is_jupyter else progress_bar(console)


def progress_bar(console: Console) -> Progress:
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden)


def say(progress: Progress, text: str) -> None:
    progress.console.print(Text(plain(text)), soft_wrap=True)


def named_figures(row: Row, names: list[str]) -> list[str]:
    return [f"{name} {number(value)}" for name in names if (value := value_of(row.metrics, name)) is not None]


class NotebookProgress(Progress):
    """Redraws one output of the cell. rich's own bars would need ipywidgets."""

    def __init__(self) -> None:
        super().__init__(console=Console(quiet=True, force_jupyter=False), disable=True)
        self._output: Any = None
        self._drawn_at = 0.0

    def start(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": "running"}, raw=True, display_id=True)

    def stop(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)
        self._output = None

    def update(self, *args: Any, **changes: Any) -> None:
        super().update(*args, **changes)
        if time.monotonic() - self._drawn_at > NOTEBOOK_REFRESH_S:
            self.refresh()

    def refresh(self) -> None:
        if not self._output:
            return
        bars = []
        for task in self.tasks:
            # A bar with no value keeps moving, for a search whose length is not known.
            filled = f'value="{task.completed:.0f}" max="{task.total:.0f}"' if task.total else ""
            count = f"{task.completed:.0f}" + (f" of {task.total:.0f}" if task.total else "")
            bars.append(f"<div><progress {filled}></progress> {html.escape(task.description)}: {count}</div>")
        self._output.update({"text/html": "".join(bars), "text/plain": "running"}, raw=True)
        self._drawn_at = time.monotonic()
