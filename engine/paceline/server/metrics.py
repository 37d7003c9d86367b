"""Counts under vLLM's names. Each front end writes its own row of shared memory, and any can sum the rows."""

import mmap
from bisect import bisect_left
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.frontend.output_processor import Observer, Sequence
from paceline.messages import EngineStats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
_COUNTS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _SECONDS),
    "inter_token_latency_seconds": ("Between one token and the next.", _SECONDS),
    "request_time_per_output_token_seconds": ("A sequence's mean time between tokens.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _SECONDS),
    "request_queue_time_seconds": ("From arrival to taking a row.", _SECONDS),
    "request_prefill_time_seconds": ("From taking a row to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("From taking a row to the last token.", _SECONDS),
    "request_prompt_tokens": ("Tokens in a prompt.", _COUNTS),
    "request_generation_tokens": ("Tokens in an output.", _COUNTS),
    "request_max_num_generation_tokens": ("Tokens in a request's longest output.", _COUNTS),
    "request_params_max_tokens": ("The most tokens that a sequence may make.", _COUNTS),
    "request_params_n": ("Choices for each prompt.", _COUNTS),
}
_ENGINE_COUNTERS = {
    "num_preemptions": ("Sequences that lost their row.", "preemptions"),
    "prefix_cache_queries": ("Prompt tokens looked up.", "prefix_queried_tokens"),
    "prefix_cache_hits": ("Prompt tokens found in the cache.", "prefix_hit_tokens"),
    "external_prefix_cache_queries": ("Prompt tokens looked up off the device.", "external_queried_tokens"),
    "external_prefix_cache_hits": ("Prompt tokens loaded from there.", "external_hit_tokens"),
    "spec_decode_num_drafts": ("Steps in which a sequence checked drafts.", "draft_rounds"),
    "spec_decode_num_draft_tokens": ("Drafts that were checked.", "draft_tokens"),
}
_REASONS = ("stop", "length", "abort")
# A histogram's cells are its buckets, one for larger values, and the sum.
_SIZES = dict.fromkeys(("open", "prompt_tokens", "generation_tokens", *_REASONS), 1) | {
    name: len(bounds) + 2 for name, (_, bounds) in _HISTOGRAMS.items()
}
*_starts, _WIDTH = accumulate(_SIZES.values(), initial=0)
_AT = dict(zip(_SIZES, _starts, strict=True))


def shared_cells(ranks: int) -> "memoryview[float]":
    """Memory that forked front ends go on sharing."""
    return memoryview(mmap.mmap(-1, ranks * _WIDTH * 8)).cast("d")


class Metrics(Observer):
    def __init__(self, cells: "memoryview[float]", rank: int) -> None:
        self._cells = cells
        self._row = cells[rank * _WIDTH : (rank + 1) * _WIDTH]

    def total(self, name: str, offset: int = 0) -> float:
        return sum(self._cells[_AT[name] + offset :: _WIDTH])

    def opened(self, sequence: Sequence) -> None:
        self._row[_AT["open"]] += 1

    def started(self, sequence: Sequence) -> None:
        self._row[_AT["prompt_tokens"]] += len(sequence.request.prompt)
        self._row[_AT["generation_tokens"]] += sequence.params.max_tokens != 0
        self._observe("time_to_first_token_seconds", sequence.first_token_at - sequence.arrived_at)

    def stepped(self, now: float, previous_times: list[float]) -> None:
        self._row[_AT["generation_tokens"]] += len(previous_times)
        # Nearly all of a step's tokens follow the same earlier step.
        for time in set(previous_times):
            self._observe("inter_token_latency_seconds", now - time, previous_times.count(time))

    def closed(self, sequence: Sequence) -> None:
        self._row[_AT["open"]] -= 1
        self._row[_AT[sequence.finish_reason or "abort"]] += 1
        if sequence.finish_reason == "abort":
            return
        observe, tokens = self._observe, len(sequence.token_ids)
        arrived, first, last = sequence.arrived_at, sequence.first_token_at, sequence.last_token_at
        observe("e2e_request_latency_seconds", last - arrived)
        observe("request_decode_time_seconds", last - first)
        observe("request_prompt_tokens", len(sequence.request.prompt))
        observe("request_generation_tokens", tokens)
        observe("request_params_max_tokens", sequence.request.max_tokens)
        if tokens > 1:
            observe("request_time_per_output_token_seconds", (last - first) / (tokens - 1))
        if (seated := sequence.started.scheduled_at) is not None:
            observe("request_queue_time_seconds", seated - arrived)
            observe("request_prefill_time_seconds", first - seated)
            observe("request_inference_time_seconds", last - seated)

    def answered(self, sequences: list[Sequence]) -> None:
        self._observe("request_params_n", sequences[0].params.n)
        self._observe("request_max_num_generation_tokens", max(len(each.token_ids) for each in sequences))

    def page(self, model: str, stats: EngineStats) -> str:
        """Everything, in Prometheus's text format."""
        labels, own, families = ["model_name", "engine"], [model, "0"], list[Metric]()

        def add(kind: type, name: str, text: str, value: float) -> None:
            families.append(family := kind(f"vllm:{name}", text, labels=labels))
            family.add_metric(own, value)

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        add(gauge, "num_requests_running", "Sequences that hold a row.", stats.running)
        add(gauge, "num_requests_waiting", "Sequences that wait for a row.", stats.waiting)
        usage = stats.used_blocks / max(stats.total_blocks, 1)
        add(gauge, "kv_cache_usage_perc", "Share of the KV cache in use.", usage)
        families.append(memory := gauge("paceline:device_memory_bytes", "Held by PyTorch.", labels=labels))
        memory.add_metric(own, stats.device_bytes)
        for name, (text, field) in _ENGINE_COUNTERS.items():
            add(counter, name, text, getattr(stats, field))
        add(counter, "prompt_tokens", "Prompt tokens.", self.total("prompt_tokens"))
        add(counter, "generation_tokens", "Output tokens.", self.total("generation_tokens"))
        add(counter, "spec_decode_num_accepted_tokens", "Drafts that were right.", sum(stats.accepted_drafts))
        by_depth = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "The same.", labels=[*labels, "position"]
        )
        for depth, accepted in enumerate(stats.accepted_drafts):
            by_depth.add_metric([*own, str(depth)], accepted)
        families.append(by_depth)
        ended = counter("vllm:request_success", "Sequences that ended.", labels=[*labels, "finished_reason"])
        for reason in _REASONS:
            ended.add_metric([*own, reason], self.total(reason))
        families.append(ended)
        for name, (text, bounds) in _HISTOGRAMS.items():
            *counts, total = (self.total(name, offset) for offset in range(_SIZES[name]))
            buckets = list(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True))
            families.append(histogram := HistogramMetricFamily(f"vllm:{name}", text, labels=labels))
            histogram.add_metric(own, buckets, total)
        return generate_latest(_Snapshot(families)).decode()

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        at, bounds = _AT[name], _HISTOGRAMS[name][1]
        self._row[at + bisect_left(bounds, value)] += times
        self._row[at + len(bounds) + 1] += value * times


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
