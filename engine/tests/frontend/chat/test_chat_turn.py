"""From a conversation to a prompt, a constraint and a parser, in the cases that the round trips leave out."""

import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from chat_cases import CALLS, OWN_CASES, REASONING, TOOLS, case, own_template, summary
from chat_front_end import VOCAB, FrontEnd, sample
from scripted import write_tokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.formats.arguments.base import typed_json
from paceline.frontend.params import RequestError, StructuredOutputsParams
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.structured_output import compiler
from paceline.frontend.structured_output.branches import branches

USER = {"role": "user", "content": "Hi."}
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO = [("get_weather", {"city": "Oslo"})]


@pytest.fixture
def load(tmp_path):
    return lambda name, **settings: FrontEnd(
        tmp_path, case(name).source, case(name).special_tokens, **settings
    )


def whole(turn, text):
    return summary(as_message(turn.parsers[0].feed(text, last=True)))


def said(*roles):
    return [{"role": role, "content": f"Said {index}."} for index, role in enumerate(roles)]


@pytest.mark.parametrize("name", ["harmony", "gptoss"])
def test_harmonys_channels_come_apart_with_no_flag(load, name):
    front_end, then = load(name), "<|end|><|start|>assistant"
    reply = f"<|channel|>analysis<|message|>Hm.{then}<|channel|>final<|message|>Hello."
    assert summary(front_end.play(front_end.admit(), reply)) == ("Hm.", "Hello.", [])
    call = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}'
    reply = f"<|channel|>commentary<|message|>One moment.{then}{call}"
    turn = front_end.admit(tools=TOOLS)
    assert front_end.allows(turn, reply)
    assert summary(front_end.play(turn, reply)) == ("", "One moment.", OSLO)
    assert whole(front_end.admit(), "No header.") == ("", "No header.", [])


@pytest.mark.parametrize(
    "name",
    ["gptoss", "qwen3_6", "gemma3", "mistral", "mistral_medium_3_5", "deepseek_r1_distill_v2", "glm4_7"],
)
def test_every_system_and_developer_message_reaches_the_prompt_in_order(load, name):
    messages = said("system", "developer", "user", "user", "assistant", "developer", "user")
    assert re.findall(r"Said (\d)", load(name).admit(messages).prompt) == list("0123456")


def test_system_turns_are_merged_for_a_template_that_takes_one(tmp_path):
    strict = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    prompt = FrontEnd(tmp_path, strict + PLAIN).admit(said("system", "developer", "user", "system")).prompt
    assert prompt == "[system]Said 0.\n\nSaid 1.[user]Said 2.[user]Said 3."


def test_content_takes_the_shape_that_the_template_loops_over(tmp_path):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }};{% endfor %}{% endfor %}"
    assert FrontEnd(tmp_path, source).admit([USER]).prompt == "Hi.;"


