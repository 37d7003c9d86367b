"""Each template's richest turn, as transformers renders it, read back on all three APIs and sent back."""

import json
from contextlib import contextmanager

import msgspec
import pytest
from chat_cases import CASES, QUESTION, case, summary
from http_client import Server
from scripted import EOS, ScriptedEngine, threaded_server, tool_call, write_tokenizer

from paceline.config import EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.settings import FrontendConfig
from paceline.server.routes import ROUTES
from paceline.server.service import Service
from paceline.server.settings import ServerConfig

CONTEXT = 8192
QUICK = ("harmony", "qwen_xml", "mistral_ids")
SYSTEM, USER = (message["content"] for message in QUESTION)


def as_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Chat:
    path = "/v1/chat/completions"

    def body(self, case):
        return {"messages": QUESTION, "tools": case.tools or []}

    def ask(self, server, body, stream):
        """Return the reply as the SDK gives it, in the form in which a client sends it back."""
        completions = server.client.chat.completions
        if not stream:
            return completions.create(model="tiny", **body).choices[0].message.model_dump(exclude_none=True)
        with completions.stream(model="tiny", **body) as events:
            return events.get_final_completion().choices[0].message.model_dump(exclude_none=True)

    def as_message(self, reply):
        return reply

    def next_body(self, case, reply):
        return self.body(case) | {"messages": case.history(reply)}

    def deltas(self, event):
        """Yield what each piece of text in a streamed event belongs to, and the text."""
        delta = event["choices"][0]["delta"]
        yield "reasoning", delta.get("reasoning")
        yield "content", delta.get("content")
        for call in delta.get("tool_calls", []):
            yield "name", call["function"].get("name")
            yield "arguments", call["function"]["arguments"]


class Responses:
    path = "/v1/responses"

    def body(self, case):
        tools = [{"type": "function", **tool["function"]} for tool in case.tools or []]
        return {"instructions": SYSTEM, "input": QUESTION[1:], "tools": tools}

    def ask(self, server, body, stream):
        if not stream:
            return server.client.responses.create(model="tiny", **body).model_dump()["output"]
        events = server.client.responses.create(model="tiny", stream=True, **body)
        return [event.item.model_dump() for event in events if event.type == "response.output_item.done"]

    def as_message(self, items):
        def text(kind):
            return "".join(item["content"][0]["text"] for item in items if item["type"] == kind)

        calls = [
            as_call(each["call_id"], each["name"], each["arguments"]) for each in items if "call_id" in each
        ]
        return {"content": text("message"), "reasoning": text("reasoning"), "tool_calls": calls}

    def next_body(self, case, items):
        following = [
            {"type": "function_call_output", "call_id": each["tool_call_id"], "output": each["content"]}
            if each["role"] == "tool"
            else each
            for each in case.history(self.as_message(items))[3:]
        ]
        return self.body(case) | {"input": [QUESTION[1], *items, *following]}

    def deltas(self, event):
        kinds = {
            "reasoning_text": "reasoning",
            "output_text": "content",
            "function_call_arguments": "arguments",
        }
        if "delta" in event:
            yield kinds[event["type"].split(".")[1]], event["delta"]
        elif event["type"] == "response.output_item.added":
            yield "name", event["item"].get("name")


