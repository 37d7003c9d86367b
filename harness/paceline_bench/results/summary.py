"""Derives `summary.json` from a run's folder."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.results.metrics import cell_metrics
from paceline_bench.results.records import (
    QUALITY_TYPES,
    CellInfo,
    Record,
    passes_of,
    read_record,
    record_path,
)
from paceline_bench.results.remarks import Remark, distinct
from paceline_bench.results.rows import Manifest, Row, Summary, read_stored, status_fields
from paceline_bench.results.validity import check_pass, note_unequal_work


def build_row(cell: CellInfo, records: list[Record], passes: int, percentiles: list[float]) -> Row:
    """Make a cell's row from its records. It is invalid if fewer than `passes` of them ran."""
    ran = [record for record in records if not record.info.skipped]
    checked = list(map(check_pass, ran))
    problems = distinct(problem for found, _ in checked for problem in found)
    notes = distinct(note for _, found in checked for note in found)
    if records and not ran:
        notes = [Remark.of("skipped", str(records[0].info.skipped))]
    elif len(ran) < passes:
        text = f"The run ended after {len(ran)} of this cell's {passes} passes; --resume finishes it."
        problems.append(Remark.of("unfinished", text, finished=len(ran), passes=passes))
    fields: dict[str, Any] = cell.swept | (cell_metrics(ran, percentiles) if ran else {})
    fields |= cell.model_dump()
    if ran:
        fields["server"] = ran[0].info.server
        fields["headline"] = ran[0].info.cell.headline
        fields["repeats"] = _repeats(ran, percentiles)
        if cell.type in QUALITY_TYPES:  # The harness chose these headlines, and some are optional.
            fields["headline"] = [key for key in fields["headline"] if key in fields]
        if not problems and (unknown := [key for key in fields["headline"] if key not in fields]):
            text = f"There is no figure for the headline {', '.join(unknown)}."
            notes.append(Remark.of("headline_not_measured", text, metrics=unknown))
    return Row.model_validate(fields | status_fields(problems, notes, skipped=not ran))


def _repeats(records: list[Record], percentiles: list[float]) -> list[dict[str, Any]]:
    """Return each pass's own metrics, with the number of its server's start if the harness launched it."""
    logs = list(dict.fromkeys(record.info.server.log for record in records))
    return [
        cell_metrics([record], percentiles) | ({"start": logs.index(log)} if log else {})
        for record in records
        for log in [record.info.server.log]
    ]


def summarize(folder: Path) -> Summary:
    manifest = read_stored(folder / "run.json", Manifest)
    suite, rows, cases = manifest.run.suite, [], defaultdict(list)
    if not {"repeats", "percentiles"} <= suite.keys():
        raise BadInput(f"{folder / 'run.json'} is damaged: its suite lacks repeats or percentiles")
    for cell in manifest.cells:
        passes = passes_of(cell.type, suite["repeats"])
        paths = (record_path(folder, cell.id, repeat) for repeat in range(passes))
        rows.append(
            build_row(
                cell, [read_record(path) for path in paths if path.exists()], passes, suite["percentiles"]
            )
        )
        cases[cell.case].append(rows[-1])
    for case in cases.values():
        note_unequal_work(case)
    return Summary(run=manifest.run, rows=rows)


def write_summary(folder: Path, summary: Summary) -> None:
    write_whole(folder / "summary.json", summary.model_dump_json(indent=1).encode())
