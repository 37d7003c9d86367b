"""The tables and the figures in prose that come from stored runs."""

import re
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from ci.docs.blocks import Block
from ci.docs.markdown import markdown_table
from ci.docs.selection import Line, Selection, parse_mapping, selections
from ci.docs.stored_runs import StoredRun, best, compare, figure_metric, figure_text, provenance, stored_run
from paceline_bench.comparisons.comparison import Comparison
from paceline_bench.comparisons.rankings import STORED_REFERENCE_NAMES

WORKLOAD_FIGURES = (
    "output_throughput",
    *(f"{point}_{of}_ms" for of in ("ttft", "tpot", "itl", "e2el") for point in ("median", "p99")),
    *("max_itl_ms", "cache_hit_rate", "joules_per_token", "mean_error", "top1_agreement"),
)
SERVER_FIGURES = ("kv_cache_tokens", "peak_memory_mib", "ready_s")
"""These are much the same in every case of a server, so a table of losses has them once for each peer."""
LIBRARY_NAMES = {"BLAS, GEMM alone": "cuBLAS", "BLAS, product alone": "cuBLAS", "cuDNN, unpaged": "cuDNN"}
NOT_LIBRARIES = ("paceline", *STORED_REFERENCE_NAMES)


def speed_table(block: Block) -> str:
    """A line for each workload and figure, with our speed over that of the fastest peer."""
    lines = [line for part in selections(parse_mapping(block.declaration)) for line in part.lines()]
    extras = [
        {
            "Speed ratio": _ratio_cell(line.comparison),
            "Ceiling": line.run.ceiling(line.ours) if line.part.ceiling else "",
        }
        for line in lines
    ]
    return _table_of_lines(lines, extras, block)


def losses_table(block: Block) -> str:
    """A line for every figure on which a peer is ahead, by more than the share `margin`."""
    keys = parse_mapping(block.declaration)
    margin = float(keys.pop("margin", 0))
    measured = [line for part in selections(keys) for line in _every_figure(part)]
    if lost := [line for line in measured if _peer_lead(line) > margin]:
        return _table_of_lines(lost, [{}] * len(lost), block)
    shown = (each for line in measured for each in line.shown)
    return f"No peer is ahead on any figure.\n{provenance(shown, block.page)}"


