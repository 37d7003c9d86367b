"""Decides which passes a resumed run must repeat, and when their new records may replace the old."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from paceline_bench.errors import BadInput
from paceline_bench.results.records import PassInfo, Record, read_record, record_path
from paceline_bench.runner.measure import Pass

PassId = tuple[str, int]
"""A cell's id and a repeat."""


class PassResult(NamedTuple):
    record: Record
    samples: dict[Path, bytes]
    """The files under `samples/` that belong to the record, by their path in the run's folder."""

    @property
    def id(self) -> PassId:
        return self.record.info.cell.id, self.record.info.repeat


def finished_passes(folder: Path, starts: list[list[Pass]]) -> set[PassId]:
    """Return the passes that have a record, and were neither skipped nor lost with their server."""
    finished = set()
    for cell, repeat in (each for passes in starts for each in passes):
        try:
            info = read_record(record_path(folder, cell.info.id, repeat)).info
        except (FileNotFoundError, BadInput):  # A power cut can leave a file empty.
            continue
        if _is_finished(info):
            finished.add((cell.info.id, repeat))
    return finished


def unfinished_passes(starts: list[list[Pass]], finished: set[PassId]) -> list[list[Pass]]:
    return [[(cell, n) for cell, n in passes if (cell.info.id, n) not in finished] for passes in starts]


class CaseReruns:
    """Runs every unfinished case again as a whole, so that on a cluster its engines still share a node.

    A case's new results are held back until all have come. They replace its finished passes together,
    and only if each of those has finished again.
    """

    def __init__(self, starts: list[list[Pass]], finished: set[PassId]) -> None:
        cases = {cell.info.case for passes in unfinished_passes(starts, finished) for cell, _ in passes}
        self.starts = [[(cell, n) for cell, n in passes if cell.info.case in cases] for passes in starts]
        """The passes to run."""
        self._finished = finished
        self._passes: dict[str, set[PassId]] = defaultdict(set)
        self._held: dict[str, list[PassResult]] = defaultdict(list)
        for cell, repeat in (each for passes in self.starts for each in passes):
            self._passes[cell.info.case].add((cell.info.id, repeat))

    def add(self, result: PassResult) -> list[PassResult]:
        """Take a new result, and return those that may now be stored, in order."""
        case = result.record.info.cell.case
        if self._passes[case].isdisjoint(self._finished):
            return [result]
        held = self._held[case]
        held.append(result)
        if len(held) < len(self._passes[case]):
            return []
        del self._held[case]
        replacements = [each for each in held if each.id in self._finished]
        additions = [each for each in held if each.id not in self._finished]
        if all(_is_finished(each.record.info) for each in replacements):
            # In this order, a run that is killed between two writes leaves the case unfinished.
            return replacements + additions
        # The old passes stay, and no success from another node may join them.
        return [each for each in additions if not _is_finished(each.record.info)]


def _is_finished(info: PassInfo) -> bool:
    return not (info.skipped or info.server_failed)