class Messages:
    path = "/v1/messages"

    def body(self, case):
        functions = [tool["function"] for tool in case.tools or []]
        tools = [
            {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
            for each in functions
        ]
        return {"system": SYSTEM, "messages": QUESTION[1:], "tools": tools, "max_tokens": 2000}

    def ask(self, server, body, stream):
        messages = server.anthropic().messages
        if not stream:
            return messages.create(model="tiny", **body).model_dump()["content"]
        with messages.stream(model="tiny", **body) as events:
            return [block.model_dump() for block in events.get_final_message().content]

    def as_message(self, blocks):
        def text(kind):
            return "".join(block[kind] for block in blocks if block["type"] == kind)

        calls = [
            as_call(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        return {"content": text("text"), "reasoning": text("thinking"), "tool_calls": calls}

    def next_body(self, case, blocks):
        following = [
            {"type": "tool_result", "tool_use_id": each["tool_call_id"], "content": each["content"]}
            if each["role"] == "tool"
            else {"type": "text", "text": each["content"]}
            for each in case.history(self.as_message(blocks))[3:]
        ]
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": following}]
        return self.body(case) | {"messages": [QUESTION[1], *turns]}

    def deltas(self, event):
        yield "name", event.get("content_block", {}).get("name")
        for kind, field in (("reasoning", "thinking"), ("content", "text"), ("arguments", "partial_json")):
            yield kind, event.get("delta", {}).get(field)


APIS = (Chat(), Responses(), Messages())


@contextmanager
def serving(case, folder):
    tokenizer = write_tokenizer(folder, template=case.source, special=case.special_tokens)
    loop = ScriptedEngine(CONTEXT)
    with threaded_server(loop, folder, default_chat_template_kwargs=case.kwargs) as url:
        yield Server(url, loop, tokenizer)


def cases(quick=()):
    return [
        pytest.param(case, id=case.name, marks=[] if case.name in quick else [pytest.mark.nightly])
        for case in CASES
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(QUICK))
def test_a_turn_is_read_back_and_gives_transformers_prompt(case, tmp_path):
    with serving(case, tmp_path) as server:
        for api in APIS:
            for stream in (False, True):
                server.answer(case.reply, per_step=5 if stream else 1000)
                reply = api.ask(server, api.body(case), stream)
                message = api.as_message(reply)
                assert summary(message) == summary(case.turn), (api.path, stream)
                server.loop.per_step = 1000
                api.ask(server, api.next_body(case, reply), stream=False)
                # The turn as it was first written, under the ids that the server gave its calls.
                turn = case.turn
                if not case.calls:  # plain text comes back as it is, with any space that starts it
                    turn["content"] = message["content"]
                for call, given in zip(
                    turn.get("tool_calls", []), message.get("tool_calls", []), strict=True
                ):
                    call["id"] = given["id"]
                expected = case.next_prompt(turn)
                if case.lists_tools:
                    assert server.last_prompt == expected, (api.path, stream)
                else:
                    assert server.last_prompt.partition(USER)[2] == expected.partition(USER)[2]


@pytest.mark.parametrize("case", cases())
def test_a_stream_is_the_same_wherever_it_is_split(case, tmp_path):
    """Without a socket or an engine, so that the test decides where each chunk ends."""
    tokenizer = write_tokenizer(tmp_path, template=case.source, special=case.special_tokens)
    assets = Assets(
        EngineConfig(model=str(tmp_path)), FrontendConfig(default_chat_template_kwargs=case.kwargs)
    )
    input_processor = InputProcessor(assets, ScriptedEngine(CONTEXT).info, seed=0)
    service = Service(ServerConfig(), input_processor, None, None, "tiny", None, None)
    tokens = [*tokenizer.encode(case.reply, add_special_tokens=False).ids, EOS]

    def streamed(api, chunks):
        route = ROUTES[api.path]
        body = msgspec.convert(api.body(case) | {"stream": True, "store": False}, route.schema)
        reply = route.handler(service, body, "id")
        (sequence,), data = reply.sequences, reply.first_events
        for chunk in chunks:
            for token in chunk:
                sequence.push(token, None)
            data += reply.events(sequence)
        joined = dict.fromkeys(["reasoning", "content", "name", "arguments"], "")
        for line in (data + reply.last_events()).splitlines():
            if line.startswith(b"data: {"):
                for kind, text in api.deltas(json.loads(line[6:])):
                    joined[kind] += text or ""
        return joined

    whole = streamed(APIS[0], [tokens])
    reasoning, content, calls = summary(case.turn)
    assert (whole["reasoning"], whole["content"].strip()) == (reasoning, content)
    assert whole["name"] == "".join(name for name, _ in calls)
    assert json.loads(f"[{whole['arguments'].replace('}{', '},{')}]") == [arguments for _, arguments in calls]
    for api in APIS:
        assert streamed(api, [[token] for token in tokens]) == whole
        for split in range(1, len(tokens)):
            assert streamed(api, [tokens[:split], tokens[split:]]) == whole, (api.path, split)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "statuses"),
    [("Par", ["completed", "incomplete"]), ('<tool_call>\n{"name": "write', ["completed"])],
)
def test_a_call_that_a_stop_string_cuts_is_not_ready_to_run(agent_server, stream, stop, statuses):
    agent_server.answer(
        tool_call("get_weather", {"city": "Rome"}) + tool_call("write_file", {"text": "Paris"})
    )
    client, tools = agent_server.client, case("qwen_xml")
    reply = client.responses.create(
        model="tiny", stream=stream, extra_body={"stop": stop}, **Responses().body(tools)
    )
    response = list(reply)[-1].response if stream else reply
    assert ([item.status for item in response.output], response.status) == (statuses, statuses[-1])
    assert not (response.incomplete_details and response.incomplete_details.reason)
    messages = agent_server.anthropic().messages
    body = Messages().body(tools) | {"model": "tiny", "stop_sequences": [stop]}
    if stream:
        with messages.stream(**body) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**body)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert [block.input for block in message.content] == [{"city": "Rome"}, {}][: len(statuses)]


@pytest.mark.parametrize("after", ["", "</tool_call>Done."])
def test_a_call_that_breaks_off_is_not_ready_to_run(start_server, after):
    tools = case("qwen_xml")
    server = start_server({"template": tools.source}, context=CONTEXT)
    server.answer(
        "<tool_call>\n<function=get_weather>\n<parameter=city" + after.replace("</", "</function></")
    )
    response = server.client.responses.create(model="tiny", **Responses().body(tools))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    message = server.anthropic().messages.create(model="tiny", **Messages().body(tools))
    assert (message.stop_reason, message.content[0].input) == ("end_turn", {})


NO_EMPTY_REPLY = (
    "{% for m in messages %}{% if not m.content %}{{ raise_exception('It is empty.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
)


@pytest.mark.parametrize("name", [None, "mistral_medium_3_5"])
def test_an_empty_reply_can_be_sent_back(start_server, name):
    server = start_server({"template": case(name).source if name else NO_EMPTY_REPLY}, context=CONTEXT)
    server.answer("")
    question, again = QUESTION[1], {"role": "user", "content": "And then?"}
    empty = {"role": "assistant", "content": ""}
    reply = Chat().ask(server, {"messages": [question]}, stream=False)
    items = Responses().ask(server, {"input": [question]}, stream=False)
    blocks = Messages().ask(server, {"messages": [question], "max_tokens": 9}, stream=False)
    for api, body in [
        (Chat(), {"messages": [question, reply, again]}),
        (Chat(), {"messages": [question, empty | {"content": None}, again]}),
        (Responses(), {"input": [question, *items, again]}),
        (Responses(), {"input": [question, empty, again]}),
        (Messages(), {"messages": [question, empty | {"content": blocks}, again], "max_tokens": 9}),
        (Messages(), {"messages": [question, empty, again], "max_tokens": 9}),
    ]:
        api.ask(server, body, stream=False)
        assert "And then?" in server.last_prompt.partition(USER)[2]
