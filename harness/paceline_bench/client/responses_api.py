"""OpenAI's Responses API: writes a conversation as its input items, and reads its stream of events."""

from typing import Any

from paceline_bench.client.replies import Reply, excerpt, usage_count
from paceline_bench.workloads.conversations import Message, chat_messages, content_text, image_url
from paceline_bench.workloads.request import Request

Json = dict[str, Any]
MIN_OUTPUT_TOKENS = 16
"""OpenAI refuses a lower `max_output_tokens`."""


def body(request: Request, fields: Json) -> Json:
    items = [item for message in chat_messages(request) for item in _items(message)]
    body: Json = {"input": items, "max_output_tokens": request.output_len, "stream": True, "store": False}
    if request.tools:
        body["tools"] = [{"type": "function"} | tool.get("function", tool) for tool in request.tools]
    if request.priority is not None:
        body["priority"] = request.priority
    if request.json_schema is not None:
        body["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": request.json_schema}}
    return body | fields


def _items(message: Message) -> list[Json]:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id, output = message.get("tool_call_id"), content_text(message)
        return [{"type": "function_call_output", "call_id": call_id, "output": output}]
    if isinstance(content, list):
        content = content_text(message) if role == "assistant" else list(map(_part, content))
    calls = [
        {"type": "function_call", "call_id": call.get("id")} | call.get("function", {})
        for call in message.get("tool_calls") or ()
    ]
    return ([{"role": role, "content": content or ""}] if content or not calls else []) + calls


def _part(part: Json) -> Json:
    if url := image_url(part):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_text", "text": part["text"]} if "text" in part else part


def read_event(event: Json, at: float, reply: Reply) -> None:
    kind = event["type"]
    if kind.endswith(".delta") and event.get("delta"):
        reply.add(event["delta"], at)
        if "reasoning" in kind:
            reply.reasoning_len += len(event["delta"])
    elif kind == "response.output_item.added" and event["item"].get("name"):
        reply.add(event["item"]["name"], at)
    elif kind in ("response.completed", "response.incomplete"):
        response = event["response"]
        usage = response.get("usage") or {}
        reply.finished_at = at
        reply.reached_limit = (response.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        reply.input_tokens = usage_count(usage, "input_tokens")
        reply.output_tokens = usage_count(usage, "output_tokens")
        reply.cached_tokens = usage_count(usage.get("input_tokens_details") or {}, "cached_tokens")
    elif kind in ("response.failed", "error"):
        error = (event.get("response") or {}).get("error") or event
        reply.failure = ("error_event", excerpt(str(error.get("message", kind))))
