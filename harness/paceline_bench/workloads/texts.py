"""Prompts of real text: ShareGPT, a poem's lines, the user's file, a Hugging Face data set."""

import json
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_REQUESTS, MAX_TOKENS
from paceline_bench.suite.workload import Workload
from paceline_bench.userfiles import SURROGATE, read_text
from paceline_bench.workloads import conversations
from paceline_bench.workloads.csv_files import column_key
from paceline_bench.workloads.factory import RequestFactory, check_total_tokens
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.tables import TableRow, read_table

SALT_WORDS = 3
"""Random words in front of real text, so that no prefix cache has seen it."""
CHARS_PER_TOKEN = 4
DEFAULT_OUTPUT_LEN = 256
OUTPUT_LEN_COLUMNS = ("output_tokens", "output_len", "max_tokens")
SONNET_INSTRUCTION = "Pick as many lines as you can from these poem lines:\n"


class Prompt(NamedTuple):
    text: str
    output_len: int
    messages: list[conversations.Message] | None = None
    """Set if the prompt is a conversation; `text` is then its turns, joined."""
    tools: list[Any] | None = None


def draw_salt(factory: RequestFactory) -> str:
    return (
        factory.vocabulary.decode(factory.random_words(SALT_WORDS)) + "\n" if factory.workload.fresh else ""
    )


