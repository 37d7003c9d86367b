"""Checks whether a pass can be believed. A problem makes its row invalid; a note stands beside it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from paceline_bench.results.metrics import is_scheduled, measured, rate_of
from paceline_bench.results.records import CHAT_ENDPOINTS, GENERATING, PassInfo, Record
from paceline_bench.results.remarks import (
    ANOTHER_PRECISION,
    CLIENT_LIMITED,
    EMPTY_REPLIES,
    FRESH_PROMPTS_CACHED,
    LOAD_NOT_REACHED,
    Remark,
)
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.rows import Row

PROMPT_TOLERANCE = 0.1
TEMPLATE_TOKENS = dict.fromkeys(CHAT_ENDPOINTS, 256) | {"rerank": np.inf}
"""By endpoint, how many tokens a server's template may add to a prompt."""
SATURATED = 0.9
"""A client process that uses more than this share of a core cannot keep time."""
LATE_MEDIAN_S, LATE_TAIL_S = 0.01, 0.05
"""The limits on the median and the p90 of the send delay."""
MIN_REPLIES_IN_WINDOW = 4
"""A steady window should last as long as this many replies, one after another."""
MAX_NAMED_ENGINES = 6
"""A note names no more engines than this, since a sweep can put thousands in one case."""


def client_lag(record: Record) -> Remark | None:
    """Return a problem if the load client fell behind its schedule or ran out of CPU."""
    requests, client = record.requests, record.info.client
    if requests is None or client is None:
        return None
    # Reaching a distant server takes time. Only connecting for over twice the usual time is a delay.
    connecting = np.nan_to_num(requests.sent - requests.taken)
    delay = requests.taken - requests.ready + np.maximum(0, connecting - 2 * client.connect_s)
    median, p90 = np.nanpercentile(delay, [50, 90]).tolist()
    duration, scheduled = np.nanmax(requests.end), is_scheduled(record)
    if scheduled and (median > LATE_MEDIAN_S or p90 > LATE_TAIL_S):
        how = f"it sent {rate_of(requests.sent) or 0:.1f} requests/s of a target of "
        how += f"{rate_of(requests.due):.1f}, with a p90 send delay of {p90 * 1000:.0f} ms"
    elif not scheduled and p90 > max(LATE_TAIL_S, 0.25 * duration):
        how = f"the p90 send delay was {p90:.2f} s, in a pass of {duration:.2f} s"
    elif client.cpu_share > SATURATED and duration > 0.5:
        how = f"it used {client.cpu_share:.0%} of a core"
    else:
        return None
    if np.percentile(connecting, 90) > p90 / 2 > 0.005:
        how += ", mostly in opening connections, which a server may also be slow to accept"
    text = f"The load was limited by the client, which fell behind: {how}."
    return Remark.of(CLIENT_LIMITED, text, p90_send_delay_s=p90, cpu_share=client.cpu_share)


def _length_remark(code: str, text: str, affected: np.ndarray, got: np.ndarray, wanted: np.ndarray) -> Remark:
    """Make a remark on the `affected` requests. `text` has blanks for their count and mean lengths."""
    count = int(affected.sum())
    mean, wanted_mean = float(got[affected].mean()), float(wanted[affected].mean())
    text = text.format(count=count, lengths=f"{mean:.5g} tokens against {wanted_mean:.5g}")
    return Remark.of(code, text, requests=count, tokens=mean, wanted_tokens=wanted_mean)


def _prompt_length_remarks(info: PassInfo, requests: Requests, *, past_tolerance: bool) -> Iterator[Remark]:
    """Report the prompts that the server counted differently, either past the tolerance or within it."""
    counted, sent = requests.input_tokens, requests.wanted_input
    tolerance = np.maximum(2, PROMPT_TOLERANCE * sent)
    template = TEMPLATE_TOKENS.get(info.cell.endpoint or "", 0)
    far = (counted < sent - tolerance) | (counted > sent + tolerance + template)
    near = ~far & (counted != sent) & (not template)
    affected = requests.ok & (sent > 0) & (far if past_tolerance else near)
    if affected.any():
        text = "The server counted another length for {count} prompts: {lengths} sent."
        yield _length_remark("prompt_length_differs", text, affected, counted, sent)


