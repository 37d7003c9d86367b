"""Turns the requests of a pass and their replies into a raw record."""

import json
from itertools import compress

import numpy as np

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.client.worker import Outcome, Times
from paceline_bench.engines.compliance import check_compliance, reports_cached_tokens
from paceline_bench.engines.monitor import Monitor
from paceline_bench.results.records import GENERATING, ClientFacts, PassInfo, Record, Sample
from paceline_bench.results.remarks import Remark
from paceline_bench.results.request_columns import Requests
from paceline_bench.runner.sender import Sender, Sent, sampled_indices
from paceline_bench.workloads.build import cache_policy
from paceline_bench.workloads.prefix_reuse import reusable_tokens
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.sessions import sessions_text


def make_record(info: PassInfo, sender: Sender, batches: list[Sent], monitor: Monitor) -> Record:
    """Return the record of a pass. A latency test has several batches, and any other test has one."""
    info, test, last = info.model_copy(deep=True), sender.test, batches[-1]
    requests = [request for batch in batches for request in batch.requests]
    replies = [outcome.reply for batch in batches for outcome in batch.outcomes]
    was_sent = ~np.concatenate([batch.unneeded for batch in batches])
    columns = _columns(batches, sender.tokenizer, test.num_choices)
    columns.session_cut = np.isin(columns.session, columns.session[~was_sent])
    if test.workload.priorities and not test.sends_batches:
        columns.group = np.array([request.priority or 0 for request in requests])
    if cache_policy(test.workload) == "shared_prefixes" and test.endpoint in GENERATING:
        columns.reusable_tokens = _reusable_column(requests, columns)
    exchanges = list(compress(zip(requests, replies, strict=True), was_sent))
    answered = [(request, reply) for request, reply in exchanges if not reply.failure]
    # Reversed, so that the first message of each cause is the one that stays.
    info.error_messages = dict(reply.failure for _, reply in reversed(exchanges) if reply.failure)

    has_penalty = any("penalty" in key for key in sender.sampling)
    is_greedy = sender.sampling.get("temperature") == 0 and not has_penalty
    if test.num_choices == 1:  # The texts of several choices arrive mixed.
        info.samples = _samples(last, greedy=is_greedy and not info.server.synthetic_acceptance_length)
    info.client = ClientFacts(
        processes=len(last.costs),
        cpu_share=float(np.mean([max(cost.cpu_share for cost in batch.costs) for batch in batches])),
        peak_memory_mib=sum(cost.memory_mib for cost in last.costs),
        connect_s=min(cost.connect_s for cost in last.costs),
        prompts_as="token_ids" if last.requests[0].text is None else "text",
        cache_policy=cache_policy(test.workload),
        forced_length=test.workload.forces_length,
        reports_cached_tokens=reports_cached_tokens(sender.running, answered),
        sends_sessions=test.workload.has_sessions,
    )
    problems, notes = check_compliance(sender.running, test.workload, answered, test.num_choices)
    info.problems += problems
    if failed := [
        request.session_name for request, reply in exchanges if reply.failure and request.session_name
    ]:
        text = f"These sessions had a request that failed: {sessions_text(failed)}."
        info.problems.append(Remark.of("sessions_failed", text, sessions=len(set(failed))))
    info.notes += [*notes, *monitor.notes(client_cores=sum(cost.cpu_share for cost in last.costs))]

    info.measured |= monitor.figures()
    info.window, info.timeline = monitor.window, monitor.timeline()
    if is_json := [_is_json(reply.content) for request, reply in answered if request.json_schema is not None]:
        info.measured["valid_json_share"] = float(np.mean(is_json))
    ended = columns.ok & (info.window.holds(columns.end) if info.window else True)
    if audio_s := sum(request.audio_s for request in compress(requests, ended)):
        info.measured["audio_s"] = audio_s
    return Record(info, columns.where(was_sent))


