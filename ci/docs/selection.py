"""The declaration that the speed table, the table of losses and the chart share: which rows to compare."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, field_validator

from ci.docs.stored_runs import StoredRun, best, compare, engine_label, stored_run
from paceline_bench.comparisons.comparison import Comparison
from paceline_bench.comparisons.measurement import Measurement
from paceline_bench.results.records import QUALITY_TYPES


@dataclass
class Line:
    """One figure of one case, for our engine and its peers."""

    part: "Selection"
    run: StoredRun
    workload: str
    figure: str
    sides: dict[str, Measurement | None]
    """By column heading, ours first. None stands for an engine that did not run the case."""
    ours: Measurement

    @property
    def best_peer(self) -> Measurement | None:
        return best(list(self.sides.values())[1:], self.figure)

    @property
    def comparison(self) -> Comparison | None:
        peer = self.best_peer
        return compare(self.ours, peer, self.figure) if peer else None

    @property
    def shown(self) -> list[tuple[StoredRun, Measurement]]:
        return [(self.run, side) for side in self.sides.values() if side]


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    run: str
    engines: dict[str, str] = {}
    """Ours and then its peers, each with its column's heading. By default, all in the run's order."""
    tests: list[str] = []
    """Each a test or a case, then any figures to show in place of its headline. By default, all."""
    label: str = ""
    heading: str = "Model"
    """Of the column of labels."""
    ceiling: bool = False

    @field_validator("engines", mode="before")
    @classmethod
    def _add_headings(cls, engines: Any) -> Any:
        return {name: engine_label(name) for name in engines} if isinstance(engines, list) else engines

    @property
    def headings(self) -> dict[str, str]:
        return self.engines or {name: engine_label(name) for name in stored_run(self.run).engines}

    def lines(self, every_figure: tuple[str, ...] = ()) -> Iterator[Line]:
        """Yield a line for each headline figure of each case, or else for those of `every_figure`."""
        run, first = stored_run(self.run), next(iter(self.headings))
        for test, *figures in map(str.split, self.tests or self._tests_of(first, bool(every_figure))):
            for figure in figures:
                run.check_figure(figure)
            for case in run.cases(test):
                ours = run.usable(first, case)
                sides = {heading: run.find(engine, case) for engine, heading in self.headings.items()}
                name = ours.row.test_name if len(run.cases(ours.row.test_name)) == 1 else case
                for figure in figures or every_figure or ours.row.headline:
                    yield Line(self, run, name, figure, sides, ours)

    def _tests_of(self, engine: str, with_quality: bool) -> list[str]:
        run = stored_run(self.run)
        rows = [each.row for each in run.rows if each.row.engine == engine]
        if not rows:
            raise ValueError(f"{self.run} has no engine {engine!r}")
        ran = (row for row in rows if row.status != "skipped")
        return [row.case for row in ran if with_quality or row.type not in QUALITY_TYPES]


def parse_mapping(declaration: str) -> dict[str, Any]:
    keys = yaml.safe_load(declaration.strip())
    if not isinstance(keys, dict):
        raise ValueError("the declaration must be a YAML mapping, such as `run: NAME`")
    return keys


def selections(keys: dict[str, Any]) -> list[Selection]:
    """Return one selection for each of `parts`, which take the other keys as their defaults."""
    shared = {key: value for key, value in keys.items() if key != "parts"}
    return [Selection.model_validate(shared | part) for part in keys.get("parts", [{}])]
