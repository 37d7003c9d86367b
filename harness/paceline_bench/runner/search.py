"""Searches a sweep for the goal's best setting, in place of running all of it.

Each trial starts one server and times one pass. A setting that takes the lead has its accuracy tested at
once. At the end the leader and the runner-up are measured afresh, with the suite's repeats, since the best
of many noisy trials is partly luck.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from paceline_bench.goal.axes import axes_of, setting_key
from paceline_bench.goal.candidates import Candidate, candidates, required_attainment
from paceline_bench.goal.optimizer import Observation, encode, next_trial
from paceline_bench.goal.slo import latency_over_limit
from paceline_bench.results.records import QUALITY_TYPES, record_path
from paceline_bench.results.rows import Provenance, Row, Summary
from paceline_bench.results.summary import cell_row, trial_repeat
from paceline_bench.runner.cells import Cell, by_launch
from paceline_bench.runner.measure import Pass
from paceline_bench.runner.resume import finished_passes, unfinished_passes
from paceline_bench.runner.starts import server_starts
from paceline_bench.suite.goal import Goal
from paceline_bench.suite.schema import Suite

MAX_FINALISTS = 5
"""The most settings of one test that are measured afresh, if the leaders keep falling back."""
ZERO_FIGURE = 1e-3
"""What the optimiser, which models logarithms, takes a figure of zero to be."""
Starts = Iterator[list[Pass]]


@dataclass(kw_only=True)
class Search:
    """Yields starts of servers. Each start's records must be stored before the next is asked for."""

    suite: Suite
    goal: Goal
    run: Provenance
    folder: Path
    cells: list[Cell]
    skipped: set[str]
    """The ids of the cells that cannot run here."""
    score_fidelity: Callable[[list[Cell]], None]
    say: Callable[[str], None]
    clock: Callable[[], float] = time.monotonic

    def starts(self) -> Starts:
        end = self.clock() + (self.goal.budget_s or math.inf)
        self.rows: dict[str, Row] = {}
        self.checked: set[tuple[str, str]] = set()
        self.runnable = [cell for cell in self.cells if cell.info.id not in self.skipped]
        self._read_rows(self.cells)
        # Skipping takes no time, and an interrupted run may have begun to measure its finalists.
        begun = [cell for cell in self.cells if record_path(self.folder, cell.info.id, 0).exists()]
        yield from self._measure([cell for cell in self.cells if cell.info.id in self.skipped] + begun)
        yield from self._test_accuracy(self._references())

        tests: dict[str, dict[object, list[Cell]]] = defaultdict(lambda: defaultdict(list))
        for cell in self.runnable:
            if cell.info.type not in QUALITY_TYPES:
                tests[cell.info.test_name][setting_key(cell.info)].append(cell)
        for done, (name, settings) in enumerate(tests.items()):
            deadline = self.clock() + (end - self.clock()) / (len(tests) - done)
            yield from self._search(name, list(settings.values()), deadline)

    def _search(self, test_name: str, settings: list[list[Cell]], deadline: float) -> Starts:
        infos = [cells[0].info for cells in settings]
        points, families = encode(infos), [axes_of(info).family for info in infos]
        places = {setting_key(info): index for index, info in enumerate(infos)}
        max_trials = min(len(settings), self.goal.max_trials or len(settings))
        began, durations = self.clock(), list[float]()
        while True:
            found = {
                places[key]: each
                for each in self._candidates(test_name)
                if (key := setting_key(each.row)) in places
            }
            if len(found) >= max_trials or not all(each.is_trial for each in found.values()):
                break
            if durations:
                # Leave time for the finalists, but never more than half of it.
                finalists = max(1, len(_leaders(list(found.values()), 2)))
                reserve = min(finalists * self.suite.repeats * fmean(durations), (deadline - began) / 2)
                if self.clock() + fmean(durations) + reserve > deadline:
                    break
            index = next_trial(points, families, {n: self._observation(each) for n, each in found.items()})
            self.say(f"{test_name}: trial {len(found) + 1}, of {len(settings)} settings")
            trial_began = self.clock()
            yield [(cell, trial_repeat(self.suite.repeats)) for cell in settings[index]]
            durations.append(self.clock() - trial_began)
            self._read_rows(settings[index])
            yield from self._test_leaders(test_name, 1)
        fresh_s = self.suite.repeats * fmean(durations or [0])
        yield from self._confirm(test_name, lambda count: self.clock() + count * fresh_s <= deadline)

    def _confirm(self, test_name: str, has_time_for: Callable[[int], bool]) -> Starts:
        """Measure the leaders afresh, until they hold their places. The first is measured in any case."""
        while True:
            yield from self._test_leaders(test_name, 2)
            found = self._candidates(test_name)
            finalists = sum(not each.is_trial and each.row.status != "skipped" for each in found)
            wanted = [each for each in _leaders(found, 2) if each.is_trial]
            del wanted[max(0, MAX_FINALISTS - finalists) :]
            has_winner = any(not each.is_trial and not each.objection for each in found)
            while len(wanted) > (0 if has_winner else 1) and not has_time_for(len(wanted)):
                wanted.pop()
            if not wanted:
                return
            self.say(f"{test_name}: measuring afresh {' and '.join(each.name for each in wanted)}")
            ids = {row.id for each in wanted for row in each.rows}
            yield from self._measure([cell for cell in self.runnable if cell.info.id in ids])

    def _test_leaders(self, test_name: str, count: int) -> Starts:
        """Test the accuracy of the best `count` servers, and of the next for each that fails."""
        while (
            servers := {each.server for each in _leaders(self._candidates(test_name), count)} - self.checked
        ):
            yield from self._test_accuracy(servers)

    def _references(self) -> set[tuple[str, str]]:
        """Return the servers whose accuracy is tested in any case: each engine's first variant, or the
        baseline, and whichever take no timed test."""
        timed = {_server(cell) for cell in self.runnable if cell.info.type not in QUALITY_TYPES}
        first_variants: dict[tuple[str, str], tuple[str, str]] = {}
        for cell in self.runnable:
            family = axes_of(cell.info).family
            if cell.info.type in QUALITY_TYPES and self.suite.baseline in (None, family, cell.info.engine):
                first_variants.setdefault((family, cell.info.model), _server(cell))
        return {*first_variants.values(), *({_server(cell) for cell in self.runnable} - timed)}

    def _test_accuracy(self, servers: set[tuple[str, str]]) -> Starts:
        self.checked |= servers
        cells = [c for c in self.runnable if c.info.type in QUALITY_TYPES and _server(c) in servers]
        yield from self._measure(cells)

    def _measure(self, cells: list[Cell]) -> Starts:
        """Run the cells as a suite with no search would."""
        cells = list({cell.info.id: cell for cell in cells}.values())
        starts = server_starts(self.suite, by_launch(cells, list(self.suite.engines)))
        yield from unfinished_passes(starts, finished_passes(self.folder, starts))
        self.score_fidelity([cell for cell in cells if cell.info.id not in self.skipped])
        self._read_rows(cells)

    def _read_rows(self, cells: list[Cell]) -> None:
        rows = (cell_row(self.folder, cell.info, self.run.suite) for cell in cells)
        self.rows |= {row.id: row for row in rows if row}

    def _summary(self) -> Summary:
        rows = [self.rows[cell.info.id] for cell in self.cells if cell.info.id in self.rows]
        return Summary(run=self.run, rows=rows)

    def _candidates(self, test_name: str) -> list[Candidate]:
        return candidates(self._summary(), test_name, self.goal)

    def _objective(self, candidate: Candidate) -> float:
        value = math.log(candidate.value(self.goal.metric) or ZERO_FIGURE)
        return value if self.goal.maximize else -value

    def _observation(self, candidate: Candidate) -> Observation:
        objection = candidate.objection
        misses_slo = bool(objection and objection.code == "misses_slo")
        is_sound = all(row.valid for row in candidate.rows)
        excess = None
        if is_sound and candidate.attainment is not None:
            share = required_attainment(self.run, candidate.row.test_name, self.goal)
            ratios = [ratio for row in candidate.rows for ratio in latency_over_limit(row, share).values()]
            # A percentile says how far off the SLO was. Only the attainment says on which side.
            distance = math.log(max([*ratios, 1e-3]))
            excess = max(distance, 0.01) if misses_slo else min(distance, -0.01)
        has_figure = is_sound and candidate.value(self.goal.metric) is not None
        return Observation(
            objective=self._objective(candidate) if has_figure else None,
            slo_excess=excess,
            usable=misses_slo or not objection,
        )


def _server(cell: Cell) -> tuple[str, str]:
    return cell.info.engine, cell.info.model


def _leaders(found: list[Candidate], count: int) -> list[Candidate]:
    """Return the best qualifying setting of each of the best `count` servers."""
    best: dict[tuple[str, str], Candidate] = {}
    for each in found:
        if not each.objection:
            best.setdefault(each.server, each)
    return list(best.values())[:count]