def test_a_named_template_is_found_in_its_folder(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(case("hermes").source)
    front_end = FrontEnd(tmp_path, PLAIN)
    assert front_end.admit([USER]).prompt == "[user]Hi."
    turn = front_end.admit([USER], tools=TOOLS)
    assert "write_file" in turn.prompt and whole(turn, CALL) == ("", "", OSLO)


def test_tools_go_into_the_system_turn_or_else_are_refused(tmp_path):
    source = case("deepseek").source.replace("{% if tools %}", "{% if false %}")
    system = FrontEnd(tmp_path, source).admit(tools=TOOLS).prompt.partition("<|turn|>user")[0]
    assert system.startswith("<|turn|>system: Be brief.") and "write_file" in system
    assert "<｜tool▁call▁begin｜>tool_name" in system
    with pytest.raises(RequestError, match="no place for tools"):
        FrontEnd(tmp_path, PLAIN, tool_call_parser="hermes").admit(tools=TOOLS)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        FrontEnd(tmp_path, "{{ tools }}" + PLAIN).admit(tools=TOOLS)


@pytest.mark.parametrize(
    ("instructions", "special", "name", "marker"),
    [
        ("Answer with <|tool_call|> and a list.", [], "granite", "<|tool_call|>[{"),
        ("", ["<|tool_call_start|>", "<|tool_call_end|>"], "lfm2", "<|tool_call_start|>[get_weather("),
    ],
)
def test_a_template_that_cannot_write_calls_has_them_written_for_it(
    tmp_path, instructions, special, name, marker
):
    front_end = FrontEnd(tmp_path, "{{ tools }}" + instructions + PLAIN, special)
    assert front_end.format.tools[0].name == name
    written = front_end.admit(case("hermes").history(), tools=TOOLS).prompt.partition("[assistant]")[2]
    assert marker in written
    assert whole(front_end.admit(tools=TOOLS), written.partition("[tool]")[0])[2] == CALLS


@pytest.mark.parametrize("name", ["hermes", "llama", "qwen_xml", "harmony"])
def test_tools_and_a_response_format_work_together(load, name):
    front_end, own = load(name), case(name)
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    turn = front_end.admit(params={"structured_outputs": StructuredOutputsParams(json=schema)}, tools=TOOLS)
    head = "<|channel|>final<|message|>" if name == "harmony" else "<think>Hm.</think>"
    assert front_end.allows(turn, own.reply.replace("Let me look.", ""))
    assert front_end.allows(turn, head + '{"name": "Bob"}')
    assert not front_end.allows(turn, head + "Bob") and not front_end.allows(turn, head + "{}")
    check = turn.sequences[0].constraint.find_violation
    assert check(head + '{"name": "Bob"}') is None and "required" in check(head + "{}")


def test_a_strict_call_that_breaks_its_schema_fails_the_check(load):
    constraint = load("hermes").admit(tools=TOOLS, tool_choice="required").sequences[0].constraint
    assert constraint.find_violation(CALL) is None
    assert "get_weather" in constraint.find_violation(CALL.replace('"Oslo"', "1"))
    assert constraint.find_violation("<tool_call>") == "it holds no tool call"


def test_a_named_tool_and_serial_calls_allow_one_call(load):
    front_end = load("hermes")
    named = front_end.admit(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_weather"}}
    )
    serial = front_end.admit(tools=TOOLS, parallel_tool_calls=False)
    for turn in (named, serial):
        assert front_end.allows(turn, CALL) and not front_end.allows(turn, f"{CALL}\n{CALL}")
    assert front_end.allows(serial, "No <|turn|> call.") and not front_end.allows(named, "No call.")


@pytest.mark.slow
@pytest.mark.parametrize("own", [each for each in OWN_CASES if each.has_text], ids=lambda each: each.name)
@pytest.mark.parametrize("thought", ["", "<think>"])
def test_a_marker_that_is_spelled_out_starts_the_grammar_too(load, own, thought):
    front_end = load(own.name)
    turn, format = front_end.admit(tools=TOOLS), front_end.format.tools[0]

    def reply(name):
        rest = format.write([(name, {"city": "Oslo"}, "a1b2c3d4e")]).lstrip().removeprefix(format.marker)
        return front_end.ids(f"{thought}So. ") + front_end.spelled(format.marker) + front_end.ids(rest)

    assert front_end.allows(turn, reply("get_weather")) and not front_end.allows(turn, reply("unlisted"))
    assert front_end.allows(turn, front_end.spelled(f"Only {format.marker[:-1]} text."))


def test_a_spelled_closing_tag_ends_the_thought_for_the_grammar_too(load):
    front_end = load("hermes")
    turn = front_end.admit(params={"structured_outputs": StructuredOutputsParams(choice=["Yes"])})
    thought = front_end.ids("<think>Hm.") + front_end.spelled("</think>")
    assert front_end.allows(turn, thought + front_end.ids("Yes"))
    assert not front_end.allows(turn, thought + front_end.ids("No</think>Yes"))


@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
def test_harmonys_text_cannot_spell_out_a_call(tmp_path, as_tokens):
    front_end = FrontEnd(
        tmp_path, case("harmony").source, case("harmony").special_tokens if as_tokens else ()
    )
    turn, answer = front_end.admit(tools=TOOLS), front_end.ids("<|channel|>final<|message|>Hi.")
    assert front_end.allows(turn, answer + front_end.spelled(" to=functions.unlisted"))
    header = "<|end|><|start|>assistant to=functions.unlisted<|message|>"
    assert not front_end.allows(turn, answer + front_end.spelled(header + "{}"))


def test_requests_that_bring_one_grammar_together_compile_it_once(load, monkeypatch):
    front_end, compiled, call = load("hermes"), [], compiler._helpers.call
    all_asked = threading.Barrier(8)

    class InProgress(dict):
        def setdefault(self, key, value):
            first = super().setdefault(key, value)
            all_asked.wait(30)
            return first

    monkeypatch.setattr(compiler, "_in_progress", InProgress())
    monkeypatch.setattr(compiler._helpers, "call", lambda *given: compiled.append(given) or call(*given))
    with ThreadPoolExecutor(8) as threads:
        turns = list(threads.map(lambda _: front_end.admit(tools=TOOLS, tool_choice="required"), range(8)))
    assert len(compiled) == 1 and all(front_end.allows(turn, CALL) for turn in turns)
    assert not compiler._in_progress


def test_a_call_ends_the_thought(load):
    front_end, reply = load("hermes"), f"<think>Hm.\n{CALL}"
    for choice in ("auto", "required"):
        turn = front_end.admit(tools=TOOLS, tool_choice=choice)
        assert front_end.allows(turn, reply) and summary(front_end.play(turn, reply)) == ("Hm.", "", OSLO)


THINKING_ON, THINKING_OFF = ({"chat_template_kwargs": {"enable_thinking": each}} for each in (True, False))
AFTER_A_TOOL = {"messages": case("hermes").history(), "tools": TOOLS}


@pytest.mark.parametrize(
    ("name", "parser", "request_fields", "is_thought"),
    [
        ("qwen3", None, {}, True),
        ("qwen3", None, AFTER_A_TOOL, True),
        ("qwen3", None, THINKING_OFF, False),
        ("qwen3", None, {"params": {"ignore_eos": True}}, False),
        ("gemma4_v10", None, THINKING_ON, True),
        ("gemma4_v10", None, {}, False),
        ("gemma4_v10", "gemma4", AFTER_A_TOOL, False),
        ("deepseekv3_v6", None, AFTER_A_TOOL, False),
        ("mistral_medium_3_5", "mistral", {}, False),
        ("lfm2_2_5_v4", None, {}, False),
        ("hermes", None, {}, False),
        ("hermes", "qwen3", {}, True),
        ("hermes", "qwen3", THINKING_OFF, False),
        ("hermes", "deepseek_r1", {}, True),
    ],
)
def test_only_a_model_that_is_due_to_think_may_leave_out_the_opening_tag(
    load, name, parser, request_fields, is_thought
):
    front_end = load(name, reasoning_parser=parser)

    def streamed(text):
        (parser,) = front_end.admit(**request_fields).parsers
        events = [event for character in text for event in parser.feed(character, last=False)]
        return summary(as_message(events + parser.feed("", last=True)))

    reply = f"Hm.{front_end.format.reasoning.end}Yes."
    expected = ("Hm.", "Yes.", []) if is_thought else ("", reply, [])
    assert whole(front_end.admit(**request_fields), reply) == streamed(reply) == expected
    assert streamed("Yes.") == ("", "Yes.", [])
    # Nothing waits for a model that does not think, nor for one that opens its thought.
    assert bool(front_end.admit(**request_fields).parsers[0].feed("Yes", last=False)) != is_thought
    (first,) = (
        front_end.admit(**request_fields).parsers[0].feed(front_end.format.reasoning.start + "Hm", False)
    )
    assert (first.kind, first.text) == ("reasoning", "Hm")


@pytest.mark.parametrize(
    ("prefill", "reasoning"), [("<think>Let me", "see."), ("<think>a</think>Let me", "")]
)
def test_a_prefilled_thought_goes_on(load, prefill, reasoning):
    front_end = load("hermes")
    messages = [USER, {"role": "assistant", "content": prefill}]
    turn = front_end.admit(messages, continue_final_message=True, add_generation_prompt=False)
    assert summary(front_end.play(turn, " see.</think>Yes."))[0] == reasoning


@pytest.mark.parametrize("name", ["harmony", "gptoss", "llama3_1", "mistral_list", "deepseek_r1_distill_v2"])
def test_any_clients_calls_and_results_reach_the_prompt(load, name):
    messages = json.loads(json.dumps(case("hermes").history()).replace("callid00", "toolu_01ABCDEFGHIJ"))
    bare_tool = {"type": "function", "function": {"name": "bare"}}
    history = load(name).admit(messages, tools=[*TOOLS, bare_tool]).prompt.partition("What now?")[2]
    assert all(text in history for text in ("São Paulo", "owner", "Result 0.", "Result 1."))
    assert REASONING in history or name not in ("harmony", "gptoss")


def test_a_call_id_is_no_part_of_the_name_and_is_never_given_twice(tmp_path):
    front_end = FrontEnd(
        tmp_path, "{{ tools }}" + PLAIN, ["[TOOL_CALLS]", "[CALL_ID]"], tool_call_parser="mistral"
    )
    reply = '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}' * 2
    message = front_end.play(front_end.admit(tools=TOOLS), reply)
    assert summary(message)[2] == OSLO * 2
    assert message["tool_calls"][0]["id"] == "a1b2c3d4e" != message["tool_calls"][1]["id"]


@pytest.mark.parametrize("budget", [0, 1, 9])
@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
def test_the_thought_is_closed_at_its_budget(tmp_path, budget, as_tokens):
    source = case("hermes").source.replace("assistant: {% endif %}", "assistant: <think>{% endif %}")
    front_end = FrontEnd(tmp_path, source, case("hermes").special_tokens if as_tokens else ())
    weights = np.full(VOCAB, 1e-12)
    weights[front_end.ids("a")], weights[2] = 1, 0.2  # a model that would think for ever
    sequence = sample(front_end.admit(params={"thinking_token_budget": budget}), 0, random.Random(0), weights)
    assert sequence.text.startswith("a" * budget + "</think>") and sequence.finish_reason == "stop"


def test_the_effort_and_the_switch_are_given_in_the_templates_terms(tmp_path):
    refuse = "{{ raise_exception('no') if reasoning_effort | default('none') not in ['none', 'high'] }}"
    front_end = FrontEnd(tmp_path, refuse + "{{ reasoning_effort }} {{ thinking }}" + PLAIN)
    assert front_end.admit([USER], reasoning_effort="low").prompt == "high True[user]Hi."
    assert front_end.admit([USER], chat_template_kwargs={"enable_thinking": False}).prompt.startswith(
        "none False"
    )


def test_the_generation_prompt_is_counted_for_the_engine(load):
    front_end = load("hermes")
    assert front_end.admit().sequences[0].request.generation_prompt_len == len(
        front_end.ids("<|turn|>assistant: ")
    )


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
STRUCTURAL_TAGS = [
    (
        {
            "triggers": ["<run="],
            "structures": [{"begin": "<run=f>", "schema": {"type": "array"}, "end": "</run>"}],
        },
        ["", "a <run=f>[1]</run> b <run=f>[]</run>"],
        ["<run=g>[]</run>", "<run=f>1</run>"],
    ),
    (
        {
            "format": {
                "type": "triggered_tags",
                "triggers": ["<tool"],
                "tags": [tag("<tool_call>:", NUMBER, "!")],
            }
        },
        ["a<tool_call>:1!b"],
        ["a<tool_call>:x!"],
    ),
    (
        {
            "format": {
                "type": "sequence",
                "elements": [
                    {"type": "any_text"},
                    tag("[[", {"type": "regex", "pattern": "[a-z]+"}, "end"),
                    {
                        "type": "tags_with_separator",
                        "tags": [tag("(", {"type": "any_text"}, ")")],
                        "separator": ",",
                    },
                ],
            }
        },
        ["x [[abend", "[[aend(1),(2)"],
        ["x", "[[1end", "[[aend(1)(2)"],
    ),
]


@pytest.mark.parametrize(("document", "allowed", "refused"), STRUCTURAL_TAGS)
def test_a_structural_tag_holds_what_is_in_its_tags(load, document, allowed, refused):
    front_end = load("hermes")
    params = {"structured_outputs": StructuredOutputsParams(structural_tag=json.dumps(document))}
    for text in allowed:
        turn = front_end.admit(params=params)
        assert front_end.allows(turn, text) and (front_end.play(turn, text)["content"] or "") == text
    assert not any(front_end.allows(turn, text) for text in refused)


def test_a_bad_structural_tag_is_named(load):
    params = {"structured_outputs": StructuredOutputsParams(structural_tag='{"format": {"type": "poem"}}')}
    with pytest.raises(RequestError, match=r"structural_tag is not valid.*poem"):
        load("hermes").admit(params=params)


FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
RESPONSE_TEMPLATES = [
    (
        {
            "open": "<go>",
            "close": "</go>",
            "content": "json",
            "transform": FUNCTION | {"function": "{content}"},
        },
        '<go>{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}</go>',
    ),
    (
        {
            "open_pattern": r"\s*<go>\s*<fn=(?P<name>[^>\n]+)>",
            "close_pattern": r"</fn>\s*</go>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": FUNCTION,
        },
        "<go>\n<fn=get_weather>\n<p=city>\nOslo\n</p>\n<p=days>\n2\n</p>\n</fn>\n</go>",
    ),
    (
        {
            "open_pattern": r"<\|go>call:(?P<name>\w+)",
            "close": "<go|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            "transform": FUNCTION,
        },
        "<|go>call:get_weather{city:<q>Oslo<q>,days:2}<go|>",
    ),
]


@pytest.mark.parametrize(("calls", "text"), RESPONSE_TEMPLATES)
def test_a_response_template_is_read_as_transformers_reads_it(tmp_path, calls, text):
    parsing = pytest.importorskip("transformers.utils.chat_parsing")
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": calls | {"repeats": True},
        "content": {},
    }
    template = {"start_anchor": "[assistant]", "fields": fields}
    front_end = FrontEnd(tmp_path, "{{ tools }}" + PLAIN, tokenizer_config={"response_template": template})
    reply = f"<hm>Well.</hm>Looking.{text}{text}"
    theirs = parsing.parse_response(reply, template, prefix="", tools=TOOLS)
    their_calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]]
    turn = front_end.admit(tools=TOOLS)
    assert front_end.allows(turn, reply)
    assert summary(front_end.play(turn, reply)) == (theirs["thinking"], theirs["content"], their_calls)


