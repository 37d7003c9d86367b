"""Whether a pass can be believed. A problem makes its row invalid; a note stands beside its figures."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from paceline_bench.results.metrics import is_scheduled, rate_of
from paceline_bench.results.records import DTYPES, GENERATING, PassInfo, Record, Requests
from paceline_bench.results.rows import Row

PROMPT_TOLERANCE = 0.1
TEMPLATE_TOKENS = {"chat": 256, "rerank": np.inf}
"""What a server's template may add to a prompt."""
SATURATED = 0.9
LATE_MEDIAN_S, LATE_TAIL_S = 0.01, 0.05
MOST_NAMED = 6
"""Engines in one note; a sweep can put thousands in a case."""


def client_lag(record: Record) -> str | None:
    """Says how the client fell behind, if it did."""
    requests, client = record.requests, record.info.client
    if requests is None or client is None:
        return None
    # The way to a distant server takes time, but connecting for longer than that is falling behind too.
    connecting = np.nan_to_num(requests.sent - requests.taken)
    late = requests.taken - requests.ready + np.maximum(0, connecting - 2 * client.connect_s)
    median, tail = np.nanpercentile(late, [50, 90])
    duration, scheduled = np.nanmax(requests.end), is_scheduled(requests, record)
    if scheduled and (median > LATE_MEDIAN_S or tail > LATE_TAIL_S):
        how = f"it sent {rate_of(requests.sent) or 0:.1f} requests/s of a target of "
        how += f"{rate_of(requests.due):.1f}, a tenth of them over {tail * 1000:.0f} ms late"
    elif not scheduled and tail > max(LATE_TAIL_S, 0.25 * duration):
        how = f"sending took {tail:.2f} s of {duration:.2f}"
    elif client.cpu_share > SATURATED and duration > 0.5:
        how = f"it used {client.cpu_share:.0%} of a core"
    else:
        return None
    if np.percentile(connecting, 90) > tail / 2 > 0.005:
        how += ", mostly in opening connections, which a server may also be slow to accept"
    return f"The load was limited by the client, which fell behind: {how}."


def _against(odd: np.ndarray, got: np.ndarray, wanted: np.ndarray) -> str:
    return f"{got[odd].mean():.5g} tokens against {wanted[odd].mean():.5g}"


def _wrong_prompts(info: PassInfo, requests: Requests, far: bool) -> Iterator[str]:
    counted, sent = requests.input_tokens, requests.wanted_input
    room, template = np.maximum(2, PROMPT_TOLERANCE * sent), TEMPLATE_TOKENS.get(info.cell.endpoint or "", 0)
    is_far = (counted < sent - room) | (counted > sent + room + template)
    odd = requests.ok & (sent > 0) & (is_far if far else ~is_far & (counted != sent) & (not template))
    if odd.any():
        lengths = _against(odd, counted, sent)
        yield f"The server counted another length for {odd.sum()} prompts: {lengths} sent."


def _problems(info: PassInfo, requests: Requests) -> Iterator[str]:
    for cause, count in Counter(requests.error[~requests.ok].tolist()).most_common():
        message = info.error_messages.get(cause, "").strip()
        yield f"{count} of {len(requests)} requests failed ({cause}): {message}"
    got, wanted = requests.output_tokens, requests.wanted_output
    checked = requests.ok & (wanted > 0)
    # Counting a reply's text again can merge or split a few tokens.
    slack = np.where(requests.estimated, np.maximum(2, 0.1 * wanted), 0)
    shorter = checked & (got < wanted - slack) & bool(info.client and info.client.forced_length)
    for odd, how in ((shorter, "shorter"), (checked & (got > wanted + slack), "longer")):
        if odd.any():
            which = f"{odd.sum()} of {requests.ok.sum()} outputs were {how} than asked for"
            yield f"{which}, so the work is unequal: {_against(odd, got, wanted)}."
    yield from _wrong_prompts(info, requests, far=True)


def _notes(info: PassInfo, requests: Requests) -> Iterator[str]:
    if not (ok := requests.ok).any() or info.client is None:
        return
    yield from _wrong_prompts(info, requests, far=False)
    if requests.estimated[ok].any():
        yield "Token counts are estimates from the tokenizer: the server reported no usage."
    if info.cell.endpoint == "completions":
        if info.client.prompts_as == "text":
            yield "Prompts were sent as text: the server takes no token ids."
        cached = requests.cached_tokens[ok].sum() / max(1, requests.input_tokens[ok].sum())
        if info.client.cache_policy == "fresh" and cached > 0.25:
            yield f"The prompts were meant to be new, but the server had {cached:.0%} of their tokens cached."
    if info.cell.endpoint in GENERATING:
        if silent := np.isnan(requests.first[ok]).sum():
            yield f"{silent} replies had no text, and so have no TTFT or TPOT."
        # The finish reason may follow a lone chunk in a packet of its own.
        span = np.where(requests.gap_counts, 0, 0.05 * requests.e2el)
        whole = ((requests.output_tokens > 8) & (requests.last - requests.first <= span))[ok]
        if whole.mean() > 0.5:
            yield f"{whole.sum()} replies came in one piece, so their TTFT and TPOT say nothing of streaming."
    if (connecting := np.percentile((requests.sent - requests.taken)[ok], 90)) > 0.1:
        yield f"A tenth of the requests took over {connecting * 1000:.0f} ms to connect, outside any latency."


def judge(record: Record) -> tuple[list[str], list[str]]:
    """The problems and the notes of one pass."""
    info, requests = record.info, record.requests
    if requests is None:
        return info.problems, info.notes
    problems = [*info.problems, *_problems(info, requests), *filter(None, [client_lag(record)])]
    return problems, [*info.notes, *_notes(info, requests)]


def _precision(row: Row) -> str:
    dtype = DTYPES.get((row.server.dtype or "").lower(), row.server.dtype)
    return " with ".join(filter(None, (dtype, row.server.quantization)))


def note_unequal_work(rows: list[Row]) -> None:
    """Tells each row of one case where the others did different work."""
    _note_precisions(list(filter(_precision, rows)))
    for key, what in (("mean_input_len", "prompt"), ("mean_output_len", "output")):
        _note_lengths([(row, row.metrics[key]) for row in rows if key in row.metrics], what)


def _note_precisions(rows: list[Row]) -> None:
    engines_at: dict[str, list[str]] = {}
    for row in rows:
        engines_at.setdefault(_precision(row), []).append(row.engine)
    for engines in engines_at.values():
        if len(engines) > MOST_NAMED:
            engines[MOST_NAMED:] = [f"and {len(engines) - MOST_NAMED} more"]
    for row in rows:
        ours = _precision(row)
        if others := [f"{it} on {', '.join(engines)}" for it, engines in engines_at.items() if it != ours]:
            row.notes.append(f"Another precision: {ours}, against {'; '.join(others)}.")


def _note_lengths(lengths: list[tuple[Row, float]], what: str) -> None:
    # A length that is far from any other is far from the least or the greatest.
    extremes = sorted(lengths, key=lambda pair: pair[1])
    del extremes[MOST_NAMED // 2 : -MOST_NAMED // 2]
    for row, own in lengths:
        if others := [
            f"{n:.5g} on {other.engine}" for other, n in extremes if abs(n - own) > max(n, own) / 100
        ]:
            row.notes.append(f"Unequal work: {own:.5g} {what} tokens a request, against {', '.join(others)}.")
