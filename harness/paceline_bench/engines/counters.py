"""Reads the prefix-cache and speculation counters, under vLLM's names, from a server's /metrics page."""

from collections.abc import Collection

from prometheus_client.parser import text_string_to_metric_families

from paceline_bench.engines.server import Server
from paceline_bench.errors import ServerError

COUNTERS = {
    "vllm:prefix_cache_queries_total": "prefix_cache_queries",
    "vllm:prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:external_prefix_cache_queries_total": "external_cache_queries",
    "vllm:external_prefix_cache_hits_total": "external_cache_hits",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
}


def read_series(server: Server, names: Collection[str]) -> dict[str, list[float]]:
    """Return the values of each of these metrics, one for each set of labels."""
    page = server.fetch("/metrics").decode()
    lines = [line for line in page.splitlines() if line.startswith(tuple(names))]
    series: dict[str, list[float]] = {name: [] for name in names}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name in series:
                series[sample.name].append(sample.value)
    return series


def read_counters(server: Server) -> dict[str, float]:
    """Return each counter, summed over its labels. A server without the page has none."""
    try:
        series = read_series(server, COUNTERS)
    except (ServerError, ValueError):
        return {}
    return {COUNTERS[name]: sum(values) for name, values in series.items() if values}
