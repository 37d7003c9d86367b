"""What a report says about how its run went: problems, notes, servers and provenance."""

from collections import defaultdict
from collections.abc import Iterator

from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.goal.axes import axes_of
from paceline_bench.report.run import Run
from paceline_bench.results.rows import Row
from paceline_bench.table import Table, number


def problems_table(run: Run) -> Table:
    """List the invalid and skipped rows. Those with one cause, such as a failed start, share a line."""
    cases: dict[tuple[str, str, str], list[str]] = {}
    for row in sorted((row for row in run.summary.rows if not row.valid), key=lambda row: row.status):
        cases.setdefault((row.engine, row.status, " ".join(row.problems or row.notes)), []).append(row.case)
    entries = (
        {"Engine": engine, "Tests": "; ".join(names), "Status": status, "Why": why}
        for (engine, status, why), names in cases.items()
    )
    return Table.of("Invalid and skipped rows", entries, "No ratio is drawn from these.")


def notes_table(run: Run) -> Table:
    """List the notes. The variants of a sweep that have the same note share a line."""
    noted = defaultdict(list)
    for row in run.summary.rows:
        for note in row.notes if row.status != "skipped" else []:
            noted[axes_of(row).family, note].append(row)

    def entry(family: str, note: str, rows: list[Row]) -> dict[str, str]:
        engines = list(dict.fromkeys(map(engine_name, rows)))
        return {
            "Engine": family if engines[1:] else engines[0],
            "Settings": f"{len(engines)} of them" if engines[1:] else "",
            "Tests": "; ".join(dict.fromkeys(row.case for row in rows)),
            "Note": note,
        }

    return Table.of("Notes", (entry(*key, rows) for key, rows in noted.items()))


def servers_table(run: Run) -> Table:
    entries = {
        (row.engine, row.model, server.log): {
            "Engine": engine_name(row),
            "Version": f"{server.kind} {server.version or ''}",
            "Model": row.model,
            "Node": server.node or "",
            "Precision": server.precision,
            "Ready (s)": number(server.ready_s),
            "KV tokens": number(server.kv_cache_tokens),
            "Started as": " ".join(server.command or [server.url or ""]),
        }
        for row in run.summary.rows
        if (server := row.server).command or server.url
    }
    return Table.of("Servers", entries.values())


def provenance(run: Run) -> Iterator[tuple[str, str]]:
    about, hardware, ceilings = run.summary.run, run.summary.run.hardware, run.ceilings
    yield "Started", about.started
    if not (about.suite or about.command):  # vLLM's result files say nothing more of their run.
        return
    yield "Commit", about.commit or "unknown"
    yield (
        "Machine",
        f"{hardware.cpu}, {hardware.cores} cores, {hardware.memory_gib:.0f} GiB, {hardware.platform}",
    )
    if hardware.gpus:
        yield "GPUs", f"{', '.join(gpu.name for gpu in hardware.gpus)}; driver {hardware.driver}"
    for found in ceilings.devices.values():
        read, multiply = number(found.bytes_per_s / 1e9), number(found.flops_per_s / 1e12)
        yield "Ceilings", f"{found.name}: {read} GB/s, {multiply} TFLOP/s"
    for device, failure in ceilings.failures.items():
        yield "Ceilings", f"{device} was not measured: {failure}"
    yield "Versions", ", ".join(f"{name} {version}" for name, version in about.versions.items())
    yield "Repeats", f"{about.suite.get('repeats', 1)}, {about.suite.get('order', 'grouped')}"
