"""The official SDKs each complete a tool loop on real weights, with no flag that names a format."""

import json

import pytest
from http_client import Server
from scripted import threaded_server

from paceline import LLM

pytestmark = [pytest.mark.slow, pytest.mark.nightly]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
TOOL = {"name": "get_temperature", "description": "Get the current temperature in a city"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"city": "Oslo", "temperature_celsius": 17}'


@pytest.fixture(scope="module")
def granite():
    llm = LLM(MODEL, dtype="float32", max_model_len=1024)
    with threaded_server(llm._engine_core, MODEL, override_generation_config={"temperature": 0}) as url:
        yield Server(url)


def test_chat_completions(granite):
    fields = {"model": "tiny", "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]}
    create = granite.client.chat.completions.create
    first = create(messages=[QUESTION], max_tokens=64, **fields).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = create(messages=[QUESTION, first.message, result], max_tokens=64, **fields).choices[0]
    assert second.finish_reason == "stop" and "17" in second.message.content


def test_responses(granite):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
    fields = {"model": "tiny", "tools": tools, "max_output_tokens": 64}
    first = granite.client.responses.create(input=[QUESTION], **fields)
    call = first.output[-1]
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = granite.client.responses.create(input=[result], previous_response_id=first.id, **fields)
    assert second.status == "completed" and "17" in second.output_text


def test_messages(granite):
    fields = {"model": "tiny", "tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": 64}
    messages = granite.anthropic().messages
    with messages.stream(messages=[QUESTION], **fields) as stream:
        first = stream.get_final_message()
    call = first.content[-1]
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = messages.create(messages=turns, **fields)
    assert second.stop_reason == "end_turn" and "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens > 0
