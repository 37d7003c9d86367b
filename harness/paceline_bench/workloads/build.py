"""From a workload to the requests of one pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from paceline_bench.suite.workload import Workload
from paceline_bench.workloads import media, synthetic, texts, traces
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.source import Source

BUILDERS: dict[str, Callable[[Source], list[Request]]] = {
    "random": synthetic.random_prompts,
    "shared_prefix": synthetic.random_prompts,
    "long_documents": synthetic.random_prompts,
    "multi_turn": synthetic.conversations,
    "sharegpt": texts.sharegpt,
    "sonnet": texts.sonnet,
    "file": texts.user_file,
    "huggingface": texts.hugging_face,
    "azure": traces.replay,
    "burstgpt": traces.replay,
    "mooncake": traces.replay,
    "audio": media.audio,
}


def build_requests(source: Source, endpoint: str, token_ids: bool) -> list[Request]:
    """The same requests for every server; `token_ids` only decides whether they are also written as text."""
    workload = source.workload
    texts_each = {"embeddings": workload.documents, "rerank": workload.documents + 1}.get(endpoint, 1)
    workload.check_count(source.count or 1)
    requests = BUILDERS[workload.dataset](replace(source, count=source.count and source.count * texts_each))
    if not source.count:
        workload.check_count(len(requests) // texts_each)
    for request in requests:
        if token_ids and endpoint == "completions":
            request.text = None
        elif request.text is None and not request.audio:
            request.text = source.vocabulary.decode(request.token_ids)
        if workload.priorities:
            request.priority = int(source.shape.choice(workload.priorities))
        if workload.json_schema is not None and source.shape.random() < workload.structured_ratio:
            request.json_schema = workload.json_schema
        if workload.images:
            request.images = [
                media.picture(source.content, workload.image_size) for _ in range(workload.images)
            ]
            request.input_len = 0
    if endpoint in ("embeddings", "rerank"):
        groups = (requests[start : start + texts_each] for start in range(0, len(requests), texts_each))
        requests = [_pooled(group, has_query=endpoint == "rerank") for group in groups]
    if names := workload.adapter_names:
        place, at_random = -1, workload.adapter_assignment == "random"
        for request in requests:
            if not request.follows:  # A conversation stays with its adapter.
                place = int(source.shape.integers(len(names))) if at_random else place + 1
            request.adapter = names[place % len(names)]
    return requests


def _pooled(group: list[Request], has_query: bool) -> Request:
    documents = group[1:] if has_query and len(group) > 1 else group
    query_len = group[0].input_len * has_query
    return replace(
        group[0],
        output_len=0,
        documents=[document.text or "" for document in documents],
        input_len=sum(query_len + document.input_len for document in documents),
    )


def cache_policy(workload: Workload) -> Literal["fresh", "shared_prefixes", "repeated"]:
    if not workload.fresh or (workload.dataset == "audio" and workload.path):
        return "repeated"
    shares = workload.prefix_len or workload.dataset in ("multi_turn", "mooncake")
    return "shared_prefixes" if shares else "fresh"
