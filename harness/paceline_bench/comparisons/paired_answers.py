"""Pairs two accuracy rows question by question, and finds the discordant pairs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from paceline_bench.accuracy.stored import Question, Questions, read_samples, samples_path
from paceline_bench.results.rows import Row

Pair = tuple[Question, Question]
"""One question, as the row answered it and as the baseline did."""
ASKED_HOW = {"score_metric": "metric", "asked_through": "route", "chat_template": "template"}


@dataclass(kw_only=True)
class PairedAnswers:
    scored: int
    """How many questions have a score on both sides."""
    gained: list[Pair]
    lost: list[Pair]
    """The discordant pairs: those on which the row scored better than the baseline, and worse."""
    mismatches: list[str]
    """The ways in which the two were not asked the same thing."""

    @classmethod
    def between(
        cls, row: Row, answers: list[Question], baseline: Row, baseline_answers: list[Question]
    ) -> Self:
        """One row in two runs may count the same prompts differently: a lost BOS is a regression."""
        known = {(q.task, q.doc_id, q.doc_hash): q for q in baseline_answers}
        pairs = [(q, known[key]) for q in answers if (key := (q.task, q.doc_id, q.doc_hash)) in known]
        mismatches = [
            f"{label} {row.metrics.get(key)} against {baseline.metrics.get(key)}"
            for key, label in ASKED_HOW.items()
            if row.metrics.get(key) != baseline.metrics.get(key)
        ]
        if len(pairs) < max(len(answers), len(baseline_answers)):
            mismatches.append(f"only {len(pairs)} questions in common")
        counts = [(a.prompt_tokens, b.prompt_tokens) for a, b in pairs if a.prompt_tokens and b.prompt_tokens]
        if row.id != baseline.id and any(a != b for a, b in counts):
            mismatches.append("{:,} against {:,} prompt tokens".format(*map(sum, zip(*counts, strict=True))))
        elif any(a.prompt != b.prompt for a, b in pairs):
            mismatches.append("different prompts")
        sign = 1 if row.shown_score.higher_is_better else -1
        gains = [
            (sign * (a.score - b.score), (a, b))
            for a, b in pairs
            if a.score is not None and b.score is not None
        ]
        return cls(
            scored=len(gains),
            gained=[pair for gain, pair in gains if gain > 0],
            lost=[pair for gain, pair in gains if gain < 0],
            mismatches=mismatches,
        )


def read_answers(row: Row, folder: Path) -> list[Question]:
    """Read a row's questions. A valid score must have them, or a fall in accuracy would pass untested."""
    stored = "score" in row.metrics and (row.valid or samples_path(folder, row.id).exists())
    return read_samples(folder, row.id, Questions).questions if stored else []
