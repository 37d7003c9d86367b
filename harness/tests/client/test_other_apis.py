"""The Responses and Messages routes, checked against the types of the APIs' own clients."""

import json
from dataclasses import replace

import pytest
from pydantic import TypeAdapter
from wire_server import sse

from paceline_bench.client.replies import read_reply
from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.workloads.request import Request

CALLS = [
    {"id": name, "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    for name in ("a", "b")
]
REQUEST = Request(
    output_len=20,
    messages=[
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": CALLS},
        {"role": "tool", "tool_call_id": "a", "content": "Ice"},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Snow"}]},
    ],
    tools=[{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}],
    images=["data:image/png;base64,AAAA"],
)


def read(endpoint, *events):
    """Event i arrives at time i."""
    pieces = [b"event: x\n" + sse(event) for event in events]
    sizes = [sum(map(len, pieces[: count + 1])) for count in range(len(pieces))]
    return read_reply(OPENAI_ROUTES[endpoint].reader, b"".join(pieces), range(len(pieces)), sizes)


def test_a_conversation_becomes_responses_items():
    from openai.types.responses import ResponseInputParam

    body = OPENAI_ROUTES["responses"].body(REQUEST, {"model": "m"})
    assert TypeAdapter(ResponseInputParam).validate_python(body["input"]) == body["input"]
    assert [item.get("role") or (item["type"], item["call_id"]) for item in body["input"]] == [
        *("system", "user", ("function_call", "a"), ("function_call", "b")),
        *(("function_call_output", "a"), ("function_call_output", "b")),
    ]
    assert [part["type"] for part in body["input"][1]["content"]] == ["input_image", "input_text"]
    assert (body["tools"][0]["name"], body["max_output_tokens"], body["store"]) == ("weather", 20, False)


def test_a_conversation_becomes_messages_blocks():
    types = pytest.importorskip("anthropic.types")
    body = OPENAI_ROUTES["messages"].body(REQUEST, {"model": "m"})
    user, assistant, results = body["messages"]
    for block, kind in (
        (body["system"][0], types.TextBlockParam),
        (body["tools"][0], types.ToolParam),
        (user["content"][0], types.ImageBlockParam),
        (assistant["content"][1], types.ToolUseBlockParam),
        (results["content"][1], types.ToolResultBlockParam),
    ):
        assert TypeAdapter(kind).validate_python(block).keys() == block.keys()
    assert [block["input"] for block in assistant["content"]] == [{"city": "Oslo"}] * 2
    assert [(block["tool_use_id"], block["content"]) for block in results["content"]] == [
        ("a", "Ice"),
        ("b", "Snow"),
    ]
    plain = OPENAI_ROUTES["messages"].body(replace(REQUEST, messages=None, text="Hi", images=[]), {})
    assert plain["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


def test_a_responses_stream_is_timed_by_its_deltas():
    usage = {"input_tokens": 30, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 16}}
    ended = {"usage": usage, "error": None, "incomplete_details": {"reason": "max_output_tokens"}}
    start = [
        {"type": "response.created", "response": {"error": None}},
        {"type": "response.output_item.added", "item": {"type": "message"}},
        {"type": "response.reasoning_text.delta", "delta": "Hm"},
        {"type": "response.output_text.delta", "delta": "Yes"},
        {"type": "response.output_text.done", "text": "Yes"},
    ]
    reply = read("responses", *start, {"type": "response.incomplete", "response": ended})
    assert (reply.times, reply.finished_at, reply.content, reply.reached_limit) == ([2, 3], 5, "Yes", True)
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (30, 16, 2)
    failed = {"type": "response.failed", "response": {"error": {"message": "no memory"}}}
    assert read("responses", *start, failed).failure == ("error_event", "no memory")
    assert read("responses", *start).failure[0] == "disconnected"


WHOLE = {"input_tokens": 10, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 4}


@pytest.mark.parametrize(
    ("at_start", "at_end"),
    [(WHOLE, {}), (WHOLE, {"input_tokens": 10}), ({"input_tokens": 0}, WHOLE), ({"input_tokens": 30}, WHOLE)],
)
def test_a_messages_stream_counts_its_cached_tokens_into_the_prompt(at_start, at_end):
    start = [
        {"type": "message_start", "message": {"usage": at_start}},
        {"type": "ping"},
        {"type": "content_block_start", "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm"}},
        {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": "x"}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Yes"}},
    ]
    ended = {
        "type": "message_delta",
        "delta": {"stop_reason": "end_turn"},
        "usage": at_end | {"output_tokens": 2},
    }
    reply = read("messages", *start, ended, {"type": "message_stop"})
    assert (reply.times, reply.finished_at, reply.content) == ([3, 5], 6, "Yes")
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (30, 16, 2)
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    assert read("messages", *start, error).failure == ("error_event", "busy")


def test_a_server_gets_the_apis_headers_or_is_skipped(wire, run_rows):
    async def anthropic(asked):
        if asked.path != "/v1/messages":
            return asked.generate() if asked.path == "/v1/completions" else asked.answer({}, 404)
        if (asked.headers.get("anthropic-version"), asked.headers.get("x-api-key")) != (
            "2023-06-01",
            "key-1234",
        ):
            return asked.answer({}, 400)
        count = asked.body["max_tokens"]
        usage = {"input_tokens": 16, "output_tokens": count}
        asked.send(*[{"type": "content_block_delta", "delta": {"text": " a"}}] * count)
        asked.send({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": usage})

    engine = {"kind": "openai", "url": wire(anthropic, anthropic).url, "api_key": "key-1234"}
    tests = ({"name": endpoint, "endpoint": endpoint} for endpoint in ("responses", "messages"))
    skipped, row = run_rows({"a": engine}, *tests)
    assert (skipped.status, row.problems, row.metrics["total_output_tokens"]) == ("skipped", [], 8)
    assert "key-1234" not in json.dumps(row.model_dump())
