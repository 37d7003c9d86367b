"""Tools, reasoning and /v1/responses, through the official client."""

import json

import openai
import pydantic
import pytest
from http_client import Server
from scripted import EOS, ScriptedEngine, threaded_server, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EXPECTED = [("f", '{"box": {"size": 3}}'), ("g", "{}")]
CALLS = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in EXPECTED]
REPLY = "<think>hm é</think>\nWait." + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in CALLS)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder, loop = tmp_path_factory.mktemp("tools"), ScriptedEngine(context=1024)
    tokenizer = write_tokenizer(folder, special=["<tool_call>", "</think>"])
    with threaded_server(loop, folder, tool_call_parser="hermes", reasoning_parser="qwen3") as url:
        yield Server(url, loop, tokenizer)


def say(server, text, per_step=1):
    server.say(text)
    server.loop.script.append(EOS)
    server.loop.per_step, server.loop.step_seconds = per_step, 0.0005


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


@pytest.mark.parametrize("per_step", [1, 2, 7, 1000])
def test_streamed_calls_and_reasoning_join_to_the_unstreamed(server, per_step):
    say(server, REPLY, per_step)
    whole = server.chat(tools=TOOLS)
    openai.types.chat.ChatCompletion.model_validate(whole.model_dump())
    messages = [{"role": "user", "content": "hi"}]
    with server.client.chat.completions.stream(model="tiny", messages=messages, tools=TOOLS) as stream:
        joined = stream.get_final_completion()
    for choice in (whole.choices[0], joined.choices[0]):
        message = choice.message
        assert (message.reasoning, message.content, calls_of(message)) == ("hm é", "Wait.", EXPECTED)
        assert (choice.finish_reason, len({call.id for call in message.tool_calls})) == ("tool_calls", 2)


def test_options_that_narrow_the_reply(server):
    say(server, REPLY, 1000)
    message = server.chat(tools=TOOLS, parallel_tool_calls=False, include_reasoning=False).choices[0].message
    assert (calls_of(message), message.reasoning) == (EXPECTED[:1], None)
    choice = server.chat(tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_forced_calls_need_no_parser(start_server):
    server = start_server(context=1024)
    say(server, f"[{', '.join(CALLS)}]", 1000)
    choice = server.chat(tools=TOOLS, tool_choice="required").choices[0]
    assert (calls_of(choice.message), choice.message.content) == (EXPECTED, None)
    say(server, CALLS[1], 1000)
    named = server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}}).choices[0]
    assert (calls_of(named.message), named.finish_reason) == (EXPECTED[1:], "stop")
    assert all(request.logits_processors.grammar for request in server.loop.added)
    for fields, cause in [
        ({"tools": TOOLS}, "--tool-call-parser"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "h"}}}, "not in tools"),
        ({"tools": [{"type": "web_search"}]}, "only the type function"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(**fields)


def summary(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


@pytest.mark.parametrize("per_step", [1, 1000])
def test_responses(server, per_step):
    say(server, REPLY, per_step)
    whole = server.client.responses.create(model="tiny", input="hi", tools=FLAT_TOOLS)
    with server.client.responses.stream(model="tiny", input="hi", tools=FLAT_TOOLS) as stream:
        events, final = list(stream), stream.get_final_response()
    assert summary(whole) == summary(final) == [("reasoning", "hm é"), ("message", "Wait."), *EXPECTED]
    assert (whole.status, whole.usage.output_tokens) == ("completed", len(server.loop.script))
    assert whole.usage.output_tokens_details.reasoning_tokens == len("<think>hm é".encode())
    assert (
        "".join(e.delta for e in events if e.type.endswith(".delta")) == "hm éWait." + EXPECTED[0][1] + "{}"
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_response_events_have_openais_shapes(server):
    say(server, REPLY, 1000)
    text = server.fetch("/v1/responses", {"input": "hi", "tools": FLAT_TOOLS, "stream": True})[1]
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_responses_take_earlier_turns(start_server):
    template = "{% for m in messages %}{{ m | tojson }}\n{% endfor %}"
    server = start_server({"template": template}, context=1024)
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    reply = server.client.responses.create(model="tiny", input=items, instructions="Be", max_output_tokens=2)
    assert (reply.output_text, reply.status) == ("ab", "incomplete")
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert list(map(json.loads, server.tokenizer.decode(server.loop.added[0].prompt).splitlines())) == [
        {"role": "system", "content": "Be"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        server.client.responses.create(model="tiny", input="hi", previous_response_id=reply.id)
