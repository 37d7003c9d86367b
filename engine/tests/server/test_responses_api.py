"""OpenAI's Responses API, through its official client."""

import json
import re
from functools import partial

import openai
import pydantic
import pytest
from chat_cases import case
from scripted import AGENT_TEMPLATE, tool_call

from paceline.frontend.chat.template import ChatTemplate
from paceline.server.openai.responses.tools import CustomInputDecoder

READ = {"type": "function", "name": "read", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
TOOLS = [
    READ,
    {"type": "web_search"},
    {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__db__", "description": "A database.", "tools": [READ]},
]
PATCH = '*** "a"\n+\\'
CALLS = tool_call("read", {"n": 1}) + tool_call("patch", {"input": PATCH}) + tool_call("mcp__db__read", {})
REPLY = f"<think>hm é</think>Wait.{CALLS}"


def create(server, input="hi", **fields):
    return server.client.responses.create(model="tiny", input=input, **fields)


def summary(item):
    if item.type in ("reasoning", "message"):
        return item.type, item.content[0].text
    return item.namespace, item.name, item.input if item.type == "custom_tool_call" else item.arguments


def results_for(response):
    calls = [item for item in response.output if item.type.endswith("_call")]
    return [{"type": f"{call.type}_output", "call_id": call.call_id, "output": call.name} for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("per_step", [1, 1000])
def test_a_stream_joins_to_the_whole_response(agent_server, per_step):
    agent_server.answer(REPLY, per_step)
    whole = create(agent_server, tools=TOOLS)
    with agent_server.client.responses.stream(model="tiny", input="hi", tools=TOOLS) as stream:
        events, final = list(stream), stream.get_final_response()
    expected = [
        ("reasoning", "hm é"),
        ("message", "Wait."),
        (None, "read", '{"n": 1}'),
        (None, "patch", PATCH),
        ("mcp__db__", "read", "{}"),
    ]
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    for items in (whole.output, final.output, done_items):
        assert list(map(summary, items)) == expected
    assert (whole.status, whole.usage.output_tokens) == ("completed", len(agent_server.loop.script))
    assert whole.usage.output_tokens_details.reasoning_tokens == len("<think>hm é".encode())
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == "".join(each[-1] for each in expected)
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_events_have_openais_shapes(agent_server):
    agent_server.answer(REPLY)
    text = agent_server.fetch("/v1/responses", {"input": "hi", "tools": TOOLS, "stream": True})[1]
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_tools_are_flattened_and_every_message_reaches_the_prompt(agent_server):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "brief"}]},
        {"type": "additional_tools", "role": "developer", "tools": [READ | {"name": "late"}]},
        {"role": "user", "content": "hi"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    ]
    create(agent_server, items, instructions="Be", tools=TOOLS, max_output_tokens=1)
    listed, _, turns = agent_server.last_prompt.removeprefix("[tools]").partition("[system]")
    assert {
        tool["function"]["name"]: tool["function"].get("description") or None for tool in json.loads(listed)
    } == {
        "read": None,
        "patch": "Edits.\n\nThe input follows this lark grammar:\nstart: /.+/",
        "mcp__db__read": "A database.",
        "late": None,
    }
    assert turns == "Be</s>[system]brief</s>[user]hi</s>[assistant]"


@pytest.mark.parametrize("template", ["qwen3_6", "gemma3"])
def test_templates_of_one_system_turn_take_instructions_and_developer_messages(start_server, template):
    server = start_server({"template": case(template).source}, context=1024)
    roles = ("developer", "user", "user", "assistant", "developer", "user")
    items = [{"role": role, "content": f"text {index}"} for index, role in enumerate(roles)]
    create(server, items, instructions="text first", max_output_tokens=1)
    assert re.findall(r"text (\w+)", server.last_prompt) == ["first", *"012345"]


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions_and_tools(start_server):
    server = start_server({"template": AGENT_TEMPLATE}, context=1024)
    server.answer("A whole reply.")
    roles = ["user", "assistant"] * 8 + ["user"]
    items = [{"role": role, "content": f"text {index} " + "x" * 80} for index, role in enumerate(roles)]
    request = {"instructions": "text first", "tools": [READ], "tool_choice": "none", "truncation": "auto"}
    response = create(server, items, **request)
    first, oldest, *rest = re.findall(r"text (\w+)", server.last_prompt)
    assert first == "first" and list(map(int, [oldest, *rest])) == list(range(int(oldest), 17))
    assert roles[int(oldest)] == "user" and 1024 - 128 - 230 < response.usage.input_tokens <= 1024 - 128
    assert "read" in server.last_prompt and response.output_text == "A whole reply."
    create(server, items[-3:], **request)
    assert re.findall(r"text (\w+)", server.last_prompt) == ["first", "14", "15", "16"]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(server, [*items, {"role": "user", "content": "x" * 2000}], **request)