def _problems(info: PassInfo, requests: Requests) -> Iterator[Remark]:
    for cause, count in Counter(requests.error[~requests.ok].tolist()).most_common():
        message = info.error_messages.get(cause, "").strip()
        text = f"{count} of {len(requests)} requests failed ({cause}): {message}"
        yield Remark.of("requests_failed", text, cause=cause, requests=count)
    got, wanted = requests.output_tokens, requests.wanted_output
    checked = requests.ok & (wanted > 0)
    # Tokenising a reply's text again can merge or split a few tokens.
    slack = np.where(requests.estimated, np.maximum(2, 0.1 * wanted), 0)
    shorter = checked & (got < wanted - slack) & bool(info.client and info.client.forced_length)
    longer = checked & (got > wanted + slack)
    for affected, how in ((shorter, "shorter"), (longer, "longer")):
        if affected.any():
            text = f"{{count}} of {requests.ok.sum()} outputs were {how} than asked for, "
            text += "so the work is unequal: {lengths}."
            yield _length_remark(f"outputs_{how}", text, affected, got, wanted)
    yield from _prompt_length_remarks(info, requests, past_tolerance=True)


def _notes(info: PassInfo, requests: Requests) -> Iterator[Remark]:
    if not (ok := requests.ok).any() or info.client is None:
        return
    yield from _prompt_length_remarks(info, requests, past_tolerance=False)
    if requests.estimated[ok].any():
        text = "Token counts are estimates from the tokenizer: the server reported no usage."
        yield Remark.of("token_counts_estimated", text)
    if info.cell.endpoint == "completions":
        if info.client.prompts_as == "text":
            yield Remark.of(
                "prompts_sent_as_text", "Prompts were sent as text: the server takes no token ids."
            )
        cached = float(requests.cached_tokens[ok].sum() / max(1, requests.input_tokens[ok].sum()))
        # Servers count the tokens that one choice shares with another as cached.
        if info.client.cache_policy == "fresh" and cached > 0.25 and requests.choices.max() == 1:
            text = (
                f"The prompts were meant to be new, but the server had {cached:.0%} of their tokens cached."
            )
            yield Remark.of(FRESH_PROMPTS_CACHED, text, cached_share=cached)
    if info.cell.endpoint in GENERATING:
        yield from _streaming_notes(requests)
    if (connect_s := float(np.percentile((requests.sent - requests.taken)[ok], 90))) > 0.1:
        text = f"At p90, a request took {connect_s * 1000:.0f} ms to connect. TTFT and E2EL leave that out."
        yield Remark.of("slow_connections", text, p90_connect_s=connect_s)


def _streaming_notes(requests: Requests) -> Iterator[Remark]:
    if empty := int(np.isnan(requests.first[requests.ok]).sum()):
        text = f"{empty} replies had no text, and so have no TTFT or TPOT."
        yield Remark.of(EMPTY_REPLIES, text, requests=empty)
    # The finish reason may follow a single chunk a moment later, in a packet of its own.
    moment = np.where(requests.gap_counts, 0, 0.05 * requests.e2el)
    unstreamed = ((requests.output_tokens > 8) & (requests.last - requests.first <= moment))[requests.ok]
    if unstreamed.mean() > 0.5:
        count = int(unstreamed.sum())
        text = f"{count} replies came in one piece, so their TTFT and TPOT say nothing of streaming."
        yield Remark.of("replies_not_streamed", text, requests=count)


def _load_notes(record: Record, requests: Requests) -> Iterator[Remark]:
    """Where no rate sets the load, `concurrency` does. A pass needs that many sessions to reach it."""
    cap = record.info.cell.swept.get("concurrency")
    count = int((~requests.injected[requests.session_starts]).sum())
    if cap and count < cap and not is_scheduled(record):
        text = f"Its concurrency of {cap:,} was never reached, since it sent {count:,}. Raise `num_prompts`."
        yield Remark.of(LOAD_NOT_REACHED, text, concurrency=cap, sessions=count)