def test_a_parser_is_chosen_by_vllms_name(load):
    assert load("hermes", tool_call_parser="qwen3_xml").format.tools[0].name == "qwen3_coder"
    with pytest.raises(ConfigError, match=r"reasoning_parser must be one of .*glm45.* not nope"):
        load("hermes", reasoning_parser="nope")


def test_the_manuals_plugin_is_found_without_torch(tmp_path):
    manual = (Path(__file__).parents[4] / "docs/tools.md").read_text(encoding="utf-8")
    (tmp_path / "acme_format.py").write_text(re.search(r"(?s)```python\n(.*?)```", manual)[1])
    group, entry = re.search(r'entry-points\."(.*)"\]\n(.*)', manual).groups()
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text(f"[{group}]\n{entry.replace(chr(34), '')}\n")
    arguments = "{% for k, v in f.arguments.items() %}<arg:{{ k }}>{{ v }}</arg>{% endfor %}"
    write_tokenizer(tmp_path, template=own_template(f"<act>{{{{ f.name }}}}: {arguments}<done/></act>"))
    assert not Assets(EngineConfig(model=str(tmp_path)), FrontendConfig()).chat_format.tools
    program = (
        "import sys; sys.path.append(sys.argv[1]); from paceline.frontend.assets import *;"
        "template = Assets(EngineConfig(model=sys.argv[1]), FrontendConfig()).template;"
        "print(template.dialect(True).format.tools[0].name, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "acme False\n"


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_a_forced_date_is_in_the_calendar(load, name):
    front_end, schema = load(name), {"properties": {"day": {"type": "string", "format": "date"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    turn = front_end.admit(tools=[tool], tool_choice="required")
    for day, exists in [
        ("2024-02-29", True),
        ("0001-01-01", True),
        ("1991-02-29", False),
        ("1900-02-29", False),
    ]:
        assert front_end.allows(turn, front_end.format.tools[0].write([("f", {"day": day}, "")])) == exists


@pytest.mark.parametrize(("format", "clock"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_a_date_in_an_answer_is_in_the_calendar(load, format, clock):
    front_end, form = load("hermes"), StructuredOutputsParams(json={"type": "string", "format": format})
    turn = front_end.admit(params={"structured_outputs": form})
    for day, exists in [
        ("2000-02-29", True),
        ("0001-01-01", True),
        ("1991-02-29", False),
        ("0000-09-01", False),
    ]:
        assert front_end.allows(turn, f'"{day}{clock}"') == exists


def calling(*ids):
    functions = {id: {"name": "get_weather", "arguments": {"city": f"call_{id}"}} for id in ids}
    calls = [{"id": id, "type": "function", "function": functions[id]} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": f"result_{id}"}


@pytest.mark.parametrize("name", ["hermes", "harmony"])
@pytest.mark.parametrize(
    "messages",
    [
        [calling("a", "b"), result("b"), result("a")],
        [calling("a", "b"), result("b")],
        [calling("a"), calling("b"), result("b"), result("a")],
        [calling("a", "b"), result("b"), USER, result("a")],
        [calling("a", "b"), result("a"), result("b"), calling("b", "a"), result("a"), result("b")],
    ],
    ids=["swapped", "one missing", "two messages", "a user between", "ids used again"],
)
def test_results_come_in_the_order_of_their_calls(load, name, messages):
    prompt = load(name).admit([USER, *messages], tools=TOOLS).prompt
    calls, results = (re.findall(rf"{kind}_([ab])\b", prompt) for kind in ("call", "result"))
    assert len(results) == sum(each["role"] == "tool" for each in messages)
    assert results == calls[: len(results)]


@pytest.mark.parametrize(
    ("other", "text", "expected"),
    [
        ({"type": "integer"}, "3.10", "3.10"),
        ({"type": "integer"}, "3", 3),
        ({"type": "number"}, "3", 3),
        ({"type": "integer", "minimum": 0}, "-3", "-3"),
        ({"enum": [1, 2]}, "3", "3"),
        ({"type": "array", "items": {"type": "string"}}, "[1, 2]", "[1, 2]"),
        ({"type": "array", "items": {"type": "string"}}, '["a"]', ["a"]),
    ],
)
def test_an_unquoted_value_is_a_string_unless_its_schema_allows_it_otherwise(other, text, expected):
    assert json.loads(typed_json(text, branches({"anyOf": [other, {"type": "string"}]}, {}))) == expected


@pytest.mark.parametrize(
    ("written", "key"), [("app/[id].tsx", "app/[id].tsx"), ('<|"|>build:prod<|"|>', "build:prod")]
)
@pytest.mark.parametrize("strict", [False, True])
def test_gemma_can_write_any_key(load, written, key, strict):
    schema = {"type": "object", "properties": {key: {"type": "integer"}}, "additionalProperties": False}
    front_end = load("gemma")
    turn = front_end.admit(
        tools=[{"type": "function", "function": {"name": "f", "strict": strict, "parameters": schema}}]
    )
    reply = f"<|tool_call>call:f{{{written}:1}}<tool_call|>"
    assert front_end.allows(turn, reply) and whole(turn, reply)[2] == [("f", {key: 1})]
