"""Builds the requests of one pass from a workload."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from paceline_bench.errors import BadInput
from paceline_bench.results.records import CHAT_ENDPOINTS
from paceline_bench.suite.workload import SESSIONS, Workload
from paceline_bench.workloads import agent_traces, chat_logs, conversations, media, synthetic, texts, traces
from paceline_bench.workloads.factory import RequestFactory
from paceline_bench.workloads.request import Request

BUILDERS: dict[str, Callable[[RequestFactory], list[Request]]] = {
    "random": synthetic.random_prompts,
    "shared_prefix": synthetic.random_prompts,
    "long_documents": synthetic.random_prompts,
    "multi_turn": synthetic.multi_turn,
    "sharegpt": texts.sharegpt,
    "sonnet": texts.sonnet,
    "file": texts.user_file,
    "huggingface": texts.hugging_face,
    "azure": traces.replay,
    "burstgpt": traces.replay,
    "mooncake": traces.replay,
    "agent_trace": agent_traces.replay,
    "conversations": chat_logs.replay,
    "audio": media.audio,
}


def build_requests(factory: RequestFactory, endpoint: str, token_ids: bool) -> list[Request]:
    """Build the requests of one pass. They are the same for every server.

    `token_ids` says that the server takes prompts as token ids, so that they need no text.
    """
    workload = factory.workload
    texts_each = {"embeddings": workload.documents, "rerank": workload.documents + 1}.get(endpoint, 1)
    workload.check_count(factory.count or 1)
    requests = BUILDERS[workload.dataset](
        replace(factory, count=factory.count and factory.count * texts_each)
    )
    if not factory.count:
        workload.check_count(len(requests) // texts_each)
    for request in requests:
        if request.messages and workload.dataset != "multi_turn":
            _fit_conversation(request, request.messages, endpoint, workload)
        if token_ids and endpoint == "completions":
            request.text = None
        elif request.text is None and not request.audio:
            request.text = factory.vocabulary.decode(request.token_ids)
        _add_options(request, factory)
    if endpoint in ("embeddings", "rerank"):
        groups = (requests[start : start + texts_each] for start in range(0, len(requests), texts_each))
        requests = [_pooling_request(group, has_query=endpoint == "rerank") for group in groups]
    _assign_adapters(requests, factory)
    return requests


def cache_policy(workload: Workload) -> Literal["fresh", "shared_prefixes", "repeated"]:
    """Return how much of a workload's prompts a server's prefix cache is meant to hold."""
    if not workload.fresh or (workload.dataset == "audio" and workload.path):
        return "repeated"
    shares_prefixes = workload.prefix_len or workload.dataset in (*SESSIONS, "mooncake")
    return "shared_prefixes" if shares_prefixes else "fresh"


def _fit_conversation(
    request: Request, messages: list[conversations.Message], endpoint: str, workload: Workload
) -> None:
    """Check that the endpoint can carry a user's conversation, and unset a length that cannot be known."""
    has_media = conversations.has_media(messages)
    if has_media and endpoint not in CHAT_ENDPOINTS:
        raise BadInput('a conversation holds an image or other media, which needs endpoint "chat"')
    # Chat templates differ in what they write for tools and earlier replies, and some drop old reasoning.
    is_plain = not (has_media or request.tools or len(messages) > 2 or workload.has_sessions)
    if endpoint in CHAT_ENDPOINTS and not is_plain:
        request.input_len = 0


def _add_options(request: Request, factory: RequestFactory) -> None:
    workload = factory.workload
    if workload.priorities:
        request.priority = int(factory.shape_rng.choice(workload.priorities))
    if workload.json_schema is not None and factory.shape_rng.random() < workload.structured_ratio:
        request.json_schema = workload.json_schema
    if workload.images:
        size = workload.image_size
        request.images = [media.random_image(factory.content_rng, size) for _ in range(workload.images)]
        request.input_len = 0


def _pooling_request(group: list[Request], has_query: bool) -> Request:
    """Merge prompts into one embeddings or rerank request. For rerank, the first is the query."""
    documents = group[1:] if has_query and len(group) > 1 else group
    query_len = group[0].input_len if has_query else 0
    return replace(
        group[0],
        output_len=0,
        documents=[document.text or "" for document in documents],
        input_len=sum(query_len + document.input_len for document in documents),
    )


def _assign_adapters(requests: list[Request], factory: RequestFactory) -> None:
    names = factory.workload.adapter_names
    at_random, index = factory.workload.adapter_assignment == "random", -1
    for request in requests if names else ():
        if not request.follows:  # A session stays with its adapter.
            index = int(factory.shape_rng.integers(len(names))) if at_random else index + 1
        request.adapter = names[index % len(names)]
