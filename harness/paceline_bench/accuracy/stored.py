"""What the accuracy and fidelity tests keep beside a run's records: every question and reply."""

import gzip
import zlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, PlainSerializer

from paceline_bench.errors import BadInput
from paceline_bench.results.records import Stored, file_stem, parse_stored, write_whole
from paceline_bench.suite.accuracy import FidelityLimits


class Question(BaseModel):
    task: str
    doc_id: int
    doc_hash: str
    prompt: str
    target: str
    reply: str
    """As generated; for a log-likelihood task, the values."""
    answer: str
    """What the task's filter took from the reply."""
    score: float | None
    """None where a metric has no value for one question, as with perplexity."""
    cut: bool
    prompt_tokens: int | None


class Questions(BaseModel):
    version: Literal[1] = 1
    questions: list[Question]


class Generation(BaseModel):
    """Tokens after a context, with the log-probabilities that a server gave them."""

    group: Literal["alone", "batched", "text"]
    context: list[int]
    tokens: list[int]
    logprobs: list[Annotated[float, PlainSerializer(lambda value: round(value, 7))]]
    """Further digits are noise in float32, and would be a quarter of the file."""
    top_texts: list[str] = []
    """For `text`, where the tokens were given: the token that the server would have chosen."""


class Generations(BaseModel):
    version: Literal[1] = 1
    reference: str
    limits: FidelityLimits | None
    timed_samples: int
    generations: list[Generation]


def samples_path(folder: Path, cell_id: str) -> Path:
    return folder / "samples" / f"{file_stem(cell_id)}.json.gz"


def write_samples(folder: Path, cell_id: str, samples: Questions | Generations) -> None:
    write_whole(samples_path(folder, cell_id), gzip.compress(samples.model_dump_json().encode(), mtime=0))


def read_samples(folder: Path, cell_id: str, kind: type[Stored]) -> Stored:
    path = samples_path(folder, cell_id)
    try:
        return parse_stored(gzip.decompress(path.read_bytes()), kind, path)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{path} is damaged: {error}") from None
