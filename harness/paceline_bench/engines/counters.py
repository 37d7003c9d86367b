"""Reads the prefix-cache and speculation counters, under vLLM's names, from a server's /metrics page."""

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


def read_counters(server: Server) -> dict[str, float]:
    """Return each counter, summed over its labels. A server without the page has none."""
    found: dict[str, float] = {}
    try:
        page = server.fetch("/metrics").decode()
        lines = [line for line in page.splitlines() if line.startswith(tuple(COUNTERS))]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if name := COUNTERS.get(sample.name):
                    found[name] = found.get(name, 0) + sample.value
    except (ServerError, ValueError):
        return {}
    return found
