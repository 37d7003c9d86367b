"""Reading streams from recorded timestamps, so that no figure depends on the machine."""

import codecs
import itertools
import json
import re

import numpy as np
import pytest
from busy_machine import ROUNDS
from hypothesis import example, given, settings
from hypothesis import strategies as st
from wire_server import delta, ending, sse, token

from paceline_bench.client.replies import read_reply, server_sent_events
from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.engines.kind import find_kind, kind_names
from paceline_bench.results.records import Sample

READER = OPENAI_ROUTES["chat"].reader


def read(*arrivals, complete=True):
    """Each arrival is a time in ms and the events, or the raw bytes, that came then."""
    pieces = [each if isinstance(each, bytes) else b"".join(map(sse, each)) for _, each in arrivals]
    sizes = list(itertools.accumulate(map(len, pieces)))
    return read_reply(READER, b"".join(pieces), [at for at, _ in arrivals], sizes, complete)


def test_chunks_without_text_do_not_set_ttft():
    reply = read((0, [delta(role="assistant")]), (50, [delta(content="")]), (300, [token(), *ending(1)]))
    assert (reply.times, reply.output_tokens) == ([300], 1)


def test_tokens_are_counted_by_usage_not_by_chunks():
    chunks = [(100 + 30 * n, [token(" a b c")]) for n in range(1, 11)]
    reply = read((100, [token()]), *chunks, (400, ending(31)))
    first, last = reply.token_span()
    assert (reply.output_tokens, (last - first) / 30) == (31, 10)


def test_last_tokens_without_text_still_take_time():
    assert read((10, [token()]), (20, [token()]), (100, ending(10))).token_span() == (10, 100)


def test_a_late_finish_event_does_not_stretch_the_last_token():
    assert read((10, [token()]), (20, [token()]), (100, ending(2))).token_span() == (10, 20)


@pytest.mark.parametrize(
    ("events", "cause", "message"),
    [
        ([{"error": {"message": "out of memory"}}, b"[DONE]"], "error_event", "out of memory"),
        ([token(), token(), {"error": "engine died"}], "error_event", "engine died"),
        ([token(), {"object": "error", "message": "too long"}], "error_event", "too long"),
        ([token(), token("", finish_reason="abort"), b"[DONE]"], "error_event", "abort"),
        ([token(), token()], "disconnected", "no finish reason"),
        ([b"<html>"], "malformed", "<html>"),
        ([[1, 2]], "malformed", "[1, 2]"),
    ],
)
def test_an_error_inside_a_200_is_a_failure(events, cause, message):
    reply = read((1, events))
    assert reply.failure[0] == cause
    assert message in reply.failure[1]
    assert not reply.output_tokens


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("answered", [5, 0])
def test_reasoning_is_output(field, answered):
    thoughts = [(100 + n, [delta(**{field: " hm"})]) for n in range(20)]
    answer = [(600 + n, [delta(content=" a")]) for n in range(answered)]
    reply = read(*thoughts, *answer, (700, ending(20 + answered)))
    assert (reply.times[0], len(reply.times), reply.output_tokens) == (100, 20 + answered, 20 + answered)


def test_tool_calls_are_output():
    call = delta(tool_calls=[{"index": 0, "function": {"name": None, "arguments": "{}"}}])
    assert read((5, [call]), (9, ending(1))).times == [5]


SEEDED = settings(max_examples=40 * ROUNDS**3, derandomize=True, deadline=None)
NEWLINES = st.sampled_from([b"\n", b"\r\n", b"\r"])
IGNORED = st.sampled_from([b": ping", b":data: 1", b"event: message", b"id: 7", b"retry: 9", b"database: x"])