def _requests(factory: RequestFactory, prompts: list[Prompt]) -> list[Request]:
    """Make `factory.count` requests by cycling through the prompts, with a new salt for each cycle."""
    count, vocabulary = factory.count or len(prompts), factory.vocabulary
    characters = sum(len(prompt.text) for prompt in prompts) * count // len(prompts)
    check_total_tokens(characters // CHARS_PER_TOKEN)
    salted: list[tuple[str, Prompt]] = []
    while len(salted) < count:
        salt = draw_salt(factory)
        salted += [(salt, prompt) for prompt in prompts[: count - len(salted)]]
    if factory.workload.output_len:
        output_lens = factory.sample_lengths(factory.workload.output_len, count)
    else:
        output_lens = [prompt.output_len for _, prompt in salted]
    texts = [salt + prompt.text for salt, prompt in salted]
    requests = []
    for index, token_ids in enumerate(vocabulary.encode(texts)):
        salt, prompt = salted[index]
        request = factory.request(output_lens[index], token_ids)
        request.text, request.tools = texts[index], prompt.tools
        if prompt.messages:
            request.messages = conversations.with_prefix(prompt.messages, salt)
        requests.append(request)
    return requests


@lru_cache(maxsize=1)
def _first_two_turns(path: Path, modified_ns: int) -> list[list[str]]:
    """Return the first two texts of each ShareGPT conversation. `modified_ns` is part of the cache's key."""
    pairs = []
    for row in read_table(path, ["conversations"]):
        messages = conversations.read_messages(row, "conversations")
        texts = [conversations.message_text(message) for message in messages[:2]]
        if len(texts) == 2 and not any(map(SURROGATE.search, texts)):
            pairs.append(texts)
    return pairs


def sharegpt(factory: RequestFactory) -> list[Request]:
    """Sample as vLLM does: the first turn is the prompt, and the second gives the output's length."""
    workload = factory.workload
    path = cast(Path, workload.path)
    pairs = _first_two_turns(path, path.is_file() and path.stat().st_mtime_ns)
    prompts = []
    for index in factory.shape_rng.permutation(len(pairs)):
        input_len, output_len = map(len, factory.vocabulary.encode(pairs[index]))
        if isinstance(workload.output_len, int):
            output_len = workload.output_len
        if (
            4 <= input_len <= 1024
            and input_len + output_len + 2 * SALT_WORDS <= 2048
            and (output_len >= 4 or workload.output_len)
        ):
            prompts.append(Prompt(pairs[index][0], output_len))
        if len(prompts) == factory.count:
            break
    if not prompts:
        raise BadInput(f"{path} has no conversation of two turns with 4 to 1024 tokens in the first")
    return _requests(factory, prompts)


def sonnet(factory: RequestFactory) -> list[Request]:
    """Build prompts from a shared prefix (an instruction and the file's first lines) and random lines."""
    workload, vocabulary, count = factory.workload, factory.vocabulary, cast(int, factory.count)
    text = read_text(cast(Path, workload.path))
    lines = [line.rstrip() + "\n" for line in text.splitlines() if line.strip()]
    if not lines:
        raise BadInput(f"{workload.path} has no text")
    instruction, *line_ids = vocabulary.encode([SONNET_INSTRUCTION, *lines])
    salt = factory.random_words(SALT_WORDS if workload.fresh else 0)
    prefix = np.resize(np.concatenate([salt, instruction, *line_ids]), cast(int, workload.prefix_len))
    input_lens = factory.sample_lengths(workload.input_len, count)
    output_lens = factory.sample_lengths(workload.output_len, count)
    check_total_tokens(sum(input_lens))
    line_lens = np.array(list(map(len, line_ids)))
    shortest = max(1, line_lens.min())
    requests = []
    for input_len, output_len in zip(input_lens, output_lens, strict=True):
        suffix_len = input_len - len(prefix) - vocabulary.num_special_tokens
        if suffix_len < 1:
            raise BadInput(f"sonnet's input_len {input_len} leaves no room after prefix_len {len(prefix)}")
        picks = factory.content_rng.integers(len(line_ids), size=suffix_len // shortest + 1)
        needed = line_lens[picks].cumsum().searchsorted(suffix_len) + 1
        own_salt = factory.random_words(SALT_WORDS if len(prefix) < SALT_WORDS else 0)
        suffix = np.concatenate([own_salt, *(line_ids[pick] for pick in picks[:needed])])
        requests.append(factory.request(output_len, prefix, suffix[:suffix_len]))
    return requests


def user_file(factory: RequestFactory) -> list[Request]:
    """Send the rows of the user's file, in order."""
    path, column = cast(Path, factory.workload.path), cast(str, factory.workload.prompt_column)
    rows = islice(read_table(path, [column]), factory.count or MAX_REQUESTS + 1)
    return _requests(factory, _prompts(rows, column, path))


def hugging_face(factory: RequestFactory) -> list[Request]:
    """Send the first rows of a Hugging Face data set."""
    return _requests(factory, hub_prompts(factory.workload, factory.count))


def hub_prompts(workload: Workload, count: int | None) -> list[Prompt]:
    entries = _hub_rows(workload.name, workload.subset, workload.split, workload.path, count)
    rows = (TableRow.from_object(f"{workload.name}, row {n}", entry) for n, entry in enumerate(entries, 1))
    return _prompts(rows, cast(str, workload.prompt_column), workload.name)


@lru_cache(maxsize=8)
def _hub_rows(
    name: str, subset: str | None, split: str, path: Path | None, count: int
) -> list[dict[str, Any]]:
    import datasets

    try:
        data_files = path and {split: str(path)}
        dataset = datasets.load_dataset(name, subset, split=split, data_files=data_files, streaming=True)
        return list(dataset.take(count))
    except (OSError, ValueError) as error:
        raise BadInput(f"data set {name} cannot be loaded: {error}") from None


def _prompts(rows: Iterable[TableRow], column: str, origin: object) -> list[Prompt]:
    prompts = [_prompt(row, column) for row in rows]
    if not 0 < len(prompts) <= MAX_REQUESTS:
        raise BadInput(f"{origin} must have from 1 to {MAX_REQUESTS:,} prompts")
    return prompts


def _prompt(row: TableRow, column: str) -> Prompt:
    text, messages, tools = row.get(column), None, None
    if isinstance(text, list):
        messages = conversations.without_final_reply(conversations.read_messages(row, column))
        if not messages:
            raise row.error(column, "a conversation with a turn that the assistant can reply to")
        tools = row.get("tools") if isinstance(row.get("tools"), list) else None
        text = conversations.as_plain_text(messages, tools)
    if not isinstance(text, str):
        raise row.error(column, f"text (the columns are {', '.join(row.cells)})")
    if SURROGATE.search(text) or (messages and SURROGATE.search(json.dumps(messages, ensure_ascii=False))):
        raise BadInput(f"{row.where}: {column} holds half of a Unicode character")
    len_column = next((name for name in OUTPUT_LEN_COLUMNS if column_key(name) in row.cells), None)
    output_len = row.integer(len_column, 1, MAX_TOKENS) if len_column else DEFAULT_OUTPUT_LEN
    return Prompt(text, output_len, messages, tools or None)
