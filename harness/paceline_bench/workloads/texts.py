"""Prompts of real text: ShareGPT, a poem's lines, the user's file, a Hugging Face data set."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_REQUESTS, MAX_TOKENS
from paceline_bench.userfiles import SURROGATE, TableRow, column_key, read_table, read_text
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.source import Source, check_size

TAG_WORDS = 3
DEFAULT_OUTPUT_LEN = 256
LIMIT_COLUMNS = ("output_tokens", "output_len", "max_tokens")
INSTRUCTION = "Pick as many lines as you can from these poem lines:\n"


class Entry(NamedTuple):
    text: str
    output_len: int


def _requests(source: Source, entries: list[Entry]) -> list[Request]:
    """Cycles through the entries. Each round opens with words of its own, so no cache has seen it."""
    count, vocabulary = source.count or len(entries), source.vocabulary
    check_size(sum(len(entry.text) for entry in entries) * count // len(entries) // 4)
    texts: list[str] = []
    while len(texts) < count:
        tag = vocabulary.decode(source.words(TAG_WORDS)) + "\n" if source.workload.fresh else ""
        texts += [tag + entry.text for entry in entries[: count - len(texts)]]
    fixed = source.workload.output_len
    outputs = (
        source.lengths(fixed, count)
        if fixed
        else [entries[n % len(entries)].output_len for n in range(count)]
    )
    requests = [source.request(*pair) for pair in zip(outputs, vocabulary.encode(texts), strict=True)]
    for request, text in zip(requests, texts, strict=True):
        request.text = text
    return requests


def _turns(row: TableRow, column: str, leave_out: tuple[str, ...] = ()) -> list[str]:
    """The first two turns of a conversation, in ShareGPT's form or OpenAI's."""
    try:
        turns = (turn for turn in row.get(column) if turn.get("from", turn.get("role")) not in leave_out)
        return [turn.get("value", turn.get("content")) + "" for turn in islice(turns, 2)]
    except (TypeError, AttributeError):
        raise row.refuse(column, 'a list of turns such as {"value": "..."}') from None


@lru_cache(maxsize=1)
def _exchanges(path: Path, modified_ns: int) -> list[list[str]]:
    found = (_turns(row, "conversations") for row in read_table(path, ["conversations"]))
    return [turns for turns in found if len(turns) == 2 and not any(map(SURROGATE.search, turns))]


def sharegpt(source: Source) -> list[Request]:
    """vLLM's rule: the first turn is the prompt, and the second gives the output's length."""
    workload = source.workload
    path = cast(Path, workload.path)
    exchanges, entries = _exchanges(path, path.is_file() and path.stat().st_mtime_ns), []
    for index in source.shape.permutation(len(exchanges)):
        prompt, answer = map(len, source.vocabulary.encode(exchanges[index]))
        answer = workload.output_len if isinstance(workload.output_len, int) else answer
        if (
            4 <= prompt <= 1024
            and prompt + answer + 2 * TAG_WORDS <= 2048
            and (answer >= 4 or workload.output_len)
        ):
            entries.append(Entry(exchanges[index][0], answer))
        if len(entries) == source.count:
            break
    if not entries:
        raise BadInput(f"{workload.path} has no conversation of two turns with 4 to 1024 tokens in the first")
    return _requests(source, entries)


def sonnet(source: Source) -> list[Request]:
    """An instruction and the file's first lines, which are shared, then random lines up to the length."""
    workload, vocabulary, count = source.workload, source.vocabulary, cast(int, source.count)
    lines = [
        line.rstrip() + "\n" for line in read_text(cast(Path, workload.path)).splitlines() if line.strip()
    ]
    if not lines:
        raise BadInput(f"{workload.path} has no text")
    instruction, *encoded = vocabulary.encode([INSTRUCTION, *lines])
    tag = source.words(TAG_WORDS if workload.fresh else 0)
    prefix = np.resize(np.concatenate([tag, instruction, *encoded]), cast(int, workload.prefix_len))
    inputs, sizes = source.lengths(workload.input_len, count), np.array(list(map(len, encoded)))
    shortest = max(1, sizes.min())
    check_size(sum(inputs))
    requests = []
    for length, output in zip(inputs, source.lengths(workload.output_len, count), strict=True):
        if (room := length - len(prefix) - vocabulary.added) < 1:
            raise BadInput(f"sonnet's input_len {length} leaves no room after prefix_len {len(prefix)}")
        picks = source.content.integers(len(encoded), size=room // shortest + 1)
        drawn = [encoded[n] for n in picks[: sizes[picks].cumsum().searchsorted(room) + 1]]
        own = np.concatenate([source.words(TAG_WORDS if len(prefix) < TAG_WORDS else 0), *drawn])
        requests.append(source.request(output, prefix, own[:room]))
    return requests


def _entries(rows: Iterable[TableRow], column: str, name: object) -> list[Entry]:
    entries = []
    for row in rows:
        text = row.get(column)
        if isinstance(text, list):
            text = next(iter(_turns(row, column, leave_out=("system", "developer"))), None)
        if not isinstance(text, str):
            raise row.refuse(column, f"text (the columns are {', '.join(row.cells)})")
        if SURROGATE.search(text):
            raise BadInput(f"{row.where}: {column} holds half of a Unicode character")
        limit = next((key for key in LIMIT_COLUMNS if column_key(key) in row.cells), None)
        entries.append(Entry(text, row.count(limit, 1, MAX_TOKENS) if limit else DEFAULT_OUTPUT_LEN))
    if not 0 < len(entries) <= MAX_REQUESTS:
        raise BadInput(f"{name} must have from 1 to {MAX_REQUESTS:,} prompts")
    return entries


def user_file(source: Source) -> list[Request]:
    path, column = cast(Path, source.workload.path), cast(str, source.workload.prompt_column)
    rows = islice(read_table(path, [column]), source.count or MAX_REQUESTS + 1)
    return _requests(source, _entries(rows, column, path))


@lru_cache(maxsize=1)
def _hub_rows(
    name: str, subset: str | None, split: str, path: Path | None, count: int
) -> list[dict[str, Any]]:
    import datasets

    try:
        files = path and {split: str(path)}
        return list(
            datasets.load_dataset(name, subset, split=split, data_files=files, streaming=True).take(count)
        )
    except (OSError, ValueError) as error:
        raise BadInput(f"data set {name} cannot be loaded: {error}") from None


def hugging_face(source: Source) -> list[Request]:
    workload = source.workload
    found = _hub_rows(workload.name, workload.subset, workload.split, workload.path, source.count)
    rows = (TableRow.of(f"{workload.name}, row {number}", row) for number, row in enumerate(found, 1))
    return _requests(source, _entries(rows, cast(str, workload.prompt_column), workload.name))
