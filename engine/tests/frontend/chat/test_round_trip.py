"""What a template writes is what the parser reads and the grammar allows, and it goes back as it came."""

import json
import re
from copy import deepcopy

import pytest
from chat_cases import CASES, QUESTION, TOOLS, summary
from chat_front_end import FrontEnd

from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.reply_parser import ReplyParser

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.slow
@each_case
def test_the_format_is_found_and_the_richest_turn_goes_both_ways(case, tmp_path):
    front_end = FrontEnd(tmp_path, case.source, case.special_tokens)
    expected = f"tool calls: {case.tool_format or 'none'}, reasoning: {case.reasoning_format or 'none'}"
    assert front_end.format.describe() == expected
    request = {"tools": case.tools, "chat_template_kwargs": case.kwargs}
    turn = front_end.admit(**request)
    message = front_end.play(turn, case.reply)
    assert summary(message) == summary(case.turn)

    if constraint := turn.sequences[0].constraint:
        for at in range(len(case.reply) + 1):
            parser = ReplyParser(constraint.format, constraint.rules)
            events = parser.feed(case.reply[:at], last=False) + parser.feed(case.reply[at:], last=True)
            assert summary(as_message(events)) == summary(case.turn)
            kinds = [event.kind for event in events if event.kind.startswith("call")]
            assert kinds == ["call_start", "call_end"] * case.calls

    prompt = front_end.admit(case.history(message), **request).prompt
    if not case.lists_tools:
        assert all(json.dumps(tool["function"]) in prompt for tool in TOOLS)
        prompt = re.sub("(?s)\n\n## Tools.*?(?=<｜User｜>)", "", prompt)
    assert prompt == case.next_prompt(message)
    if case.writes_text_after_results:
        assert prompt.startswith(turn.prompt) and "<channel|>Let me look.<|tool_call>" in prompt
        assert prompt.endswith("<tool_response|><|channel>thought\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "as_tokens", [True, pytest.param(False, marks=pytest.mark.nightly)], ids=["tokens", "text"]
)
@pytest.mark.parametrize("case", [case for case in CASES if case.calls], ids=lambda case: case.name)
def test_the_grammar_allows_the_native_turn_and_only_listed_tools(case, as_tokens, tmp_path):
    front_end = FrontEnd(tmp_path, case.source, case.special_tokens if as_tokens else ())
    strict_tools = deepcopy(TOOLS)
    for tool in strict_tools:
        tool["function"]["strict"] = True
    loose, strict = (
        front_end.admit(QUESTION, tools=tools, chat_template_kwargs=case.kwargs)
        for tools in (TOOLS, strict_tools)
    )
    assert front_end.allows(loose, case.reply) and front_end.allows(strict, case.reply)
    stray_key = case.reply.replace("days", "daze")
    assert front_end.allows(loose, stray_key) and not front_end.allows(strict, stray_key)
    stray_tool = case.reply.replace("get_weather", "get_wetter")
    if front_end.format.tools[0].marker_optional:  # with no marker, that is no call at all
        assert "tool_calls" not in front_end.play(loose, stray_tool)
    else:
        assert not front_end.allows(loose, stray_tool)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.calls], ids=lambda case: case.name)
def test_a_reply_cut_anywhere_streams_a_prefix_and_can_be_sent_back(case, tmp_path):
    front_end = FrontEnd(tmp_path, case.source)
    request = {"tools": TOOLS, "chat_template_kwargs": case.kwargs}
    constraint = front_end.admit(**request).sequences[0].constraint
    whole = as_message(ReplyParser(constraint.format, constraint.rules).feed(case.reply, last=True))
    streamed, parser = [], ReplyParser(constraint.format, constraint.rules)
    for at, character in enumerate(case.reply):
        streamed += parser.feed(character, last=False)
        if case.reply[:at].endswith("São Pa"):
            assert as_message(streamed)["tool_calls"][0]["function"]["arguments"] == '{"city": "São Pau'
            cut = as_message(
                ReplyParser(constraint.format, constraint.rules).feed(case.reply[:at], last=True)
            )
    assert summary(as_message(streamed + parser.feed("", last=True))) == summary(whole)

    assert cut["tool_calls"][0]["function"]["arguments"] == '{"city": "São Pa'
    prompt = front_end.assets.template.render(case.history(cut), tools=TOOLS)
    assert "get_weather" in prompt.partition("What now?")[2] and "Result 0." in prompt
