"""The speed of one row over another's, and which of many such ratios are real."""

import math
from dataclasses import dataclass
from typing import Self

from paceline_bench.errors import BadInput
from paceline_bench.results.headlines import describe, repeats_of, value_of
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import Ratio, ratio_of, significant


@dataclass
class Speedup:
    """How many times as fast `row` is as `other`; above 1 is better, whichever way the metric runs."""

    row: Row
    other: Row
    metric: str
    ratio: Ratio
    significant: bool = False

    @classmethod
    def between(cls, row: Row, other: Row, metric: str) -> Self | None:
        """None where no ratio may be drawn."""
        top, bottom = (row, other) if describe(metric).higher_is_better else (other, row)
        above, below = value_of(top.metrics, metric), value_of(bottom.metrics, metric)
        if not (row.valid and other.valid and row.timed == other.timed and above and below):
            return None
        if min(above, below) < 0:
            raise BadInput(
                f"summary.json is damaged: {(top if above < 0 else bottom).id} has a negative {metric}"
            )
        return cls(
            row, other, metric, ratio_of(above / below, repeats_of(top, metric), repeats_of(bottom, metric))
        )

    @property
    def verdict(self) -> str:
        if self.ratio.interval is None:
            return "cannot tell"
        if not self.significant:
            return "no clear difference"
        return "faster" if self.ratio.value > 1 else "slower"

    @property
    def worse_by(self) -> float:
        """As the metric itself moved: 0.1 for 10% more latency, or 10% less throughput."""
        speed = self.ratio.value
        return 1 - speed if describe(self.metric).higher_is_better else 1 / speed - 1

    @property
    def text(self) -> str:
        value, interval, _ = self.ratio
        digits = _decimals(value)
        bounds = f" ({interval.low:.{digits}f}–{interval.high:.{digits}f})" if interval else ""
        return times(value) + bounds


def _decimals(ratio: float) -> int:
    return max(2, 1 - math.floor(math.log10(ratio)))


def times(ratio: float) -> str:
    return f"{ratio:.{_decimals(ratio)}f}×"


def judge_together(speedups: list[Speedup]) -> None:
    """Marks the significant ones, allowing for their number."""
    for speedup, passed in zip(speedups, significant([s.ratio.p_value for s in speedups]), strict=True):
        speedup.significant = passed
