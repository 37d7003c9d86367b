"""Turns what was sent and what came back into a raw record."""

import json

import numpy as np

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.client.worker import Times
from paceline_bench.engines.monitor import Monitor
from paceline_bench.results.records import ClientFacts, PassInfo, Record, Requests, Sample
from paceline_bench.runner.sender import Sender, Sent, sampled
from paceline_bench.workloads.build import cache_policy


def _columns(batches: list[Sent], tokenizer: str) -> Requests:
    """Batches lie end to end on one time axis."""
    requests = [request for batch in batches for request in batch.requests]
    outcomes = [outcome for batch in batches for outcome in batch.outcomes]
    replies = [outcome.reply for outcome in outcomes]
    times, offset = [], 0.0
    for batch in batches:
        times.append(np.array([outcome.times for outcome in batch.outcomes]) + offset)
        offset = np.nanmax(times[-1])
    estimated = np.array([reply.output_tokens is None and not reply.failure for reply in replies])
    outputs = np.array([0 if reply.failure else reply.output_tokens or 0 for reply in replies])
    uncounted = [replies[index].text for index in np.flatnonzero(estimated)]
    outputs[estimated] = [len(ids) for ids in load_vocabulary(tokenizer).encode(uncounted)]
    # An estimate cannot overrule a server that says it reached the limit.
    beyond_check = estimated & [reply.reached_limit for reply in replies]
    numbers = [number for number, batch in enumerate(batches) for _ in batch.requests]
    return Requests(
        **dict(zip(Times._fields, np.concatenate(times).T, strict=True)),
        input_tokens=np.array(
            [r.input_tokens or q.input_len for r, q in zip(replies, requests, strict=True)]
        ),
        output_tokens=outputs,
        cached_tokens=np.array([reply.cached_tokens for reply in replies]),
        wanted_input=np.array([request.input_len for request in requests]),
        wanted_output=np.where(beyond_check, 0, [request.output_len for request in requests]),
        estimated=estimated,
        group=np.array(numbers),
        error=np.array([reply.failure[0] if reply.failure else "" for reply in replies]),
        gap_counts=np.array([len(outcome.gaps) for outcome in outcomes]),
        gaps=np.frombuffer(b"".join(outcome.gaps for outcome in outcomes), np.float32),
    )


def _samples(sent: Sent, greedy: bool) -> list[Sample]:
    pairs = ((sent.requests[index], sent.outcomes[index].reply) for index in sampled(len(sent.requests)))
    return [
        Sample(
            prompt=request.text,
            prompt_token_ids=request.token_ids.tolist(),
            output_text=reply.text,
            output_token_ids=reply.token_ids or None,
            greedy=greedy and request.json_schema is None and request.adapter is None,
        )
        for request, reply in pairs
        if not reply.failure and (reply.text or reply.token_ids) and request.token_ids is not None
    ]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def make_record(info: PassInfo, sender: Sender, batches: list[Sent], monitor: Monitor) -> Record:
    info, test, last = info.model_copy(deep=True), sender.test, batches[-1]
    columns = _columns(batches, sender.tokenizer)
    if test.workload.priorities and info.cell.type != "latency":
        columns.group = np.array([request.priority for request in last.requests])
    pairs = [
        (request, outcome.reply)
        for each in batches
        for request, outcome in zip(each.requests, each.outcomes, strict=True)
    ]
    info.error_messages = dict(reply.failure for _, reply in reversed(pairs) if reply.failure)
    info.samples = _samples(
        last, sender.sampling.get("temperature") == 0 and not any("penalty" in key for key in sender.sampling)
    )
    info.client = ClientFacts(
        processes=len(last.costs),
        cpu_share=float(np.mean([max(cost.cpu_share for cost in each.costs) for each in batches])),
        peak_memory_mib=sum(cost.memory_mib for cost in last.costs),
        connect_s=min(cost.connect_s for cost in last.costs),
        prompts_as="token_ids" if last.requests[0].text is None else "text",
        cache_policy=cache_policy(test.workload),
        forced_length=test.workload.forces_length,
    )
    info.measured |= monitor.figures()
    info.notes += monitor.notes(sum(cost.cpu_share for cost in last.costs))
    answered = [(request, reply) for request, reply in pairs if not reply.failure]
    if structured := [_is_json(reply.text) for request, reply in answered if request.json_schema is not None]:
        info.measured["valid_json_share"] = float(np.mean(structured))
    if audio_s := sum(request.audio_s for request, _ in answered):
        info.measured["audio_s"] = audio_s
    return Record(info, columns)
