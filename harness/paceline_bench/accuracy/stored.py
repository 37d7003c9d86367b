"""The files under a run's `samples/`: every question and reply of its untimed tests."""

import gzip
import zlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, PlainSerializer

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.results.records import Stored, file_stem, parse_stored
from paceline_bench.suite.accuracy import FidelityLimits


class Question(BaseModel):
    task: str
    doc_id: int
    doc_hash: str
    prompt: str
    target: str
    reply: str
    """The generated text, and then any tool calls as JSON. For a log-likelihood task, the values."""
    answer: str
    """What the task's filter took from the reply."""
    score: float | None
    """None where a metric has no value for one question, as with perplexity."""
    cut: bool
    """Whether the reply reached the token limit."""
    prompt_tokens: int | None
    faults: dict[str, str] = {}
    """Only for `tool_calls`: by metric, why the reply failed that check."""
    streamed_reply: str | None = None
    """Only for `tool_calls`: the streamed reply, where it differs."""


class Questions(BaseModel):
    version: Literal[1] = 1
    questions: list[Question]


class Generation(BaseModel):
    """Tokens after a context, with the log-probabilities that a server gave them."""

    group: Literal["alone", "batched", "text"]
    """Generated one request at a time, generated in a batch, or given as a text to score."""
    context: list[int]
    tokens: list[int]
    logprobs: list[Annotated[float, PlainSerializer(lambda value: round(value, 7))]]
    """Rounded: further digits are noise in float32, and would take a quarter of the file."""
    top_texts: list[str] = []
    """Only for `text`: at each position, the text of the token that the server would have chosen."""


class Generations(BaseModel):
    version: Literal[1] = 1
    reference: str
    """The model that the generations are checked against."""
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
