"""Replays the times, lengths and shared prefixes of Azure, BurstGPT and Mooncake traces."""

import heapq
import re
from datetime import UTC, datetime
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_REQUESTS, MAX_TOKENS
from paceline_bench.userfiles import TableRow, read_table
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.source import Source, check_size

CHECKED_FOR_ORDER = 1000


class Format(NamedTuple):
    input_column: str
    output_column: str
    seconds_per_unit: float


FORMATS = {
    "azure": Format("ContextTokens", "GeneratedTokens", 1),
    "burstgpt": Format("Request tokens", "Response tokens", 1),
    "mooncake": Format("input_length", "output_length", 0.001),
}


class Arrival(NamedTuple):
    at_s: float
    input_len: int
    output_len: int
    hash_ids: list[int | str]
    where: str


def _seconds(row: TableRow, dataset: str) -> float:
    if dataset != "azure":
        return row.number("timestamp") * FORMATS[dataset].seconds_per_unit
    text = str(row.get("timestamp")).strip()
    try:
        # With the year first, no order of day and month is in doubt; without seconds, the timing is lost.
        year, month, day, rest = re.findall(
            r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)[ T]+(\d\d?:\d\d:\d\d.*)", text
        )[0]
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2} {'0' * (rest[1] == ':')}{rest}")
    except (IndexError, ValueError):
        raise row.refuse("timestamp", "a time such as 2023-11-16 18:15:46.68, year first") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _arrival(row: TableRow, dataset: str) -> Arrival:
    hash_ids = row.get("hash_ids") if dataset == "mooncake" else []
    if not (isinstance(hash_ids, list) and all(isinstance(id_, int | str) for id_ in hash_ids)):
        raise row.refuse("hash_ids", "a list of whole numbers or strings")
    input_len, output_len = (row.count(column, 0, MAX_TOKENS) for column in FORMATS[dataset][:2])
    return Arrival(_seconds(row, dataset), input_len, output_len, hash_ids, row.where)


def read_trace(path: Path, dataset: str, count: int | None) -> list[Arrival]:
    """The earliest `count` rows, in order. Rows with no tokens are failed requests, and are left out."""
    rows = read_table(path, ["timestamp", *FORMATS[dataset][:2]])
    served = (each for row in rows if (each := _arrival(row, dataset)).input_len and each.output_len)
    wanted = count or MAX_REQUESTS + 1
    start = list(islice(served, wanted + CHECKED_FOR_ORDER))
    # Public traces have millions of rows, so the rest is read only if the start is out of order.
    in_order = all(one.at_s <= after.at_s for one, after in pairwise(start))
    arrivals = heapq.nsmallest(wanted, start if in_order else chain(start, served), lambda each: each.at_s)
    if not 0 < len(arrivals) <= MAX_REQUESTS:
        raise BadInput(
            f"{path} must have from 1 to {MAX_REQUESTS:,} requests; num_prompts takes the first ones"
        )
    if len(arrivals) < (count or 0):
        raise BadInput(f"{path} has {len(arrivals)} requests, fewer than the {count} that the test needs")
    return arrivals


def replay(source: Source) -> list[Request]:
    workload = source.workload
    arrivals = read_trace(cast(Path, workload.path), workload.dataset, source.count)
    check_size(sum(arrival.input_len for arrival in arrivals))
    outputs = [arrival.output_len for arrival in arrivals]
    if workload.output_len:
        outputs = source.lengths(workload.output_len, len(arrivals))
    block_len, blocks = workload.block_len or 1, dict[int | str, np.ndarray]()
    check_size(len({id_ for arrival in arrivals for id_ in arrival.hash_ids}) * block_len)
    requests = []
    for arrival, output in zip(arrivals, outputs, strict=True):
        if arrival.hash_ids and abs(len(arrival.hash_ids) * block_len - arrival.input_len) >= block_len:
            raise BadInput(
                f"{arrival.where}: {len(arrival.hash_ids)} hash_ids for {arrival.input_len} tokens are not "
                f"blocks of {block_len}; set block_len (in vLLM, timed_trace_chunk_hash_size) to the trace's"
            )
        length = max(1, arrival.input_len - source.vocabulary.added)
        hash_ids = arrival.hash_ids[: -(-length // block_len)]
        blocks |= {id_: source.words(block_len) for id_ in hash_ids if id_ not in blocks}
        shared = np.concatenate([source.words(0), *(blocks[id_] for id_ in hash_ids)])[:length]
        at_s = (arrival.at_s - arrivals[0].at_s) / (workload.speedup or 1)
        requests.append(source.request(output, shared, source.own_words(length - len(shared)), at_s=at_s))
    return requests
