"""Anthropic's Messages API: writes a conversation as its content blocks, and reads its stream of events."""

import json
from typing import Any

from paceline_bench.client.replies import Reply, usage_count
from paceline_bench.workloads.conversations import Message, chat_messages, content_text, image_url
from paceline_bench.workloads.request import Request

Json = dict[str, Any]
LACKS = (
    *("n", "logprobs", "priorities", "seed", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
"""These add up to the prompt's length: `input_tokens` leaves out the cached ones."""


def headers(api_key: str | None) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})


def body(request: Request, fields: Json) -> Json:
    body: Json = {"messages": [], "max_tokens": request.output_len, "stream": True}
    turns, system = body["messages"], []
    for message in chat_messages(request):
        role = "assistant" if message["role"] == "assistant" else "user"
        if message["role"] in ("system", "developer") and not turns:
            system += _blocks(message)
        elif turns and turns[-1]["role"] == role:  # The results of parallel calls share one turn.
            turns[-1]["content"] += _blocks(message)
        else:
            turns.append({"role": role, "content": _blocks(message)})
    if system:
        body["system"] = system
    if request.tools:
        body["tools"] = [_tool(tool.get("function", tool)) for tool in request.tools]
    if request.json_schema is not None:
        body["output_config"] = {"format": {"type": "json_schema", "schema": request.json_schema}}
    return body | fields


def _tool(function: Json) -> Json:
    described = {key: function[key] for key in ("name", "description", "strict") if key in function}
    return described | {"input_schema": function.get("parameters") or {"type": "object"}}


def _blocks(message: Message) -> list[Json]:
    if message["role"] == "tool":
        call_id = message.get("tool_call_id")
        return [{"type": "tool_result", "tool_use_id": call_id, "content": content_text(message)}]
    content = message["content"] or []
    blocks = list(map(_block, [{"type": "text", "text": content}] if isinstance(content, str) else content))
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        blocks.insert(0, {"type": "thinking", "thinking": reasoning, "signature": ""})
    for call in message.get("tool_calls") or ():
        function = call.get("function", {})
        use = {"type": "tool_use", "id": call.get("id"), "name": function.get("name")}
        blocks.append(use | {"input": _tool_input(function.get("arguments"))})
    return blocks


def _block(part: Json) -> Json:
    if not (url := image_url(part)):
        return part
    head, is_inline, data = url.partition(";base64,")
    inline = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
    return {"type": "image", "source": inline if is_inline else {"type": "url", "url": url}}


def _tool_input(arguments: Any) -> Json:
    """Return a call's arguments as the object that this API needs. A logged call may not have parsed."""
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def read_event(event: Json, at: float, reply: Reply) -> None:
    kind, delta = event["type"], event.get("delta") or {}
    if kind == "content_block_delta":
        reply.reasoning_len += len(delta.get("thinking") or "")
        if text := delta.get("text") or delta.get("thinking") or delta.get("partial_json"):
            reply.add(text, at)
    elif kind == "content_block_start" and event["content_block"].get("name"):
        reply.add(event["content_block"]["name"], at)
    elif kind == "message_start":
        _read_input_counts(event["message"].get("usage") or {}, reply)
    elif kind == "message_delta":
        usage = event.get("usage") or {}
        _read_input_counts(usage, reply)
        reply.output_tokens = usage_count(usage, "output_tokens")
        reply.finished_at, reply.reached_limit = at, delta.get("stop_reason") == "max_tokens"
    elif kind == "message_stop":
        reply.finished_at = reply.finished_at or at


def _read_input_counts(usage: Json, reply: Reply) -> None:
    """Servers give these at the start, at the end or both, and may put zeros in the other place."""
    if total := sum(usage_count(usage, key) or 0 for key in INPUT_COUNTS):
        cached = usage_count(usage, "cache_read_input_tokens")
        # A last event that repeats `input_tokens` alone must not drop the cached ones from the total.
        if cached is not None or not reply.cached_tokens:
            reply.input_tokens, reply.cached_tokens = total, cached
