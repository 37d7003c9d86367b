"""Sorts a cell's swept values into the server's arguments, the load, and the workload's lengths."""

import json
import re
from typing import Any, NamedTuple

from paceline_bench.results.records import CellInfo
from paceline_bench.suite.workload import SWEPT_LENGTHS


class Axes(NamedTuple):
    family: str
    """The engine's name in the suite, which all the variants of its sweep share."""
    args: dict[str, Any]
    load: dict[str, Any]
    lengths: dict[str, Any]


def axes_of(cell: CellInfo) -> Axes:
    # A variant is named FAMILY[KEY=VALUE,KEY=VALUE]. A user's own name may hold brackets too.
    found = {key: re.search(rf"[\[,]{re.escape(key)}=.*\]$", cell.engine, re.DOTALL) for key in cell.swept}
    starts = {key: match.start() for key, match in found.items() if match}
    rest = {key: value for key, value in cell.swept.items() if key not in starts}
    return Axes(
        family=cell.engine[: min(starts.values())] if starts else cell.engine,
        args={key: cell.swept[key] for key in starts},
        load={key: value for key, value in rest.items() if key not in SWEPT_LENGTHS},
        lengths={key: value for key, value in rest.items() if key in SWEPT_LENGTHS},
    )


def setting_key(cell: CellInfo) -> tuple[str, str, str]:
    """Return what a user can choose: the server, its model and its load. The lengths are their traffic's."""
    return cell.engine, cell.model, json.dumps(axes_of(cell).load)


def stated_load(cell: CellInfo) -> dict[str, Any]:
    """Return the limits on a cell's load. An infinite rate and a missing concurrency limit are none."""
    return {key: value for key, value in axes_of(cell).load.items() if value not in (None, "inf")}


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def values_text(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in values.items())
