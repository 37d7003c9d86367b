"""Anthropic's Messages API, through its official client."""

import json

import anthropic
import pydantic
import pytest
from http_client import Server
from pictures import data_url, file_of, noise
from scripted import ScriptedEngine, threaded_server, tool_call, write_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Now", "input_schema": SCHEMA}]
HI = [{"role": "user", "content": "hi"}]
CALLS = tool_call("weather", {"city": "Oslo"}) + tool_call("weather", {"city": "Rome"})
REPLY = f"<think>hm é</think>Wait.{CALLS}"


def create(server, messages=HI, max_tokens=500, **fields):
    return server.anthropic().messages.create(
        model="tiny", max_tokens=max_tokens, messages=messages, **fields
    )


def text(value):
    return {"type": "text", "text": value}


def events_of(server, **fields):
    body = {"messages": HI, "max_tokens": 500, "stream": True} | fields
    events = []
    for chunk in server.fetch("/v1/messages", body)[1].strip().split("\n\n"):
        name, data = chunk.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


@pytest.mark.slow
@pytest.mark.parametrize("per_step", [1, 1000])
def test_a_stream_joins_to_the_whole_message(agent_server, per_step):
    agent_server.answer(REPLY, per_step)
    whole = create(agent_server, tools=TOOLS)
    anthropic.types.Message.model_validate(whole.model_dump())
    with agent_server.anthropic().messages.stream(
        model="tiny", max_tokens=500, messages=HI, tools=TOOLS
    ) as stream:
        joined = stream.get_final_message()
    prompt_tokens = len(agent_server.loop.added[-1].prompt)
    for message in (whole, joined):
        thought, said, *calls = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("hm é", "Wait.", "tool_use")
        assert [(call.name, call.input["city"]) for call in calls] == [
            ("weather", "Oslo"),
            ("weather", "Rome"),
        ]
        assert thought.signature and calls[0].id != calls[1].id
        usage = message.usage
        assert (usage.cache_read_input_tokens, usage.input_tokens) == (
            prompt_tokens // 16 * 16,
            prompt_tokens % 16,
        )
        assert usage.output_tokens == len(agent_server.loop.script)


def test_events_have_anthropics_shapes_and_order(agent_server):
    agent_server.answer(REPLY, per_step=1)
    events = events_of(agent_server, tools=TOOLS)
    adapter = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    outline = [(each.type, getattr(each, "index", None)) for each in map(adapter.validate_python, events)]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(outline)) == [("message_start", None), *blocks, *ends]
    assert outline.count(("content_block_delta", 2)) > 4  # arguments stream as they are made


def test_a_tool_loop_reaches_the_prompt(agent_server):
    agent_server.answer(REPLY)
    first = create(agent_server, tools=TOOLS)
    oslo, rome = (block.id for block in first.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": oslo, "content": [text("cold")]},
        {"type": "tool_result", "tool_use_id": rome, "content": "no data", "is_error": True},
        text("So?") | {"cache_control": {"type": "ephemeral"}},
    ]
    content = [{"type": "redacted_thinking", "data": "x"}, *first.content]
    messages = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"system": [text("Be"), text("brief")], "tools": tools}
    create(agent_server, messages, **fields)
    function = {"name": "weather", "description": "Now", "parameters": SCHEMA}
    assert agent_server.last_prompt == (
        f"[tools]{json.dumps([{'type': 'function', 'function': function}])}[system]Be\nbrief</s>[user]hi</s>"
        f"[assistant]{REPLY}</s>[tool]cold</s>[tool]Error:\nno data</s>[user]So?</s>[assistant]"
    )
    counted = agent_server.anthropic().messages.count_tokens(model="tiny", messages=messages, **fields)
    assert counted.input_tokens == len(agent_server.loop.added[-1].prompt)


def test_a_clients_billing_header_stays_out_of_the_prompt(agent_server):
    header = "x-anthropic-billing-header: cc_version=2.1; cch={};".format
    for system in ([text(header(1)), text("Be")], f"{header(2)}\n\nBe", [text(f"{header(3)}\nBe")]):
        create(agent_server, max_tokens=1, system=system)
        assert agent_server.last_prompt == "[system]Be</s>[user]hi</s>[assistant]"


def test_stop_reasons(agent_server):
    agent_server.answer("one. two")
    for fields, expected in [
        ({}, ("one. two", "end_turn", None)),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"stop_sequences": [". "]}, ("one", "stop_sequence", ". ")),
    ]:
        message = create(agent_server, **fields)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected
    agent_server.answer(CALLS)
    cut = create(agent_server, max_tokens=45, tools=TOOLS)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_benchmark_can_force_the_length(agent_server):
    agent_server.answer("one")
    message = create(
        agent_server, max_tokens=4, extra_body={"ignore_eos": True, "skip_special_tokens": False}
    )
    assert (message.content[0].text, message.stop_reason) == ("one</s>", "max_tokens")