def test_truncation_renders_a_prompt_that_fits_once(agent_server, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *args, **kwargs: rendered.append(1) or render(*args, **kwargs)
    )
    create(agent_server, truncation="auto", max_output_tokens=1)
    assert len(rendered) == 1


def test_input_tokens_are_counted_as_a_response_counts_them(agent_server):
    agent_server.answer(REPLY)
    count = partial(agent_server.client.responses.input_tokens.count, model="tiny")
    first = create(agent_server, tools=TOOLS)
    turns = [{"role": role, "content": "x" * 300} for role in ["user", "assistant"] * 4 + ["user"]]
    for fields in (
        {"input": "hi é", "instructions": "Be", "reasoning": {"effort": "none"}},
        {"input": results_for(first), "previous_response_id": first.id, "tools": TOOLS},
        {"input": turns[-3:], "truncation": "auto"},
        {"input": turns[-6:], "truncation": "auto"},  # within the context, but with no room for a reply
        {"input": turns, "truncation": "auto"},
    ):
        counted, used = count(**fields), create(agent_server, **fields).usage.input_tokens
        assert (counted.object, counted.input_tokens) == ("response.input_tokens", used)
        assert used <= 2048 - 256
    assert count(input=turns).input_tokens > 2048
    assert count(previous_response_id=first.id).input_tokens > first.usage.output_tokens
    for fields, cause in [({}, "at least one"), ({"input": "hi", "conversation": "c"}, "not supported")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            count(**fields)


def test_every_way_to_send_a_turn_back_gives_the_same_prompt(agent_server):
    agent_server.answer(REPLY)
    first = create(agent_server, tools=TOOLS, instructions="Only once")
    question, results = {"role": "user", "content": "hi"}, results_for(first)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    turns = f"[user]hi</s>[assistant]{REPLY}</s>[tool]read</s>[tool]patch</s>[tool]read</s>[assistant]"
    for fields in (
        {"input": [question, *first.output, *results]},
        {"input": [question, *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        second = create(agent_server, tools=TOOLS, **fields)
        assert agent_server.last_prompt.endswith("}]" + turns)
    agent_server.client.responses.delete(first.id)  # a response holds all that came before it
    create(agent_server, results_for(second), tools=TOOLS, previous_response_id=second.id)
    assert turns + REPLY in agent_server.last_prompt
    with pytest.raises(openai.BadRequestError, match="not found"):
        create(agent_server, references)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_comes_back_through_its_encrypted_content_alone(agent_server, stream):
    agent_server.answer("<think>hm é</think>Yes.")
    assert create(agent_server).output[0].encrypted_content is None
    reply = create(agent_server, include=["reasoning.encrypted_content"], store=False, stream=stream)
    done = (event.item for event in reply if event.type == "response.output_item.done")
    thought, answer = done if stream else reply.output
    summary = [{"type": "summary_text", "text": "In short"}]
    for packed, expected in [(thought.encrypted_content, "hm é"), ("gAAAAABof-another-provider", "In short")]:
        item = {"type": "reasoning", "summary": summary, "encrypted_content": packed}
        create(agent_server, [{"role": "user", "content": "hi"}, item, answer])
        assert f"[assistant]<think>{expected}</think>Yes." in agent_server.last_prompt


def test_a_call_that_was_cut_short_can_be_sent_back(agent_server):
    agent_server.answer(tool_call("read", {"path": "a" * 50}))
    cut = create(agent_server, tools=[READ], max_output_tokens=50)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert (
        create(agent_server, results_for(cut), tools=[READ], previous_response_id=cut.id).status
        == "completed"
    )


def test_tool_choice(agent_server):
    agent_server.answer(tool_call("patch", {"input": PATCH}))
    patch = {"type": "custom", "name": "patch"}
    for choice in (patch, {"type": "allowed_tools", "mode": "required", "tools": [patch]}):
        assert create(agent_server, tools=TOOLS, tool_choice=choice).output[0].input == PATCH
    assert '"read"' not in agent_server.last_prompt


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "only a function"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not in tools"),
        ({"tools": [*TOOLS, READ | {"name": "mcp__db__read"}]}, "both be called"),
        ({"tools": [{"type": "custom"}]}, "`name`"),
        ({"tools": [{"name": "f"}]}, "needs a type"),
        ({"input": []}, "input must hold"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"input": [{"type": "compaction"}]}, "'compaction'"),
        ({"input": [{"type": "reasoning", "content": 1}]}, "content"),
        ({"input": [{"type": "reasoning", "encrypted_content": "paceline-1:é"}]}, "is damaged"),
        ({"input": [{"type": "function_call"}]}, "`name`"),
    ],
)
def test_bad_requests(agent_server, fields, cause):
    status, body, _ = agent_server.fetch("/v1/responses", {"input": "hi"} | fields)
    assert status == 400 and cause in body["error"]["message"]


def test_custom_input_is_decoded_wherever_it_is_cut():
    text = 'a"\\\n\u00e9\U0001f600 \\u0041'
    for arguments in (json.dumps({"input": text}), json.dumps({"input": text}, ensure_ascii=False)):
        decoder = CustomInputDecoder()
        assert "".join(map(decoder.feed, arguments)) == CustomInputDecoder().feed(arguments) == text


def test_a_stored_response_belongs_to_its_key(start_server):
    server = start_server(api_key=["a", "b"])
    mine, theirs = (server.client.with_options(api_key=key).responses for key in "ab")
    fields = {"model": "tiny", "input": "hi", "max_output_tokens": 2}
    stored = mine.create(**fields, extra_headers={"X-Request-Id": "same"})
    assert stored.id != mine.create(**fields, extra_headers={"X-Request-Id": "same"}).id
    for use in (theirs.retrieve, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            use(stored.id)
    for attempt in ({"previous_response_id": stored.id}, {"input": [{"id": stored.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            theirs.create(**fields | attempt)
        mine.create(**fields | attempt)
    assert mine.retrieve(stored.id) == stored


def test_max_tokens_bounds_a_response_unless_max_output_tokens_does(agent_server):
    agent_server.answer("A long reply.")
    assert create(agent_server, extra_body={"max_tokens": 3}).output_text == "A l"
    assert create(agent_server, extra_body={"max_tokens": 3}, max_output_tokens=1).output_text == "A"


def test_what_cannot_be_done_with_a_stored_response(agent_server):
    responses, stored = agent_server.client.responses, create(agent_server, max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        responses.retrieve(stored.id, stream=True)
    for use in (responses.input_items.list, responses.cancel):
        with pytest.raises(openai.NotFoundError, match="no route"):
            use(stored.id)
    assert responses.retrieve(stored.id, stream=False) == stored


def test_what_is_not_stored(start_server):
    server = start_server({"template": AGENT_TEMPLATE}, context=4096, response_store_bytes=2000)
    fields = {"max_output_tokens": 1}
    private, oldest = create(server, store=False, **fields), create(server, **fields)
    too_large = create(server, "a" * 2000, **fields)
    assert (private.store, oldest.store, too_large.store) == (False, True, False)
    for absent in (private, too_large):
        assert server.fetch(f"/v1/responses/{absent.id}")[0] == 404
        assert server.fetch("/v1/responses", {"input": [{"id": absent.output[0].id}]})[0] == 400
    assert server.fetch(f"/v1/responses/{oldest.id}")[0] == 200
    newest = [create(server, **fields) for _ in range(4)][-1]
    assert [server.fetch(f"/v1/responses/{each.id}")[0] for each in (oldest, newest)] == [404, 200]