def _reusable_column(requests: list[Request], columns: Requests) -> np.ndarray:
    """Return how much of each prompt an unlimited cache would have held. Each adapter has its own."""
    reusable = np.full(len(requests), -1)
    if any(request.images for request in requests):
        return reusable
    by_adapter: dict[str | None, list[int]] = {}
    for index in np.argsort(columns.sent, kind="stable"):
        if columns.ok[index]:
            by_adapter.setdefault(requests[index].adapter, []).append(index)
    for indices in by_adapter.values():
        prompts = [requests[index].token_ids for index in indices]
        reusable[indices] = reusable_tokens(prompts, columns.input_tokens[indices])
    return reusable


def _columns(batches: list[Sent], tokenizer: str, num_choices: int) -> Requests:
    """Return one entry for each request. The batches lie end to end on one time axis."""
    requests = [request for batch in batches for request in batch.requests]
    outcomes = [outcome for batch in batches for outcome in batch.outcomes]
    replies = [outcome.reply for outcome in outcomes]
    times, offset = [], 0.0
    for batch in batches:
        times.append(np.array([outcome.times for outcome in batch.outcomes]) + offset)
        offset = np.nanmax(times[-1])

    estimated = np.array([reply.output_tokens is None and not reply.failure for reply in replies])
    output_tokens = np.array([0 if reply.failure else reply.output_tokens or 0 for reply in replies])
    uncounted = [replies[index].text for index in np.flatnonzero(estimated)]
    output_tokens[estimated] = _count_tokens(uncounted, tokenizer)
    # An estimate cannot overrule a server that says it reached the limit.
    needs_no_check = estimated & [reply.reached_limit for reply in replies]
    wanted_input = np.array([request.input_len for request in requests])
    counted_input = np.array([reply.input_tokens or 0 for reply in replies])
    injected = np.array([request.injected for request in requests])
    choices = np.where(injected, 1, num_choices)
    return Requests(
        **dict(zip(Times._fields, np.concatenate(times).T, strict=True)),
        input_tokens=np.where(counted_input, counted_input, wanted_input),
        output_tokens=output_tokens,
        cached_tokens=np.array([reply.cached_tokens or 0 for reply in replies]),
        wanted_input=wanted_input,
        wanted_output=np.where(needs_no_check, 0, choices * [request.output_len for request in requests]),
        estimated=estimated,
        group=np.array([number for number, batch in enumerate(batches) for _ in batch.requests]),
        error=np.array([reply.failure[0] if reply.failure else "" for reply in replies]),
        gap_counts=np.array([len(outcome.gaps) for outcome in outcomes]),
        gaps=np.frombuffer(b"".join(outcome.gaps for outcome in outcomes), np.float32),
        first_chunk_tokens=_first_chunk_tokens(outcomes, output_tokens, tokenizer) + choices - 1,
        choices=choices,
        session=np.cumsum([not request.follows for request in requests]) - 1,
        turn=np.array([request.turn for request in requests]),
        injected=injected,
    )


def _count_tokens(texts: list[str], tokenizer: str) -> list[int]:
    return [len(ids) for ids in load_vocabulary(tokenizer).encode(texts)]


def _first_chunk_tokens(outcomes: list[Outcome], output_tokens: np.ndarray, tokenizer: str) -> np.ndarray:
    """Return how many tokens each first chunk held, as the server said or else as the tokenizer counts."""
    counts = np.array([outcome.reply.first_chunk_tokens or 0 for outcome in outcomes])
    # Every later chunk held at least one token.
    at_most = np.maximum(1, output_tokens - [len(outcome.gaps) for outcome in outcomes])
    unknown = np.flatnonzero((counts == 0) & (at_most > 1))
    counts[unknown] = _count_tokens([outcomes[index].reply.first_text for index in unknown], tokenizer)
    return np.clip(counts, 1, at_most)


def _samples(sent: Sent, greedy: bool) -> list[Sample]:
    sampled = (
        (sent.requests[index], sent.outcomes[index].reply) for index in sampled_indices(len(sent.requests))
    )
    return [
        Sample(
            prompt=request.text,
            prompt_token_ids=request.token_ids.tolist(),
            output_text=reply.text,
            output_token_ids=reply.token_ids or None,
            greedy=greedy and request.json_schema is None and request.adapter is None,
        )
        for request, reply in sampled
        if not reply.failure and (reply.text or reply.token_ids) and request.token_ids is not None
    ]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