def test_the_context_clips_the_output_and_refuses_a_longer_prompt(server):
    message = create(server, max_tokens=16000)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 128 - 8)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(server, [{"role": "user", "content": "a" * 200}])


@pytest.mark.parametrize("content", [[], [{"type": "redacted_thinking", "data": "x"}]])
def test_an_empty_prefill_does_not_continue_the_users_message(agent_server, content):
    create(agent_server, max_tokens=1)
    expected = agent_server.last_prompt
    create(agent_server, [*HI, {"role": "assistant", "content": content}], max_tokens=1)
    assert agent_server.last_prompt == expected


def test_a_final_message_keeps_the_call_after_its_text(agent_server):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    last = {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, call]}
    create(agent_server, [*HI, last], tools=TOOLS, max_tokens=1)
    assert "Oslo" in agent_server.last_prompt


@pytest.mark.slow
def test_thinking_prefill_and_forced_output(agent_server):
    create(agent_server, max_tokens=1, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert agent_server.last_prompt.endswith("[assistant]<think></think>")
    create(agent_server, [*HI, {"role": "assistant", "content": "It is"}], max_tokens=1)
    assert agent_server.last_prompt.endswith("[assistant]It is")
    assert not agent_server.loop.added[-1].logits_processors
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ):
        create(agent_server, max_tokens=1, **fields)
        assert agent_server.loop.added[-1].logits_processors
    agent_server.answer(tool_call("weather", {"city": "Oslo"}))
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        assert create(agent_server, tools=TOOLS, tool_choice=choice).stop_reason == "tool_use"
    assert create(agent_server, tools=TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"text": "a"}]}]}, "`type`"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "'tool_use'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            "text",
        ),
        ({"system": [{"type": "image"}]}, "system"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_a_bad_request_gets_anthropics_error_body(agent_server, fields, cause):
    status, body, _ = agent_server.fetch("/v1/messages", {"messages": HI, "max_tokens": 1} | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert cause in body["error"]["message"]


def test_keys_and_other_errors(start_server):
    server = start_server(api_key=["k"], root_path="/llm")
    request = {"model": "tiny", "max_tokens": 1, "messages": HI}
    message = server.anthropic("k").messages.create(**request)
    assert message.id == f"msg_{message._request_id}"
    assert server.fetch("/llm/v1/messages?beta=true", request, {"Authorization": "Bearer k"})[0] == 200
    for headers, model, expected in [
        ({"x-api-key": "wrong"}, "tiny", (401, "authentication_error")),
        ({"x-api-key": "k"}, "other", (404, "not_found_error")),
    ]:
        status, body, _ = server.fetch("/llm/v1/messages", request | {"model": model}, headers)
        assert (body["type"], status, body["error"]["type"]) == ("error", *expected)


def test_a_failure_in_mid_stream_is_an_error_event(agent_server):
    agent_server.answer("no JSON")
    last = events_of(agent_server, output_format={"type": "json_schema", "schema": SCHEMA})[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


@pytest.mark.slow
def test_images_reach_the_model_from_a_message_and_from_a_tool_result(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    )
    tokenizer = write_tokenizer(tmp_path, template=template, special=["<|image_pad|>", "<|video_pad|>"])
    (tmp_path / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    (tmp_path / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 3136}')
    urls = [data_url(file_of(noise(56, 56, seed))) for seed in range(2)]
    first, second = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}
        for url in urls
    )
    messages = [
        {"role": "user", "content": [first]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [second, text("ok")]}],
        },
    ]
    loop = ScriptedEngine(512, media="image", max_media_length=20)
    with threaded_server(loop, tmp_path) as url:
        server = Server(url, loop, tokenizer)
        result = {"role": "tool", "tool_call_id": "c", "content": [{"type": "image", "image": urls[1]}]}
        server.fetch("/v1/chat/completions", {"messages": [*HI, result], "max_tokens": 1})
        assert server.last_prompt.endswith(f"tool:;user:{'<|image_pad|>' * 4};")
        server.chat([{"type": "image_url", "image_url": {"url": each}} for each in urls], max_tokens=1)
        create(server, messages, max_tokens=1)
        counted = server.anthropic().messages.count_tokens(model="tiny", messages=messages)
    _, through_chat, request = loop.added
    assert [each.values for each in request.media] == [each.values for each in through_chat.media]
    assert server.last_prompt.endswith(f"tool:ok;user:{'<|image_pad|>' * 4};")
    assert counted.input_tokens == len(request.prompt)
