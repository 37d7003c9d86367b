"""The routes of an OpenAI-compatible server such as vLLM: how to write a request, and read its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from paceline_bench.client import messages_api, responses_api
from paceline_bench.client.replies import Reader, Reply, usage_count
from paceline_bench.workloads.conversations import chat_messages
from paceline_bench.workloads.request import Request

Json = dict[str, Any]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def as_json(body: Json) -> tuple[str, bytes]:
    return "application/json", msgspec.json.encode(body)


def as_form(body: Json) -> tuple[str, bytes]:
    """Encode a multipart form, whose `file` is a file's name and contents."""
    import httpx  # Not at the top: every worker process imports this module for its readers.

    parts = {key: value if key == "file" else (None, str(value)) for key, value in body.items()}
    form = httpx.Request("POST", "/", files=parts)
    return form.headers["Content-Type"], form.read()


@dataclass(frozen=True)
class Route:
    """One endpoint of a server: how to write a request for it, and how to read the response."""

    path: str
    body: Callable[[Request, Json], Json]
    """Builds the body from a request and the other fields: the model, sampling, what forces the length."""
    reader: Reader
    encode: Callable[[Json], tuple[str, bytes]] = as_json
    """Returns the content type and the bytes of a body."""
    ignores: tuple[str, ...] = ()
    """Keys of a workload, or sampling fields, that the server ignores here. A test with one is skipped."""
    headers: Callable[[str | None], dict[str, str]] = lambda api_key: {}
    """Returns the headers that it needs besides the bearer token."""
    min_output_len: int = 1

    @property
    def generates(self) -> bool:
        return self.reader.ends_with != "body"


def _generation_fields(request: Request, fields: Json) -> Json:
    body = {"max_tokens": request.output_len} | STREAMED | fields
    if request.priority is not None:
        body["priority"] = request.priority
    if request.json_schema is not None:
        schema = {"name": "reply", "schema": request.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def completion_body(request: Request, fields: Json) -> Json:
    prompt = request.text if request.text is not None else request.token_ids.tolist()
    return {"prompt": prompt} | _generation_fields(request, fields)


def chat_body(request: Request, fields: Json) -> Json:
    tools = {"tools": request.tools} if request.tools else {}
    return {"messages": chat_messages(request)} | tools | _generation_fields(request, fields)


def embeddings_body(request: Request, fields: Json) -> Json:
    return {"input": request.documents} | fields


def rerank_body(request: Request, fields: Json) -> Json:
    return {"query": request.text, "documents": request.documents} | fields


def transcription_body(request: Request, fields: Json) -> Json:
    return {"file": request.audio} | fields


def read_chunk(event: Json, at: float, reply: Reply) -> None:
    """Read one event of a completions or chat stream."""
    usage = event.get("usage") or {}
    for choice in event.get("choices") or ():
        text = choice.get("text")
        if delta := choice.get("delta"):
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            reply.reasoning_len += len(reasoning)
            text = reasoning + (delta.get("content") or "")
            for call in delta.get("tool_calls") or ():
                text += "".join(filter(None, (call.get("function") or {}).values()))
        token_ids, index = choice.get("token_ids") or (), int(choice.get("index") or 0)
        if token_ids or text:
            reply.add(text or "", at, len(token_ids) or usage.get("completion_tokens") or None, index)
            reply.token_ids += token_ids
        if reason := choice.get("finish_reason"):
            reply.finished_at, reply.reached_limit = at, reason == "length"
            reply.finished_choices.add(index)
            if reason in ("error", "abort"):
                reply.failure = ("error_event", f"finish reason {reason}")
    # Ollama puts zeros in every chunk, and the true counts in the last.
    if usage.get("completion_tokens") or usage.get("prompt_tokens"):
        reply.input_tokens = usage_count(usage, "prompt_tokens") or None
        reply.output_tokens = usage_count(usage, "completion_tokens")
        reply.cached_tokens = usage_count(usage.get("prompt_tokens_details") or {}, "cached_tokens")


def read_scores(event: Json, at: float, reply: Reply) -> None:
    """Read the body of an embeddings or rerank response."""
    if not (event.get("data") or event.get("results")):
        raise ValueError("no scores")
    usage = event.get("usage") or {}
    reply.input_tokens = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0) or None
    reply.output_tokens = 0


def read_transcript(event: Json, at: float, reply: Reply) -> None:
    reply.texts.append(event["text"])


OPENAI_ROUTES = {
    "completions": Route("/v1/completions", completion_body, Reader(read_chunk)),
    "chat": Route("/v1/chat/completions", chat_body, Reader(read_chunk)),
    "responses": Route(
        "/v1/responses",
        responses_api.body,
        Reader(responses_api.read_event),
        ignores=("n",),
        min_output_len=responses_api.MIN_OUTPUT_TOKENS,
    ),
    "messages": Route(
        "/v1/messages",
        messages_api.body,
        Reader(messages_api.read_event),
        ignores=messages_api.LACKS,
        headers=messages_api.headers,
    ),
    "embeddings": Route("/v1/embeddings", embeddings_body, Reader(read_scores, "body")),
    "rerank": Route("/v1/rerank", rerank_body, Reader(read_scores, "body")),
    "transcriptions": Route(
        "/v1/audio/transcriptions", transcription_body, Reader(read_transcript, "body"), as_form
    ),
}


def openai_routes(*endpoints: str) -> dict[str, Route]:
    return {endpoint: OPENAI_ROUTES[endpoint] for endpoint in endpoints}
