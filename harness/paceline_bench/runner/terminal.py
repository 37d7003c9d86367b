"""Shows a run in a terminal: its progress, and then its rows."""

from collections import defaultdict

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from paceline_bench.results.headlines import value_of
from paceline_bench.results.rows import Row
from paceline_bench.table import STYLES, Table, number, plain

COLUMNS = {
    "completed": "done",
    "output_throughput": "out tok/s",
    "total_token_throughput": "all tok/s",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT",
    "median_tpot_ms": "TPOT ms",
    "request_goodput": "goodput/s",
    "ready_s": "ready s",
}


def progress_bar(console: Console) -> Progress:
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden)


def say(progress: Progress, text: str) -> None:
    progress.console.print(Text(plain(text)), soft_wrap=True)


def named_figures(row: Row, names: list[str]) -> list[str]:
    return [f"{name} {number(value)}" for name in names if (value := value_of(row.metrics, name)) is not None]


def print_rows(rows: list[Row]) -> None:
    entries = (
        {"test": row.case, "engine": row.engine, "status": row.status}
        | {header: number(value_of(row.metrics, name)) for name, header in COLUMNS.items()}
        | {"result": ", ".join(named_figures(row, [name for name in row.headline if name not in COLUMNS]))}
        for row in rows
    )
    Table.of("Results", entries).print()
    cases_of: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in rows:
        for label, sentences in (
            ("invalid", row.problems),
            ("skipped" if row.status == "skipped" else "note", row.notes),
        ):
            for sentence in sentences:
                cases_of[label, row.engine, sentence].append(row.case)
    console = Console(soft_wrap=True)
    for (label, engine, sentence), cases in sorted(cases_of.items(), key=lambda remark: remark[0][0]):
        where = cases[0] if len(cases) == 1 else f"{len(cases)} rows"
        said = plain(f"{engine}, {where}: {sentence}")
        console.print(Text.assemble((f"{label}: ", STYLES.get(label, "dim")), said))


def print_latencies(row: Row) -> None:
    labels = [key.removesuffix("_e2el_ms") for key in row.metrics if key.endswith("_e2el_ms")]
    entries = (
        {"": name} | {label: number(row.metrics[f"{label}_{name}_ms"]) for label in labels}
        for name in ("ttft", "tpot", "itl", "e2el", "client_wait")
        if f"mean_{name}_ms" in row.metrics
    )
    Table.of("Latencies (ms)", entries).print()
