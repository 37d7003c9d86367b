"""Derives `summary.json` from a run's folder."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.results.metrics import cell_metrics
from paceline_bench.results.records import (
    QUALITY_TYPES,
    CellInfo,
    Record,
    read_record,
    record_path,
    write_whole,
)
from paceline_bench.results.rows import Manifest, Row, Summary, read_stored
from paceline_bench.results.verdicts import judge, note_unequal_work


def passes_of(test_type: str, repeats: int) -> int:
    return 1 if test_type in QUALITY_TYPES else repeats


def build_row(cell: CellInfo, records: list[Record], passes: int, percentiles: list[float]) -> Row:
    ran = [record for record in records if not record.info.skipped]
    verdicts = list(map(judge, ran))
    problems, notes = (
        list(dict.fromkeys(each for verdict in verdicts for each in verdict[side])) for side in (0, 1)
    )
    if records and not ran:
        notes = [str(records[0].info.skipped)]
    elif len(ran) < passes:
        problems.append(
            f"The run ended after {len(ran)} of this cell's {passes} passes; --resume finishes it."
        )
    fields: dict[str, Any] = cell.swept | (cell_metrics(ran, percentiles) if ran else {})
    fields |= cell.model_dump()
    if ran:
        fields["server"] = ran[0].info.server
        fields["headline"] = ran[0].info.cell.headline
        fields["repeats"] = [cell_metrics([record], percentiles) for record in ran]
        if cell.type in QUALITY_TYPES:  # No user chose these, and a fidelity test may score no text.
            fields["headline"] = [key for key in fields["headline"] if key in fields]
        if not problems and (unknown := [key for key in fields["headline"] if key not in fields]):
            notes.append(f"There is no figure for the headline {', '.join(unknown)}.")
    status = "invalid" if problems else "ok" if ran else "skipped"
    return Row.model_validate(
        fields | {"status": status, "valid": status == "ok", "problems": problems, "notes": notes}
    )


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
