"""The frame that `paceline_bench.compare` returns."""

from typing import Any

import numpy as np
import pandas as pd

from paceline_bench.comparisons.comparison import Comparison
from paceline_bench.comparisons.regression import RegressionCheck
from paceline_bench.results.headlines import value_of
from paceline_bench.results.rows import Row

FIGURES = ["old", "new", "change", "ratio", "low", "high"]
COLUMNS = ["id", "case", "engine", "metric", *FIGURES, "verdict", "regression", "note"]


def changes_frame(check: RegressionCheck, rows: list[Row]) -> pd.DataFrame:
    """`rows` are those of both runs. One that could not be compared has a line too, which says why."""
    by_id = {row.id: row for row in rows}
    lost = dict.fromkeys(check.vanished, "vanished") | dict.fromkeys(check.newly_invalid, "invalid")
    lines = [_line(each) | {"regression": check.regressed(each)} for each in check.comparisons]
    lines += [
        _keys(by_id[id])
        | {"verdict": lost.get(id, "not compared"), "regression": id in lost}
        | {"note": check.uncompared.get(id, "a headline figure is missing in the new run")}
        for id in check.uncompared | lost
    ]
    return pd.DataFrame(lines, columns=COLUMNS).astype(dict.fromkeys(FIGURES, float) | {"regression": bool})


def _keys(row: Row) -> dict[str, Any]:
    return {"id": row.id, "case": row.case, "engine": row.engine}


def _line(comparison: Comparison) -> dict[str, Any]:
    old, new = (value_of(row.metrics, comparison.metric) for row in (comparison.baseline, comparison.row))
    ratio = comparison.ratio
    low, high = (ratio and ratio.interval) or (np.nan, np.nan)
    return _keys(comparison.row) | {
        "metric": comparison.metric,
        "old": old,
        "new": new,
        "change": new / old - 1 if old and new is not None and comparison.comparable else np.nan,
        "ratio": ratio.value if ratio else np.nan,
        "low": low,
        "high": high,
        "verdict": comparison.verdict,
        "note": comparison.obstacle.text if comparison.obstacle else "",
    }