@SEEDED
@given(texts=st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=4), data=st.data())
def test_any_legal_framing_gives_the_same_reply(texts, data):
    stream, whole_at = data.draw(st.sampled_from([b"", codecs.BOM_UTF8])), []
    for event in [*map(token, texts), *ending(len(texts))[:-1]]:
        newline, space = data.draw(NEWLINES), data.draw(st.sampled_from([b"", b" "]))
        text = json.dumps(event, ensure_ascii=False, indent=data.draw(st.sampled_from([None, 0])))
        lines = [b"data:" + space + line for line in text.encode().split(b"\n")]
        lines.insert(data.draw(st.integers(0, len(lines))), data.draw(IGNORED))
        for line in lines:
            if line.startswith(b"data:"):
                end = len(stream) + len(line)
            stream += line + newline
        whole_at.append(end)
        stream += newline * data.draw(st.integers(1, 2))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(stream) - 1), max_size=20)))
    reply = read(*((end, stream[start:end]) for start, end in itertools.pairwise([0, *cuts, len(stream)])))
    assert (reply.failure, reply.text, reply.output_tokens) == (None, "".join(texts), len(texts))
    assert reply.times == [min(cut for cut in [*cuts, len(stream)] if cut >= end) for end in whole_at[:-2]]


ANY_VALUE = st.recursive(
    st.sampled_from([None, True, -1, 10**30, 0.5, 1e308]) | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner, max_size=2),
    max_leaves=3,
)
READERS = {route.reader for name in kind_names() for route in find_kind(name).routes.values()}
EVERY_FIELD = {
    "choices": [
        {"text": "a", "token_ids": [1], "finish_reason": "length"},
        {"delta": {"content": "a", "reasoning": "b", "tool_calls": [{"function": {"arguments": "c"}}]}},
    ],
    "usage": {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}},
    "token": {"text": "a"},
    "details": {"input_length": 1, "generated_tokens": 2},
    "data": [0],
    "text": "a",
    "text_output": "a",
    "error": None,
}


def with_one_replaced(node, value):
    yield value
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        for changed in with_one_replaced(node[key], value):
            (copy := node.copy())[key] = changed
            yield copy


def assert_fails_or_can_be_stored(data):
    for reader in READERS:
        body = data if reader.ends_with == "body" else sse(data)
        if not (reply := read_reply(reader, body, [1.0], [len(body)])).failure:
            Sample(output_text=reply.text, output_token_ids=reply.token_ids)
            counts = np.array([reply.input_tokens or 0, reply.output_tokens or 0, reply.cached_tokens or 0])
            assert counts.dtype == int and counts.min() >= 0


@SEEDED
@given(ANY_VALUE)
def test_any_value_in_any_field_fails_the_request_or_can_be_stored(value):
    for event in with_one_replaced(EVERY_FIELD, value):
        assert_fails_or_can_be_stored(json.dumps(event).encode())


@SEEDED
@given(st.lists(st.binary(max_size=6) | NEWLINES | st.sampled_from([b"data:", b"[DONE]", b"{}", b'"a"'])))
@example([b"[" * 100_000])
@example([b'{"choices":[{"text":"\\ud800"}],"usage":{"completion_tokens":1e999}}'])
def test_any_bytes_fail_the_request_or_can_be_stored(pieces):
    assert_fails_or_can_be_stored(b"".join(pieces))


def test_an_event_may_span_lines():
    assert [data for data, _ in server_sent_events(b'data: {"a":\ndata:  1}\n\n')] == [b'{"a":\n 1}']


@pytest.mark.parametrize(
    ("name", "prompt_tokens"),
    [
        ("llama-server-chat", 34),
        ("llama-server-completions", 5),
        ("ollama-chat", 13),
        ("ollama-completions", 14),
        ("transformers-chat", 34),
        ("transformers-completions", 5),
    ],
)
def test_streams_recorded_from_real_servers(public_data, name, prompt_tokens):
    stream = (public_data / "streams" / f"{name}.sse").read_bytes()
    reply = read((1, stream))
    assert (reply.failure, reply.input_tokens, reply.output_tokens, len(reply.times)) == (
        None,
        prompt_tokens,
        8,
        8,
    )
    assert reply.text == "".join(re.findall(r'"(?:text|content)":"([^"]*)"', stream.decode()))
