"""Opens a run's folder, and gives its contents as pandas frames."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from paceline_bench.accuracy.stored import Question
from paceline_bench.comparisons.comparison import Comparison
from paceline_bench.comparisons.paired_answers import read_answers
from paceline_bench.comparisons.rankings import Ranking, accuracy_comparisons, baseline_engine, rankings
from paceline_bench.errors import BadInput
from paceline_bench.report.roofline import CEILINGS_READ_LOW, roofline_share
from paceline_bench.results.ceilings import StoredCeilings, read_ceilings
from paceline_bench.results.headlines import value_of
from paceline_bench.results.metrics import is_measured
from paceline_bench.results.recommendation import Recommendation
from paceline_bench.results.records import Record
from paceline_bench.results.rows import Row, Summary, as_run_folder, read_summary
from paceline_bench.results.summary import cell_records

KEYS = ["id", "case", "engine", "test_name", "valid"]
RATIO_COLUMNS = [
    *("id", "case", "metric", "engine", "against", "ratio", "low", "high", "verdict"),
    *("precision", "against_precision"),
]
RECOMMENDATION_COLUMNS = [
    *("test_name", "engine", "load", "verdict", "metric", "value"),
    *("runner_up", "ratio", "low", "high", "tied", "command"),
]
REQUEST_COLUMNS = [
    *("repeat", "due_s", "sent_s", "end_s", "wait_ms", "ttft_ms", "tpot_ms", "max_itl_ms", "e2el_ms"),
    *("input_tokens", "output_tokens", "error"),
    *("session", "turn", "cached_tokens", "reusable_tokens", "measured"),
]


@dataclass(repr=False)
class Run:
    """`rows`, `requests`, `samples`, `ratios` and `recommendations` are tidy frames.

    Those and `folder` are public.
    """

    folder: Path
    summary: Summary

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Open the folder that `bench run` wrote, which its `summary.json` may stand for."""
        path = as_run_folder(Path(folder).expanduser())
        return cls(path, read_summary(path))

    def __repr__(self) -> str:
        return f"<run {self.summary.run.name!r} of {self.summary.run.started}: {len(self.summary.rows)} rows>"

    @cached_property
    def rows(self) -> pd.DataFrame:
        """One line for each combination of engine, test and swept values."""
        return pd.DataFrame([self._flat(row) for row in self.summary.rows])

    @cached_property
    def requests(self) -> pd.DataFrame:
        """One line for each timed request. Latencies are NaN where it failed."""
        frames = [
            pd.DataFrame(_keys(row) | {"repeat": record.info.repeat} | _request_columns(record))
            for row in self.summary.rows
            for record in self.records.get(row.id, [])
            if record.requests is not None
        ]
        return (
            pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=KEYS + REQUEST_COLUMNS)
        )

    @cached_property
    def samples(self) -> pd.DataFrame:
        """One line for each question of an accuracy test."""
        lines = [
            _keys(row) | question.model_dump()
            for row in self.summary.rows
            for question in self.questions[row.id]
        ]
        return pd.DataFrame(lines, columns=[*KEYS, *Question.model_fields])

    @cached_property
    def ratios(self) -> pd.DataFrame:
        """One line for each engine against the suite's baseline, or for the fastest against each other."""
        lines = [_ratio_line(each) for ranking in self.rankings for each in ranking.ratios]
        return pd.DataFrame(lines, columns=RATIO_COLUMNS)

    @cached_property
    def recommendations(self) -> pd.DataFrame:
        """One line for each timed test, if the suite has a goal. `engine` is missing where none qualifies."""
        lines = list(map(_recommendation_line, self.summary.recommendations))
        return pd.DataFrame(lines, columns=RECOMMENDATION_COLUMNS)

    @cached_property
    def records(self) -> dict[str, list[Record]]:
        if not (self.folder / "run.json").exists():  # Results converted from vLLM's have only a summary.
            return {}
        by_cell = {
            row.id: cell_records(self.folder, row, self.summary.run.suite) for row in self.summary.rows
        }
        self.require_passes({id: len(passes) for id, passes in by_cell.items()})
        return by_cell

    @cached_property
    def questions(self) -> dict[str, list[Question]]:
        return {row.id: read_answers(row, self.folder) for row in self.summary.rows}

    @cached_property
    def rankings(self) -> list[Ranking]:
        return rankings(self.summary)

    @cached_property
    def baseline(self) -> str | None:
        return baseline_engine(self.summary, self.rankings)

    @cached_property
    def shares(self) -> dict[str, float]:
        valid = {row.id: self.records.get(row.id, []) for row in self.summary.rows if row.valid}
        found = {
            id: roofline_share(records, self.summary.run, self.ceilings) for id, records in valid.items()
        }
        return {id: value for id, value in found.items() if value is not None}

    @cached_property
    def accuracy_comparisons(self) -> list[Comparison]:
        return accuracy_comparisons(self.summary, self.questions)

    @cached_property
    def ceilings(self) -> StoredCeilings:
        return read_ceilings(self.folder)

    @cached_property
    def ceilings_read_low(self) -> bool:
        disturbed = any(found.disturbed for found in self.ceilings.devices.values())
        return disturbed or max(self.shares.values(), default=0) > 1

    def require_passes(self, held: dict[str, int]) -> None:
        """Refuse a run that has lost records. `held` says how many each row still has."""
        if lost := [row.id for row in self.summary.rows if held.get(row.id, 0) < len(row.repeats)]:
            raise BadInput(
                f"{self.folder / 'records'} lacks passes of {lost[0]} that summary.json counts: "
                "restore them, or delete summary.json and run `bench report` to go on without them"
            )

    @cached_property
    def _outcomes(self) -> dict[str, str]:
        settings = (each for found in self.summary.recommendations for each in found.settings)
        return {id: each.outcome.code for each in settings for id in each.rows}

    def _flat(self, row: Row) -> dict[str, Any]:
        metrics = row.metrics
        figures = {k: v for k, v in metrics.items() if isinstance(v, str) or value_of(metrics, k) is not None}
        at_most = [CEILINGS_READ_LOW] if self.ceilings_read_low and row.id in self.shares else []
        swept = {name: np.inf if value == "inf" else value for name, value in row.swept.items()}
        return (
            _keys(row)
            | {"type": row.type, "model": row.model, "status": row.status}
            | (
                {"synthetic_acceptance_length": length}
                if (length := row.server.synthetic_acceptance_length)
                else {}
            )
            | swept
            | figures
            | ({"outcome": self._outcomes[row.id]} if row.id in self._outcomes else {})
            | {"roofline_share": self.shares.get(row.id, np.nan)}
            | {"problems": " ".join(row.problems), "notes": " ".join(row.notes + at_most)}
        )


