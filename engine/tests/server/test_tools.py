"""Tools and reasoning on chat completions, through the official client."""

import asyncio
import json
from collections import Counter

import openai
import pytest
from http_client import Server
from scripted import ScriptedEngine, threaded_server, write_tokenizer

from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.server import sequence_parser

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
EXPECTED = [("f", '{"box": {"size": 3}}'), ("g", "{}")]
CALLS = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in EXPECTED]
REPLY = "<think>hm é</think>\nWait." + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in CALLS)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder, loop = tmp_path_factory.mktemp("tools"), ScriptedEngine(context=1024)
    tokenizer = write_tokenizer(folder, special=["<tool_call>", "</think>"])
    with threaded_server(loop, folder, tool_call_parser="hermes", reasoning_parser="qwen3") as url:
        yield Server(url, loop, tokenizer)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


@pytest.mark.parametrize("per_step", [1, 2, 7, 1000])
def test_streamed_calls_and_reasoning_join_to_the_unstreamed(server, per_step):
    server.answer(REPLY, per_step)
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
    server.answer(REPLY)
    message = server.chat(tools=TOOLS, parallel_tool_calls=False, include_reasoning=False).choices[0].message
    assert (calls_of(message), message.reasoning) == (EXPECTED[:1], None)
    choice = server.chat(tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize(("stop", "reason"), [("size", "stop"), ('\n<tool_call>\n{"name": "g', "tool_calls")])
def test_a_call_that_a_stop_string_cuts_is_not_ready_to_run(server, stop, reason):
    server.answer(REPLY)
    assert server.chat(tools=TOOLS, stop=[stop]).choices[0].finish_reason == reason


def test_forced_calls_need_no_parser(start_server):
    server = start_server(context=1024)
    server.answer(f"[{', '.join(CALLS)}]")
    choice = server.chat(tools=TOOLS, tool_choice="required").choices[0]
    assert (calls_of(choice.message), choice.message.content) == (EXPECTED, None)
    server.answer(CALLS[1])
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


def test_arguments_stream_as_they_are_made(server):
    server.answer(REPLY, per_step=1)
    server.loop.stall_after = len(
        server.tokenizer.encode(REPLY.partition("size")[0], add_special_tokens=False)
    )
    messages, arguments = [{"role": "user", "content": "hi"}], ""
    with server.client.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, stream=True, timeout=30
    ) as stream:
        while not arguments.startswith('{"box": {'):
            arguments += "".join(
                call.function.arguments for call in next(stream).choices[0].delta.tool_calls or []
            )


def test_a_thinking_budget_and_a_structural_tag_constrain_the_reply(server):
    structure = {"begin": "<a>", "schema": {"type": "integer"}, "end": "</a>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<a>"]}
    for fields in (
        {"thinking_token_budget": 0},
        {"response_format": tag},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
    ):
        server.chat(max_tokens=1, **fields)
        assert server.loop.added[-1].logits_processors.grammar
    with pytest.raises(openai.BadRequestError, match="structural_tag"):
        server.chat(response_format={"type": "structural_tag"})


@pytest.mark.parametrize("per_step", [1, 7, 1000])
def test_usage_counts_the_reasoning_of_every_choice(server, per_step):
    server.answer(REPLY, per_step)
    each = len("<think>hm é".encode())
    fields = {"tools": TOOLS, "n": 2, "include_reasoning": False}
    last_chunk = server.stream_chat(stream_options={"include_usage": True}, **fields)[-1]
    for usage in (server.chat(**fields).usage, last_chunk.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2 * each
    assert server.chat(max_tokens=9).usage.completion_tokens_details.reasoning_tokens == 9
    server.answer("No thought.")
    assert server.chat().usage.completion_tokens_details.reasoning_tokens == 0


def test_long_reasoning_is_parsed_in_slices_between_which_other_requests_run(server, monkeypatch):
    turns_of_the_loop, parsed_in, feed = [], [], ReplyParser.feed

    def watched(*arguments):
        asyncio.get_running_loop().call_soon(turns_of_the_loop.append, None)
        parsed_in.append(len(turns_of_the_loop))
        return feed(*arguments)

    monkeypatch.setattr(ReplyParser, "feed", watched)
    monkeypatch.setattr(sequence_parser, "TOKENS_AT_ONCE", 16)
    server.answer(f"<think>{'hm ' * 100}so</think>Done.", per_step=1000)
    reply = server.chat()
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (
        "hm " * 100 + "so",
        "Done.",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("<think>") + 302
    assert max(Counter(parsed_in).values()) == 16


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_as_if_no_others_were_listed(agent_server, mode):
    agent_server.answer(f"<tool_call>\n{CALLS[1]}\n</tool_call>" * 2)
    choice = agent_server.chat(tools=TOOLS, tool_choice=allowed_tools(mode, "g")).choices[0]
    assert (calls_of(choice.message), choice.finish_reason) == (EXPECTED[1:] * 2, "tool_calls")
    agent_server.chat(tools=TOOLS[1:], tool_choice=mode)
    narrowed, plain = agent_server.loop.added
    assert (narrowed.prompt, narrowed.logits_processors) == (plain.prompt, plain.logits_processors)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (allowed_tools("auto", "h"), "not in tools"),
        (allowed_tools("required"), "needs tools"),
        (allowed_tools("none", "f"), "mode"),
        ({"type": "allowed_tools"}, "allowed_tools in tool_choice"),
    ],
)
def test_bad_allowed_tools(server, choice, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(tools=TOOLS, tool_choice=choice)
