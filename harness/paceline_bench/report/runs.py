"""Several runs, with their frames joined."""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from paceline_bench.errors import BadInput, repeated
from paceline_bench.report.run import Run
from paceline_bench.report.templating import render
from paceline_bench.table import Table


class Runs:
    """Has the frames of a `Run`, each with `run`, `started` and `commit` in front. Indexing gives one run."""

    def __init__(self, runs: list[Run]) -> None:
        folders = [run.folder.resolve() for run in runs]
        if twice := repeated(map(str, folders)):
            raise BadInput(f"{twice[0]} is given twice")
        names = [folder.name for folder in folders]
        self._runs = dict(zip(map(str, folders) if repeated(names) else names, runs, strict=True))

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs.values())

    def __getitem__(self, key: int | str) -> Run:
        return self._runs[key] if isinstance(key, str) else list(self)[key]

    def __repr__(self) -> str:
        return f"<{len(self)} runs: {', '.join(self._runs)}>"

    def _repr_html_(self) -> str:
        entries = (
            {
                "Run": name,
                "Suite": run.summary.run.name,
                "Started": run.summary.run.started,
                "Commit": run.summary.run.commit or "",
                "Machine": run.summary.run.hardware.short_text,
                "Valid rows": f"{sum(row.valid for row in run.summary.rows)} of {len(run.summary.rows)}",
            }
            for name, run in self._runs.items()
        )
        return render("notebook.html", run=None, tables=[Table.of(f"{len(self)} runs", entries)])

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self._joined("rows")

    @cached_property
    def requests(self) -> pd.DataFrame:
        return self._joined("requests")

    @cached_property
    def samples(self) -> pd.DataFrame:
        return self._joined("samples")

    @cached_property
    def ratios(self) -> pd.DataFrame:
        return self._joined("ratios")

    @cached_property
    def recommendations(self) -> pd.DataFrame:
        return self._joined("recommendations")

    def _joined(self, name: str) -> pd.DataFrame:
        frames = []
        for label, run in self._runs.items():
            frame, about = getattr(run, name), run.summary.run
            front = {"run": label, "started": pd.to_datetime(about.started, utc=True), "commit": about.commit}
            frames.append(pd.concat([pd.DataFrame(front, index=frame.index), frame], axis=1))
        # An empty frame's columns have no type, and would turn the others' numbers into objects.
        return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
