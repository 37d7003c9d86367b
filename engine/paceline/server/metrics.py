"""Prometheus metrics under vLLM's names.

Each front end writes its own row of a table in shared memory, and whichever is scraped sums the rows.
"""

import asyncio
import mmap
from bisect import bisect_left
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.frontend.output_processor import Sequence, SequenceObserver
from paceline.messages import EngineInfo, EngineStats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
_COUNTS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _SECONDS),
    "inter_token_latency_seconds": ("Between two steps that give a sequence tokens.", _SECONDS),
    "request_time_per_output_token_seconds": ("A sequence's mean time between tokens.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _SECONDS),
    "request_queue_time_seconds": ("From being sent to the engine to being scheduled.", _SECONDS),
    "request_prefill_time_seconds": ("From being scheduled to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("From being scheduled to the last token.", _SECONDS),
    "request_prompt_tokens": ("Tokens in a prompt.", _COUNTS),
    "request_generation_tokens": ("Tokens in an output.", _COUNTS),
    "request_max_num_generation_tokens": ("Tokens in a prompt's longest output.", _COUNTS),
    "request_params_max_tokens": ("The most tokens that a sequence may make.", _COUNTS),
    "request_params_n": ("Choices for each prompt.", _COUNTS),
}
_ENGINE_COUNTERS = {
    "num_preemptions": ("Sequences that were preempted.", "preemptions"),
    "prefix_cache_queries": ("Prompt tokens looked up.", "prefix_queried_tokens"),
    "prefix_cache_hits": ("Prompt tokens found in the cache.", "prefix_hit_tokens"),
    "external_prefix_cache_queries": ("Prompt tokens looked up in host memory.", "external_queried_tokens"),
    "external_prefix_cache_hits": ("Prompt tokens loaded from host memory.", "external_hit_tokens"),
    "spec_decode_num_drafts": ("Steps in which a sequence verified draft tokens.", "draft_rounds"),
    "spec_decode_num_draft_tokens": ("Draft tokens that were verified.", "draft_tokens"),
}
_COMPLETE = ("stop", "length")
_FINISH_REASONS = (*_COMPLETE, "abort", "error")
# The columns of each metric. A histogram has one for each bucket, one for larger values, and one for the sum.
_SIZES = dict.fromkeys(("open", "prompt_tokens", "generation_tokens", *_FINISH_REASONS), 1) | {
    name: len(bounds) + 2 for name, (_, bounds) in _HISTOGRAMS.items()
}
*_starts, _ROW_WIDTH = accumulate(_SIZES.values(), initial=0)
_COLUMNS = dict(zip(_SIZES, _starts, strict=True))


def shared_cells(num_clients: int) -> "memoryview[float]":
    """Return the table of all front ends' counts, in memory that stays shared after a fork."""
    return memoryview(mmap.mmap(-1, num_clients * _ROW_WIDTH * 8)).cast("d")


class Metrics(SequenceObserver):
    def __init__(self, cells: "memoryview[float]", client_index: int) -> None:
        self._cells = cells
        self._row = cells[client_index * _ROW_WIDTH : (client_index + 1) * _ROW_WIDTH]

    def total(self, name: str, offset: int = 0) -> float:
        """Return the sum over all front ends of a count, or of a histogram's column `offset`."""
        return sum(self._cells[_COLUMNS[name] + offset :: _ROW_WIDTH])

    def opened(self, sequence: Sequence) -> None:
        self._row[_COLUMNS["open"]] += 1

    def started(self, sequence: Sequence) -> None:
        self._row[_COLUMNS["prompt_tokens"]] += sequence.request.num_prompt_tokens
        self._row[_COLUMNS["generation_tokens"]] += sequence.params.max_tokens != 0
        self._observe("time_to_first_token_seconds", sequence.first_token_at - sequence.arrived_at)

    def stepped(self, now: float, previous_times: list[float]) -> None:
        self._row[_COLUMNS["generation_tokens"]] += len(previous_times)
        # Nearly all of a step's tokens follow the same earlier step. Accepted drafts come in one step, with
        # no gap between them, and vLLM records none.
        for time in set(previous_times) - {now}:
            self._observe("inter_token_latency_seconds", now - time, previous_times.count(time))

    def closed(self, sequence: Sequence) -> None:
        self._row[_COLUMNS["open"]] -= 1
        self._row[_COLUMNS[sequence.finish_reason or "abort"]] += 1
        if sequence.finish_reason not in _COMPLETE:
            return
        observe, tokens = self._observe, len(sequence.token_ids)
        arrived, first, last = sequence.arrived_at, sequence.first_token_at, sequence.last_token_at
        observe("e2e_request_latency_seconds", last - arrived)
        observe("request_decode_time_seconds", last - first)
        observe("request_prompt_tokens", sequence.request.num_prompt_tokens)
        observe("request_generation_tokens", tokens)
        observe("request_params_max_tokens", sequence.request.max_tokens)
        if tokens > 1:
            observe("request_time_per_output_token_seconds", (last - first) / (tokens - 1))
        if (scheduled := sequence.started.scheduled_at) is not None:
            observe("request_queue_time_seconds", scheduled - sequence.queued_at)
            observe("request_prefill_time_seconds", first - scheduled)
            observe("request_inference_time_seconds", last - scheduled)

    def request_finished(self, sequences: list[Sequence]) -> None:
        """Record each prompt whose choices all ran to their end. To vLLM, a prompt is a request."""
        n = sequences[0].params.n
        for start in range(0, len(sequences), n):
            choices = sequences[start : start + n]
            if all(each.finish_reason in _COMPLETE for each in choices):
                self._observe("request_params_n", n)
                longest = max(len(each.token_ids) for each in choices)
                self._observe("request_max_num_generation_tokens", longest)

    async def page(self, model: str, info: EngineInfo, stats: EngineStats) -> str:
        """Return every metric as it is now, in Prometheus's text format."""
        parts = []
        for family in self._families(model, info, stats):
            await asyncio.sleep(0)  # the whole page takes longer than a step, and streams must go on
            parts.append(generate_latest(_OneFamily(family)))
        return b"".join(parts).decode()

    def _families(self, model: str, info: EngineInfo, stats: EngineStats) -> list[Metric]:
        labels, label_values = ["model_name", "engine"], [model, "0"]
        families: list[Metric] = []

        def add(kind: type, name: str, text: str, value: float, prefix: str = "vllm") -> None:
            families.append(family := kind(f"{prefix}:{name}", text, labels=labels))
            family.add_metric(label_values, value)

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        add(gauge, "num_requests_running", "Sequences in the running batch.", stats.running)
        add(gauge, "num_requests_waiting", "Sequences that wait to be scheduled.", stats.waiting)
        add(gauge, "kv_cache_usage_perc", "Share of the KV cache in use.", stats.kv_cache_usage)
        add(gauge, "device_memory_bytes", "GPU memory held by PyTorch.", stats.device_bytes, "paceline")
        if (length := info.synthetic_acceptance_length) is not None:
            text = "The set acceptance length. Drafts are accepted unchecked, so the output is not valid."
            add(gauge, "synthetic_acceptance_length", text, length, "paceline")
        for name, (text, field) in _ENGINE_COUNTERS.items():
            add(counter, name, text, getattr(stats, field))
        add(counter, "prompt_tokens", "Prompt tokens.", self.total("prompt_tokens"))
        add(counter, "generation_tokens", "Output tokens.", self.total("generation_tokens"))
        num_accepted = sum(stats.accepted_drafts)
        add(counter, "spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", num_accepted)

        by_position = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted draft tokens by position.",
            labels=[*labels, "position"],
        )
        for position, accepted in enumerate(stats.accepted_drafts):
            by_position.add_metric([*label_values, str(position)], accepted)
        families.append(by_position)
        ended = counter("vllm:request_success", "Sequences that ended.", labels=[*labels, "finished_reason"])
        for reason in _FINISH_REASONS:
            ended.add_metric([*label_values, reason], self.total(reason))
        families.append(ended)
        for name, (text, bounds) in _HISTOGRAMS.items():
            *counts, total = (self.total(name, offset) for offset in range(_SIZES[name]))
            buckets = list(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True))
            families.append(histogram := HistogramMetricFamily(f"vllm:{name}", text, labels=labels))
            histogram.add_metric(label_values, buckets, total)
        return families

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        first, bounds = _COLUMNS[name], _HISTOGRAMS[name][1]
        self._row[first + bisect_left(bounds, value)] += times
        self._row[first + len(bounds) + 1] += value * times


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]
