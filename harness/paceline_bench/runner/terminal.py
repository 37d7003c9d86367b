"""Prints results in a terminal, within 100 columns."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.goal.axes import axes_of, value_text, values_text
from paceline_bench.results.headlines import PERCENTAGES, describe, value_of
from paceline_bench.results.remarks import ANOTHER_PRECISION, MACHINE_BUSY, has_code
from paceline_bench.results.rows import Row, by_case, by_test
from paceline_bench.results.validity import describe_precisions
from paceline_bench.table import GAP, STYLES, Table, number, percent, plain

WIDTH, MIN_WIDTH = 100, 60
MIN_LABEL_WIDTH = 36
"""Columns are dropped, from the last, until the engines' names have this much room or all that they need."""
COLUMNS = {
    "output_throughput": "out tok/s",
    "median_session_ms": "session ms",
    "cache_hit_rate": "cache hits",
    "ideal_cache_hit_rate": "ideal hits",
    "median_ttft_ms": "TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "p99_ttft_ms": "p99 TTFT",
    "slo_attainment": "SLO met",
    "completed": "done",
    "request_goodput": "goodput/s",
    "total_token_throughput": "all tok/s",
    "ready_s": "ready s",
}
BUSY = "The machine was busy with other programs."


def print_rows(rows: list[Row], goal_metrics: Sequence[str] = ()) -> None:
    """Print a table for each test, and then the rows' problems and notes, all within `WIDTH` columns."""
    for own in by_test(rows).values():
        _test_table(own, goal_metrics, terminal_width()).print(terminal_width())
    _print_remarks(rows)
    if unequal := [row for row in rows if has_code(row.remarks, ANOTHER_PRECISION)]:
        phrases = describe_precisions(unequal).values()
        print_wrapped("note: ", f"The precisions differ: {'; '.join(phrases)}.", "dim")


def _print_remarks(rows: list[Row]) -> None:
    """Print each problem and note once for each engine that has it, but for the notes of precision."""
    remarks: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        codes = {each.text: each.code for each in row.remarks}
        notes = [note for note in row.notes if codes.get(note) != ANOTHER_PRECISION]
        noted = "skipped" if row.status == "skipped" else "note"
        for label, sentences in (("invalid", row.problems), (noted, notes)):
            # A busy machine's note has another figure in every pass, which would give each row a line.
            shown = (BUSY if codes.get(each) == MACHINE_BUSY else each for each in sentences)
            for sentence in dict.fromkeys(shown):
                remarks[label, axes_of(row).family, sentence].append(row)
    for (label, family, sentence), own in sorted(remarks.items(), key=lambda remark: remark[0][0]):
        where = f"{family}, {len(own)} rows" if own[1:] else f"{own[0].engine}, {own[0].case}"
        print_wrapped(f"{label}: ", f"{where}: {sentence}", STYLES.get(label, "dim"))


def print_wrapped(label: str, text: str, style: str = "") -> None:
    """Print a label in `style` and a text, with the later lines indented."""
    console = Console(soft_wrap=True)
    whole = Text.assemble((plain(label), style), plain(text))
    for index, line in enumerate(whole.wrap(console, terminal_width() - 2)):
        line.rstrip()
        console.print(Text("  " * bool(index)) + line)


def terminal_width() -> int:
    console = Console()
    return max(MIN_WIDTH, min(WIDTH, console.width)) if console.is_terminal else WIDTH


def _test_table(rows: list[Row], goal_metrics: Sequence[str], width: int) -> Table:
    cases = by_case(rows)
    rows = [row for own in cases.values() for row in own]
    columns = {"status": [str(row.status) for row in rows]}
    for metric in dict.fromkeys(
        [*goal_metrics, *(metric for row in rows for metric in row.headline), *COLUMNS]
    ):
        figures = [value_of(row.metrics, metric) for row in rows]
        if any(figure is not None for figure in figures):
            columns[COLUMNS.get(metric) or describe(metric).axis] = list(
                map(percent if metric in PERCENTAGES else number, figures)
            )

    def room() -> int:
        return width - sum(GAP + max(map(len, [header, *cells])) for header, cells in columns.items())

    labels, caption = _row_labels(rows)
    while len(columns) > 1 and room() < min(max(map(len, labels)), MIN_LABEL_WIDTH):
        columns.popitem()
    lines = [list(line) for line in zip(labels, *columns.values(), strict=True)]
    title = rows[0].test_name if len(cases) > 1 else rows[0].case
    return Table(title, ["engine", *columns], lines, caption)


def _row_labels(rows: list[Row]) -> tuple[list[str], str]:
    """Return each row's engine with whatever varies in its test, and a caption for the table."""
    settings = [{"model": row.model} | axes_of(row).load | axes_of(row).lengths for row in rows]
    differing = [key for key in settings[0] if any(each.get(key) != settings[0][key] for each in settings)]
    varied = [
        (engine_name(row, axes_of(row).family), axes_of(row).args | {key: own.get(key) for key in differing})
        for row, own in zip(rows, settings, strict=True)
    ]
    labels = [f"{name} {values_text(values)}".strip() for name, values in varied]
    if max(map(len, labels)) <= MIN_LABEL_WIDTH:
        return labels, ""
    # A sweep's keys are too long to repeat, so they stand once, below the table.
    keys = {name: ", ".join(values) for name, values in varied if values}
    labels = [f"{name} {', '.join(map(value_text, values.values()))}".strip() for name, values in varied]
    return labels, " ".join(f"{name}: {its_keys}." for name, its_keys in keys.items())


def print_latencies(row: Row) -> None:
    labels = [key.removesuffix("_e2el_ms") for key in row.metrics if key.endswith("_e2el_ms")]
    entries = (
        {"": name} | {label: number(row.metrics[f"{label}_{name}_ms"]) for label in labels}
        for name in ("ttft", "tpot", "itl", "e2el", "client_wait", "session")
        if f"mean_{name}_ms" in row.metrics
    )
    Table.of("Latencies (ms)", entries).print()
