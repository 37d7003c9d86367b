"""Replays the times, lengths and shared prefixes of Azure, BurstGPT and Mooncake traces."""

import heapq
import re
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_REQUESTS, MAX_TOKENS
from paceline_bench.suite.overrides import as_value
from paceline_bench.workloads.factory import RequestFactory, check_total_tokens
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.tables import TableRow, read_table

ROWS_CHECKED_FOR_ORDER = 1000
# Dates whose order of day and month is not in doubt, as that of 01/02/2024 is. Without seconds, a trace's
# timing is lost.
DATE_AND_TIME = re.compile(
    r"""( \d{4} [-/.] (0?[1-9]|1[0-2]) [-/.] \d\d?                     # 2023-11-16
        | (?P<day_first> \d\d? \. (0?[1-9]|1[0-2]) \. \d{4} )          # 16.11.2023
        | (\d\d? [-\ ] [A-Za-z]{3,9} | [A-Za-z]{3,9} \ \d\d?,?) [-\ ] \d{4}  # 16 Nov 2023, Nov 16, 2023
        ) [\ T]+ \d\d?:\d\d:\d\d .{0,30}""",
    re.VERBOSE,
)


class TraceFormat(NamedTuple):
    input_column: str
    output_column: str
    seconds_per_unit: float | None
    """None if the timestamps are dates."""


FORMATS = {
    "azure": TraceFormat("ContextTokens", "GeneratedTokens", seconds_per_unit=None),
    "burstgpt": TraceFormat("Request tokens", "Response tokens", seconds_per_unit=1),
    "mooncake": TraceFormat("input_length", "output_length", seconds_per_unit=0.001),
}


class Arrival(NamedTuple):
    at_s: float
    input_len: int
    output_len: int
    hash_ids: list[int | str]
    """One id for each block of the prompt. Requests share the blocks whose ids are equal."""
    where: str


def _date_in_seconds(row: TableRow) -> float:
    import pandas as pd  # Slow to import, and only this format needs it.

    text = str(row.get("timestamp")).strip()
    # After a zone's name, pandas would reverse the offset, as POSIX does.
    text = re.sub(r"(UTC|GMT) ?(?=[-+])", "", text, flags=re.I)
    expected = "a time such as 2023-11-16 18:15:46.68 or 16 Nov 2023 18:15:46"
    if not (form := DATE_AND_TIME.fullmatch(text)):
        raise row.error("timestamp", expected)
    try:
        moment = pd.to_datetime(text, dayfirst=True) if form["day_first"] else pd.Timestamp(text)
        return moment.timestamp()
    except ValueError:
        raise row.error("timestamp", expected) from None


def _arrival(row: TableRow, dataset: str) -> Arrival:
    trace_format = FORMATS[dataset]
    hash_ids = row.get("hash_ids") if dataset == "mooncake" else []
    if isinstance(hash_ids, str):  # A CSV file holds the list as text.
        hash_ids = as_value(hash_ids)
    if not (isinstance(hash_ids, list) and all(isinstance(id_, int | str) for id_ in hash_ids)):
        raise row.error("hash_ids", "a list of whole numbers or strings")
    unit = trace_format.seconds_per_unit
    return Arrival(
        input_len=row.integer(trace_format.input_column, 0, MAX_TOKENS),
        output_len=row.integer(trace_format.output_column, 0, MAX_TOKENS),
        at_s=row.number("timestamp") * unit if unit else _date_in_seconds(row),
        hash_ids=hash_ids,
        where=row.where,
    )


def read_trace(path: Path, dataset: str, count: int | None) -> list[Arrival]:
    """Return the earliest `count` requests, in order. Rows with no tokens failed, and are left out."""
    trace_format = FORMATS[dataset]
    rows = read_table(path, ["timestamp", trace_format.input_column, trace_format.output_column])
    every_arrival = (_arrival(row, dataset) for row in rows)
    served = (arrival for arrival in every_arrival if arrival.input_len and arrival.output_len)
    wanted = count or MAX_REQUESTS + 1
    head = list(islice(served, wanted + ROWS_CHECKED_FOR_ORDER))
    # Public traces have millions of rows, so the rest is read only if the first rows are out of order.
    in_order = all(earlier.at_s <= later.at_s for earlier, later in pairwise(head))
    arrivals = heapq.nsmallest(wanted, head if in_order else chain(head, served), key=lambda each: each.at_s)
    if not 0 < len(arrivals) <= MAX_REQUESTS:
        raise BadInput(
            f"{path} must have from 1 to {MAX_REQUESTS:,} requests; num_prompts takes the first ones"
        )
    if len(arrivals) < (count or 0):
        raise BadInput(f"{path} has {len(arrivals)} requests, fewer than the {count} that the test needs")
    return arrivals


def replay(factory: RequestFactory) -> list[Request]:
    """Build random prompts with the trace's lengths and times. Blocks with equal ids get equal tokens."""
    workload = factory.workload
    arrivals = read_trace(cast(Path, workload.path), workload.dataset, factory.count)
    check_total_tokens(sum(arrival.input_len for arrival in arrivals))
    output_lens = [arrival.output_len for arrival in arrivals]
    if workload.output_len:
        output_lens = factory.sample_lengths(workload.output_len, len(arrivals))
    block_len = workload.block_len or 1
    check_total_tokens(len({id_ for arrival in arrivals for id_ in arrival.hash_ids}) * block_len)
    blocks: dict[int | str, np.ndarray] = {}
    requests = []
    for arrival, output_len in zip(arrivals, output_lens, strict=True):
        if arrival.hash_ids and abs(len(arrival.hash_ids) * block_len - arrival.input_len) >= block_len:
            raise BadInput(
                f"{arrival.where}: {len(arrival.hash_ids)} hash_ids for {arrival.input_len} tokens are not "
                f"blocks of {block_len}; set block_len (in vLLM, timed_trace_chunk_hash_size) to the trace's"
            )
        length = max(1, arrival.input_len - factory.vocabulary.num_special_tokens)
        hash_ids = arrival.hash_ids[: -(-length // block_len)]
        blocks |= {id_: factory.random_words(block_len) for id_ in hash_ids if id_ not in blocks}
        prefix = np.concatenate([factory.random_words(0), *(blocks[id_] for id_ in hash_ids)])[:length]
        suffix = factory.random_suffix(length - len(prefix))
        at_s = (arrival.at_s - arrivals[0].at_s) / (workload.speedup or 1)
        requests.append(factory.request(output_len, prefix, suffix, at_s=at_s))
    return requests
