"""Derives `summary.json` from a run's folder."""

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
from paceline_bench.results.remarks import OWN_WEIGHTS, Remark, distinct, has_code
from paceline_bench.results.rows import (
    Row,
    Summary,
    by_case,
    read_manifest,
    status_fields,
)
from paceline_bench.results.validity import check_pass, note_unequal_work

SEARCH_TRIAL = "search_trial"
"""The code of the note on a row that only a search's trial has measured."""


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


def was_searched(suite: dict[str, Any]) -> bool:
    """Return whether a stored suite's goal searched its sweep, and so left most of its cells untried."""
    return bool(suite.get("goal", {}).keys() & {"budget_s", "max_trials"})


def trial_repeat(repeats: int) -> int:
    """A search's trial is numbered after the last repeat, so it has its own prompts and its own record."""
    return repeats


def cell_records(folder: Path, cell: CellInfo, suite: dict[str, Any]) -> list[Record]:
    """Return the records that a cell's row rests on: its repeats, or else a search's trial."""
    paths = [record_path(folder, cell.id, repeat) for repeat in range(passes_of(cell.type, suite["repeats"]))]
    if was_searched(suite) and not any(map(Path.exists, paths)):
        paths = [record_path(folder, cell.id, trial_repeat(suite["repeats"]))]
    return [read_record(path) for path in paths if path.exists()]


def cell_row(folder: Path, cell: CellInfo, suite: dict[str, Any]) -> Row | None:
    """Return a cell's row, or None if a search did not try it."""
    records = cell_records(folder, cell, suite)
    if was_searched(suite) and not records:
        return None
    if records and records[0].info.repeat == trial_repeat(suite["repeats"]):
        row = build_row(cell, records, 1, suite["percentiles"])
        row.add_note(Remark.of(SEARCH_TRIAL, "It was measured once, as a trial of the search."))
        return row
    return build_row(cell, records, passes_of(cell.type, suite["repeats"]), suite["percentiles"])


def summarize(folder: Path) -> Summary:
    manifest = read_manifest(folder)
    suite = manifest.run.suite
    if not {"repeats", "percentiles"} <= suite.keys():
        raise BadInput(f"{folder / 'run.json'} is damaged: its suite lacks repeats or percentiles")
    rows = [row for cell in manifest.cells if (row := cell_row(folder, cell, suite))]
    for row in rows:
        _name_stored_quantization(row, manifest.run.model_configs.get(row.model, {}))
    for case in by_case(rows).values():
        note_unequal_work(case)
    return Summary(run=manifest.run, rows=rows)


def _name_stored_quantization(row: Row, config: dict[str, Any]) -> None:
    """Servers name one checkpoint's format in different ways, or not at all, so use the checkpoint's word."""
    server, method = row.server, (config.get("quantization_config") or {}).get("quant_method")
    asks_for_another = "quantization" in server.work_settings or has_code(row.remarks, OWN_WEIGHTS)
    if method and server.command and server.dtype and not asks_for_another:
        server.quantization = method


def write_summary(folder: Path, summary: Summary) -> None:
    write_whole(folder / "summary.json", summary.model_dump_json(indent=1).encode())
