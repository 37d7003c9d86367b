"""Two accuracy rows, question by question."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Self

from paceline_bench.accuracy.stored import Question, Questions, read_samples, samples_path
from paceline_bench.compare.rankings import by_case
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import sign_test

Pair = tuple[Question, Question]


@dataclass
class Flips:
    first: Row
    second: Row
    shared: int
    first_better: list[Pair]
    second_better: list[Pair]
    mismatches: list[str]
    """The ways in which the two were not asked the same thing."""

    @classmethod
    def between(
        cls, first: Row, first_asked: list[Question], second: Row, second_asked: list[Question]
    ) -> Self:
        known = {(q.task, q.doc_id, q.doc_hash): q for q in second_asked}
        pairs = [(q, known[key]) for q in first_asked if (key := (q.task, q.doc_id, q.doc_hash)) in known]
        mismatches = [
            f"{label} {first.metrics.get(key)} against {second.metrics.get(key)}"
            for key, label in (
                ("score_metric", "metric"),
                ("asked_through", "route"),
                ("chat_template", "template"),
            )
            if first.metrics.get(key) != second.metrics.get(key)
        ]
        if len(pairs) < max(len(first_asked), len(second_asked)):
            mismatches.append(f"only {len(pairs)} questions in common")
        counts = [(a.prompt_tokens, b.prompt_tokens) for a, b in pairs if a.prompt_tokens and b.prompt_tokens]
        if any(a != b for a, b in counts):
            mismatches.append("{:,} against {:,} prompt tokens".format(*map(sum, zip(*counts, strict=True))))
        elif any(a.prompt != b.prompt for a, b in pairs):
            mismatches.append("different prompts")
        sign = 1 if first.shown_score.higher_is_better else -1
        leads = [
            (sign * (a.score - b.score), (a, b))
            for a, b in pairs
            if a.score is not None and b.score is not None
        ]
        better, worse = [pair for lead, pair in leads if lead > 0], [pair for lead, pair in leads if lead < 0]
        return cls(first, second, len(leads), better, worse, mismatches)

    @property
    def p_value(self) -> float | None:
        """One-sided; None where the two cannot be tested."""
        if self.mismatches or not self.shared:
            return None
        return sign_test(len(self.first_better), len(self.second_better))

    @property
    def first_leads(self) -> bool:
        return len(self.first_better) > len(self.second_better)


def questions_of(row: Row, folder: Path) -> list[Question]:
    """A valid score must have its questions: without them, a fall in accuracy would pass untested."""
    stored = "score" in row.metrics and (row.valid or samples_path(folder, row.id).exists())
    return read_samples(folder, row.id, Questions).questions if stored else []


def flips_between_engines(rows: Iterable[Row], questions: dict[str, list[Question]]) -> list[Flips]:
    """Of every pair of up to four engines; of more, each against the first."""
    return [
        Flips.between(first, questions[first.id], second, questions[second.id])
        for rivals in by_case(row for row in rows if row.valid and questions.get(row.id)).values()
        for first, second in (
            combinations(rivals, 2) if len(rivals) <= 4 else ((rivals[0], row) for row in rivals[1:])
        )
    ]