class EnginesTable(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    run: str
    heading: str = "Server"
    engines: dict[str, str] = {}
    """Each with its line's label. By default, all."""
    columns: dict[str, str]
    """By heading, `TEST [FIGURE]`, and then `over ENGINE` for a ratio."""


def engines_table(block: Block) -> str:
    """A line for each engine, and a column for each figure."""
    table = EnginesTable.model_validate(parse_mapping(block.declaration))
    run, lines, shown = stored_run(table.run), [], []
    for engine, label in (table.engines or {name: name for name in run.engines}).items():
        cells = {table.heading: label}
        for heading, column in table.columns.items():
            words, _, over = column.partition(" over ")
            test, _, figure = words.partition(" ")
            cells[heading] = ""
            if side := run.find(engine, test):
                run.check_figure(figure := figure or next(iter(side.row.headline), "duration"))
                shown.append((run, side))
                if not over:
                    cells[heading] = figure_text(side, figure)
                elif (other := run.usable(over, test)) is not side and best([side], figure):
                    cells[heading] = _ratio_cell(compare(side, other, figure))
        lines.append(cells)
    return f"{markdown_table(lines)}\n\n{provenance(shown, block.page)}"


class KernelsTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: str
    kernels: dict[str, str]
    """By label, a regular expression for its cases. The first group, if any, is each one's size."""
    ceiling: bool = False


def kernels_table(block: Block) -> str:
    """A line for each kernel, with its time at each size. Ours is bold where a library is faster."""
    table = KernelsTable.model_validate(parse_mapping(block.declaration))
    run, lines, shown = stored_run(table.run), [], []
    libraries = [engine for engine in run.engines if engine not in NOT_LIBRARIES]
    for label, pattern in table.kernels.items():
        matches = _matching_cases(run, pattern)
        ours = [run.usable("paceline", match[0]) for match in matches]
        theirs = {name: [run.find(name, match[0]) for match in matches] for name in libraries}
        lost = [best(sides, "time_us") is not sides[0] for sides in zip(ours, *theirs.values(), strict=True)]
        times = [figure_text(side, "time_us") for side in ours]
        library_times = (
            f"{LIBRARY_NAMES.get(name, name)} {_series(figure_text(s, 'time_us') or '–' for s in sides)}"
            for name, sides in theirs.items()
            if any(sides)
        )
        lines.append(
            {
                "Kernel": label,
                "Sizes": _series(match[1] for match in matches if match.lastindex),
                "paceline (µs)": _series(
                    f"**{t}**" if bold else t for t, bold in zip(times, lost, strict=True)
                ),
                "Ceiling": _series(map(run.ceiling, ours)) if table.ceiling else "",
                "Library (µs)": "; ".join(library_times),
            }
        )
        shown += [(run, side) for side in ours]
    return f"{markdown_table(lines)}\n\n{provenance(shown, block.page)}"


class SweepTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    heading: str
    """Of the column of loads."""
    columns: dict[str, str]
    """By heading, a run and then a regular expression for its cases, whose group is the load."""


def sweep_table(block: Block) -> str:
    """A line for each load, with the headline figure: in bold if it is worse than on the line before."""
    table = SweepTable.model_validate(parse_mapping(block.declaration))
    lines: dict[str, dict[str, str]] = {}
    shown = []
    for heading, column in table.columns.items():
        name, _, pattern = column.partition(" ")
        run, before = stored_run(name), None
        for match in _matching_cases(run, pattern):
            side = run.usable("paceline", match[0])
            figure = side.row.headline[0]
            text, is_worse = figure_text(side, figure), best([side, before], figure) is not side
            line = lines.setdefault(match[1], {table.heading: match[1]})
            line[heading] = f"**{text}**" if is_worse else text
            shown.append((run, side))
            before = side
    return f"{markdown_table(list(lines.values()))}\n\n{provenance(shown, block.page)}"


def value_in_prose(block: Block) -> str:
    """`RUN ENGINE/TEST [FIGURE]`: one figure, by default the headline. `ceiling` is the roofline share."""
    name, row, *figures = block.declaration.split()
    run = stored_run(name)
    side = run.usable(row)
    if figures == ["ceiling"]:
        return run.ceiling(side)
    run.check_figure(figure := (figures or side.row.headline)[0])
    return figure_text(side, figure)


def ratio_in_prose(block: Block) -> str:
    """`RUN ENGINE/TEST PEER[,PEER] [FIGURE]`: the speed over that of the fastest peer, with any interval."""
    name, row, peers, *figures = block.declaration.split()
    run = stored_run(name)
    side = run.usable(row)
    run.check_figure(figure := (figures or side.row.headline)[0])
    if not (peer := best((run.find(each, side.row.case) for each in peers.split(",")), figure)):
        raise ValueError(f"none of {peers} has a valid {figure} in {side.row.case}")
    return compare(side, peer, figure).ratio_text


def _matching_cases(run: StoredRun, pattern: str) -> list[re.Match[str]]:
    cases = (each.row.case for each in run.rows if each.row.engine == "paceline")
    if not (matches := [match for case in cases if (match := re.fullmatch(pattern, case))]):
        raise ValueError(f"no case of {run.name} matches {pattern!r}")
    return matches


def _every_figure(part: Selection) -> list[Line]:
    of_server: dict[tuple[str, ...], Line] = {}
    for line in part.lines(SERVER_FIGURES):
        if line.best_peer:
            of_server.setdefault((line.figure, line.best_peer.row.engine), line)
    return [*part.lines(WORKLOAD_FIGURES), *of_server.values()]


def _peer_lead(line: Line) -> float:
    """Return by what share the best peer is ahead, or 0 if it is not, or if the two are written alike."""
    peer, figure = line.best_peer, line.figure
    ours = line.ours.value(figure)
    if not (peer and ours) or figure_text(peer, figure) == figure_text(line.ours, figure):
        return 0
    ratio = peer.row.metrics[figure] / ours
    return max(0, (ratio if figure_metric(figure).higher_is_better else 1 / ratio) - 1)


def _table_of_lines(lines: list[Line], extras: list[dict[str, str]], block: Block) -> str:
    entries = [
        {
            line.part.heading: "" if before and before.part.label == line.part.label else line.part.label,
            "Workload": line.workload,
            "Figure": figure_metric(line.figure).axis,
            **{heading: figure_text(side, line.figure) for heading, side in line.sides.items()},
            **extra,
        }
        for before, line, extra in zip([None, *lines], lines, extras, strict=False)
    ]
    shown = (each for line in lines for each in line.shown)
    return f"{markdown_table(entries)}\n\n{provenance(shown, block.page)}"


def _ratio_cell(comparison: Comparison | None) -> str:
    if not (comparison and comparison.ratio):
        return ""
    ratio, space, interval = comparison.ratio_text.partition(" ")
    return (f"**{ratio}**" if round(comparison.ratio.value, 2) < 1 else ratio) + space + interval


def _series(cells: Iterable[str]) -> str:
    return " / ".join(cells)