def _keys(row: Row) -> dict[str, Any]:
    return {key: getattr(row, key) for key in KEYS}


def _recommendation_line(found: Recommendation) -> dict[str, Any]:
    margin = found.margin.model_dump(exclude={"verdict"}, exclude_none=True) if found.margin else {}
    return found.model_dump(include=set(RECOMMENDATION_COLUMNS)) | margin


def _ratio_line(comparison: Comparison) -> dict[str, Any]:
    assert comparison.ratio
    row, baseline = comparison.row, comparison.baseline
    low, high = comparison.ratio.interval or (np.nan, np.nan)
    return {
        "id": row.id,
        "case": row.case,
        "metric": comparison.metric,
        "engine": row.engine,
        "against": baseline.engine,
        "ratio": comparison.ratio.value,
        "low": low,
        "high": high,
        "verdict": comparison.verdict,
        "precision": row.server.precision,
        "against_precision": baseline.server.precision,
    }


def _request_columns(record: Record) -> dict[str, np.ndarray]:
    requests = record.requests
    assert requests is not None
    knows_hits = not record.info.client or record.info.client.reports_cached_tokens
    return {
        "due_s": requests.due,
        "sent_s": requests.sent,
        "end_s": requests.end,
        "wait_ms": 1e3 * (requests.sent - requests.due),
        "ttft_ms": 1e3 * requests.ttft,
        "tpot_ms": 1e3 * requests.tpot,
        "max_itl_ms": 1e3 * np.where(requests.ok & (requests.gap_counts > 0), requests.longest_gap, np.nan),
        "e2el_ms": 1e3 * requests.e2el,
        "input_tokens": requests.input_tokens,
        "output_tokens": requests.output_tokens,
        "error": requests.error,
        "session": requests.session,
        "turn": requests.turn,
        "cached_tokens": np.where(knows_hits, requests.cached_tokens, np.nan),
        "reusable_tokens": np.where(requests.reusable_tokens < 0, np.nan, requests.reusable_tokens),
        "measured": is_measured(record),
    }