def _window_remarks(record: Record) -> tuple[list[Remark], list[Remark]]:
    """Return a problem if a steady window saw no request, or a note if it is short beside one reply."""
    if not (window := record.info.window):
        return [], []
    requests, length = measured(record), window.to_s - window.from_s
    if not len(requests):
        text = f"No request began in the steady window of {length:g} s. Let the test run for longer."
        return [Remark.of("empty_window", text, window_s=length)], []
    if requests.ok.any() and (e2el := float(np.nanmedian(requests.e2el))) * MIN_REPLIES_IN_WINDOW > length:
        text = f"A reply takes {e2el:.3g} s, so the load may not be steady in a window of {length:g} s."
        return [], [Remark.of("short_window", text, window_s=length, median_e2el_s=e2el)]
    return [], []


def _injection_problems(requests: Requests) -> Iterator[Remark]:
    """An injected prompt shows its effect only on a stream that it finds under way, with tokens to come."""
    for sent in requests.sent[requests.injected & requests.ok]:
        if not ((requests.first < sent) & (sent < requests.last)).any():
            text = f"The injected prompt was sent at {sent:.3g} s, when no reply was streaming. Change at_s."
            yield Remark.of("injection_missed", text, sent_s=float(sent))


def check_pass(record: Record) -> tuple[list[Remark], list[Remark]]:
    """Return the problems and the notes of one pass: those it stores, and those its requests show."""
    info, requests = record.info, record.requests
    problems, notes = list(info.problems), list(info.notes)
    if requests is not None:
        window_problems, window_notes = _window_remarks(record)
        problems += [*_problems(info, requests), *filter(None, [client_lag(record)])]
        problems += [*window_problems, *_injection_problems(requests)]
        notes += [*_notes(info, requests), *_load_notes(record, requests), *window_notes]
    return problems, notes


def note_unequal_work(rows: list[Row]) -> None:
    """Add a note to each row of one case whose precision or mean lengths differ from another's."""
    _note_precisions([row for row in rows if row.server.precision])
    for key, what in (("mean_input_len", "prompt"), ("mean_output_len", "output")):
        _note_lengths([(row, row.metrics[key]) for row in rows if key in row.metrics], what)


def describe_precisions(rows: list[Row]) -> dict[str, str]:
    """Return, for each precision, a phrase that names it and its engines."""
    engines_at: dict[str, list[str]] = {}
    for precision, engine in dict.fromkeys((row.server.precision, row.engine) for row in rows):
        engines_at.setdefault(precision, []).append(engine)
    for engines in engines_at.values():
        if len(engines) > MAX_NAMED_ENGINES:
            engines[MAX_NAMED_ENGINES:] = [f"and {len(engines) - MAX_NAMED_ENGINES} more"]
    return {precision: f"{precision} on {', '.join(engines)}" for precision, engines in engines_at.items()}


def _note_precisions(rows: list[Row]) -> None:
    phrases = describe_precisions(rows)
    for row in rows:
        ours = row.server.precision
        if others := [phrase for precision, phrase in phrases.items() if precision != ours]:
            text = f"Another precision: {ours}, against {'; '.join(others)}."
            row.add_note(Remark.of(ANOTHER_PRECISION, text, precision=ours))


def _note_lengths(lengths: list[tuple[Row, float]], what: str) -> None:
    # A length that is far from any other is far from the shortest or the longest.
    extremes = sorted(lengths, key=lambda pair: pair[1])
    del extremes[MAX_NAMED_ENGINES // 2 : -MAX_NAMED_ENGINES // 2]
    for row, own in lengths:
        others = [f"{n:.5g} on {other.engine}" for other, n in extremes if abs(n - own) > max(n, own) / 100]
        if others:
            text = f"Unequal work: {own:.5g} {what} tokens a request, against {', '.join(others)}."
            row.add_note(Remark.of(f"unequal_{what}_lengths", text, tokens=own))
