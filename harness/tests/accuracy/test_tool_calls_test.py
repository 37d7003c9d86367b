"""The `tool_calls` test, against a server that knows every answer and has one planted fault at a time."""

import itertools
import json

import pytest
from answering_server import ScriptedHandler, invoke, listening
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from paceline_bench.accuracy.stored import Questions, read_samples
from paceline_bench.accuracy.tool_calls.builtin_cases import builtin_cases
from paceline_bench.accuracy.tool_calls.chat_replies import Call, ChatReply, read_stream
from paceline_bench.accuracy.tool_calls.checks import check_case
from paceline_bench.errors import BadInput
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.tool_call_cases import ANY_OF, Case, read_cases
from paceline_bench.suite_reader import read_suite

ANSWERS = {json.dumps(case.messages): case.expected for case in builtin_cases()}
WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
PARIS = {"name": "get_weather", "arguments": {"city": "Paris"}}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
CASE = {"messages": [QUESTION], "tools": [{"type": "function", "function": WEATHER}], "expected": [PARIS]}


def right_reply(body):
    def first_choice(value):
        return value[ANY_OF][0] if isinstance(value, dict) and ANY_OF in value else value

    calls = [
        Call(f"call_{index}", call.name, json.dumps({k: first_choice(v) for k, v in call.arguments.items()}))
        for index, call in enumerate(ANSWERS.get(json.dumps(body.get("messages")), ()))
    ]
    return ChatReply("" if calls else "Hello.", "Hm.", calls, "tool_calls" if calls else "stop")


def as_chunks(reply):
    deltas = [{"role": "assistant", "reasoning": reply.reasoning}, *({"content": c} for c in reply.content)]
    for index, call in enumerate(reply.calls):
        start = {"index": index, "id": call.id, "type": "function", "function": {"name": call.name}}
        pieces = [call.arguments[at : at + 5] for at in range(0, len(call.arguments), 5)]
        rest = [{"index": index, "function": {"arguments": piece}} for piece in pieces]
        deltas += [{"tool_calls": [each]} for each in (start, *rest)]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reply.finish_reason}]
    return [{"object": "chat.completion.chunk", "choices": [{"index": 0} | choice]} for choice in choices]


def as_events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def as_whole(reply):
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in reply.calls]
    message = {"content": reply.content or None, "reasoning_content": reply.reasoning, "tool_calls": calls}
    return json.dumps({"choices": [{"message": message, "finish_reason": reply.finish_reason}]})


def serving(fault=lambda reply, body: None, edit_stream=lambda text: text):
    """`fault` changes the right reply to a request with tools in place, or returns an HTTP status."""

    class Handler(ScriptedHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = right_reply(body)
            if "tools" not in body:  # the harness's probes
                return self.send(200, as_events(as_chunks(reply)))
            self.server.asked.append(body)
            if status := fault(reply, body):
                return self.send(status, json.dumps({"error": {"message": "no, s3cret"}}))
            self.send(200, edit_stream(as_events(as_chunks(reply))) if body["stream"] else as_whole(reply))

    return listening(Handler)


@pytest.fixture
def run(tmp_path):
    def run(*servers, **test):
        engines = {f"e{index}": {"kind": "openai", "url": each.url} for index, each in enumerate(servers)}
        suite = {"model": "m", "engines": engines, "tests": [{"name": "t", "type": "tool_calls"} | test]}
        (tmp_path / "suite.json").write_text(json.dumps(suite))
        return run_suite(read_suite(tmp_path / "suite.json"), tmp_path / "out").rows

    return run


def imperfect(row):
    return {name for name, score in row.metrics["scores"].items() if score["value"] not in (1, None)}


def test_a_right_server_passes_every_check(run):
    with serving() as server:
        (row,) = run(server, sampling={"temperature": None, "seed": 3})
    assert row.valid and row.metrics["score"] == 1 and not row.notes
    assert "model-written" in row.metrics["task"]
    counts = [(score["value"], score["questions"]) for score in row.metrics["scores"].values()]
    assert counts == [(1, 24), (1, 24), (1, 18), (1, 18), (1, 18), (1, 24), (1, 24)]
    assert [body["stream"] for body in server.asked] == [False, True] * 24
    assert server.asked[0]["seed"] == 3 and "temperature" not in server.asked[0]


def leaves_calls_as_text(reply, body):
    if reply.calls:
        reply.content, reply.calls, reply.finish_reason = f"<tool_call>{reply.calls[0].arguments}", [], "stop"


def always_calls(reply, body):
    if not reply.calls and body["tools"][-1]["function"]["name"] == "list_bookings":
        reply.calls, reply.finish_reason = [Call("a", "list_bookings", "{}")], "tool_calls"


def joins_the_id_to_the_name(reply, body):
    for call in reply.calls:
        call.name += "a1b2c3d4e"


def keeps_only_the_first_call(reply, body):
    del reply.calls[1:]


def makes_every_value_a_string(reply, body):
    for call in reply.calls:
        call.arguments = json.dumps({key: str(value) for key, value in json.loads(call.arguments).items()})


def loses_escapes(reply, body):
    for call in reply.calls:
        call.arguments = call.arguments.replace('\\"', '"')


def garbles_text_beyond_ascii(reply, body):
    for call in reply.calls:
        call.arguments = call.arguments.replace("\\u00e9", "\\ufffd")


def drops_the_end_of_streamed_arguments(reply, body):
    for call in reply.calls if body["stream"] else ():
        call.arguments = call.arguments[:-1]


def drops_streamed_text(reply, body):
    reply.content = reply.content[body["stream"] :]


def repeats_ids(reply, body):
    for call in reply.calls:
        call.id = "call_0"


def finishes_with_stop(reply, body):
    reply.finish_reason = "stop"


def fails_on_two_calls(reply, body):
    return len(reply.calls) > 1 and 500


WRONG_CALL = {"tool_accuracy", "argument_accuracy"}
PLANTED = {
    leaves_calls_as_text: {"call_accuracy", "format_accuracy", *WRONG_CALL},
    always_calls: {"call_accuracy"},
    joins_the_id_to_the_name: {"schema_accuracy", *WRONG_CALL},
    keeps_only_the_first_call: WRONG_CALL,
    makes_every_value_a_string: {"schema_accuracy", "argument_accuracy"},
    loses_escapes: {"schema_accuracy", "argument_accuracy"},
    garbles_text_beyond_ascii: {"argument_accuracy"},
    drops_the_end_of_streamed_arguments: {"schema_accuracy", "stream_match"},
    drops_streamed_text: {"stream_match"},
    repeats_ids: {"format_accuracy"},
    finishes_with_stop: {"format_accuracy"},
    fails_on_two_calls: {"call_accuracy", "format_accuracy", *WRONG_CALL},
}


QUICK = (
    leaves_calls_as_text,
    joins_the_id_to_the_name,
    loses_escapes,
    drops_the_end_of_streamed_arguments,
    fails_on_two_calls,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(each, id=each.__name__, marks=() if each in QUICK else pytest.mark.nightly)
        for each in PLANTED
    ],
)
def test_a_planted_fault_lowers_its_own_scores_and_no_other(run, tmp_path, fault):
    with serving(fault) as server:
        (row,) = run(server, concurrency=4)
    assert row.valid and imperfect(row) == {"accuracy", *PLANTED[fault]}
    assert {note.details["metric"] for note in row.remarks} == PLANTED[fault]
    stored = read_samples(tmp_path / "out", row.id, Questions)
    assert {metric for question in stored.questions for metric in question.faults} == PLANTED[fault]
    assert "s3cret" not in stored.model_dump_json()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('[{"index": 1,', '[{"index": 0,', "get_weatherget_weather"),
        ('"tool_calls": [{"index": 0, ', '"tool_calls": [{', "has no index"),
        ("data: [DONE]", 'data: {"error": {"message": "boom"}}', "boom"),
    ],
)
def test_a_stream_that_clients_would_misread_fails(run, old, new, cause):
    with serving(edit_stream=lambda text: text.replace(old, new)) as server:
        (row,) = run(server, limit=5)
    assert "stream_match" in imperfect(row) and cause in " ".join(row.notes)


def test_streams_are_joined_as_openais_sdk_joins_them():
    for case in builtin_cases():
        chunks, state = as_chunks(right_reply(case.request_fields())), ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(ChatCompletionChunk.construct(**chunk))
        (choice,) = state.current_completion_snapshot.choices
        calls = [Call(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        ours = read_stream(as_events(chunks).encode())
        assert (ours.content, ours.calls) == (choice.message.content or "", calls)


def test_a_server_whose_replies_vary_is_not_blamed_for_its_streams(run):
    numbers = itertools.count()
    with serving(lambda reply, body: setattr(reply, "reasoning", str(next(numbers)))) as server:
        (row,) = run(server, limit=3)
    assert row.metrics["score"] == 1 and row.metrics["scores"]["stream_match"]["value"] is None
    assert [note.code for note in row.remarks] == ["replies_not_repeatable"]


@pytest.mark.parametrize(("status", "outcome"), [(400, "skipped"), (500, "invalid"), (429, "invalid")])
def test_a_server_that_takes_no_tools_gets_no_score(run, status, outcome):
    with serving(lambda reply, body: "tool_choice" not in body and status) as server:
        (row,) = run(server, limit=8)
    assert row.status == outcome and "score" not in row.metrics


def faults(reply, **case):
    results = check_case(Case.model_validate(CASE | case), reply, reply, is_repeatable=True)
    return {metric for metric, fault in results.items() if fault}


@pytest.mark.parametrize(
    ("expected", "given", "is_right"),
    [
        ([{"a": "Paris"}], [{"a": " paris", "more": 1}], True),
        ([{"a": 1}], [{"a": 1.0}], True),
        ([{"a": 1}], [{"a": True}], False),
        ([{"a": "1"}], [{"a": 1}], False),
        ([{"a": None}], [{}], True),
        ([{"a": [1, 2]}], [{"a": [2, 1]}], False),
        ([{"a": {ANY_OF: [1, None]}}], [{}], True),
        ([{}, {"a": 1}], [{"a": 1}, {"a": 2}], True),
        ([{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 1}], False),
    ],
)
def test_which_arguments_count_as_the_expected_ones(expected, given, is_right):
    calls = [Call(str(index), "f", json.dumps(each)) for index, each in enumerate(given)]
    case = {"tools": [{"name": "f"}], "expected": [{"name": "f", "arguments": each} for each in expected]}
    assert faults(ChatReply(calls=calls, finish_reason="tool_calls"), **case) == (
        set() if is_right else {"argument_accuracy"}
    )


def test_a_reply_that_was_cut_in_its_reasoning_has_not_chosen_to_call_nothing():
    assert faults(ChatReply(reasoning="Hm", finish_reason="length"), expected=[]) == {"call_accuracy"}
    assert faults(ChatReply(content="It is", finish_reason="length"), expected=[]) == set()


def test_a_schema_never_makes_the_test_download_anything(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    tool = {"name": "get_weather", "parameters": {"$ref": (tmp_path / "other.json").as_uri()}}
    with pytest.raises(BadInput, match="which it lacks"):
        faults(ChatReply(calls=[Call("a", "get_weather", "{}")]), tools=[tool])


LOGGED_CALL = {"id": "a", "type": "function", "function": PARIS | {"arguments": '{"city": "Paris"}'}}


@pytest.mark.parametrize(
    "fields",
    [
        {"expected": None, "messages": [QUESTION, {"role": "assistant", "tool_calls": [LOGGED_CALL]}]},
        {"expected": [LOGGED_CALL], "message_id": 7},
        {key: json.dumps(value) for key, value in CASE.items()},
        {"tools": [{"type": "function"} | WEATHER]},
        {"tools": [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]},
    ],
)
def test_each_way_to_write_a_case_gives_the_same_one(tmp_path, fields):
    (tmp_path / "cases.jsonl").write_text("\ufeff" + json.dumps(CASE | fields) + "\r\n\r\n")
    (case,) = read_cases(tmp_path / "cases.jsonl")
    assert case.request_fields() == {"messages": CASE["messages"], "tools": CASE["tools"]}
    assert [call.model_dump() for call in case.expected] == [PARIS]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"expected": None}, "a case needs expected"),
        ({"expected": None, "expect": []}, "did you mean 'expected'"),
        ({"expected": [{"name": "get_wether"}]}, "did you mean 'get_weather'"),
        ({"expected": [{"name": "get_weather", "args": {}}]}, r"expected\[0\].args: unknown key"),
        ({"expected": [], "tool_choice": "required"}, "forces one"),
        (
            {"expected": None, "messages": [QUESTION, {"role": "assistant", "content": "<tool_call>{}"}]},
            "move it",
        ),
        ({"messages": None}, "messages: is required"),
        ({"messages": [QUESTION | {"role": "User"}]}, "did you mean 'user'"),
        ({"expected": [PARIS | {"arguments": {"city": 7}}]}, "city: 7 is not of the schema's type, string"),
        ({"expected": [PARIS | {"arguments": {"cty": "Paris"}}]}, "did you mean 'city'"),
        ({"expected": [PARIS | {"arguments": {"city": float("nan")}}]}, "NaN"),
        ({"tools": []}, "tools"),
        ({"tools": [{"name": "get_weather", "parameters": {"type": "dict"}}]}, "no JSON schema"),
    ],
)
def test_a_bad_case_is_named_with_its_cause(tmp_path, fields, cause):
    (tmp_path / "cases.jsonl").write_text(f"{json.dumps(CASE)}\n{json.dumps(CASE | fields)}\n")
    with pytest.raises(BadInput, match=f"cases.jsonl, line 2.*{cause}"):
        read_cases(tmp_path / "cases.jsonl")


def test_a_bad_file_ends_the_run_before_any_server_starts(run, tmp_path):
    (tmp_path / "cases.jsonl").write_text("\n")
    with serving() as server, pytest.raises(BadInput, match="holds no case"):
        run(server, path="cases.jsonl")


GATE = """model_name: m
gen_kwargs: {max_gen_toks: 99}
tasks:
- name: paceline_tool_calls
  metrics:
  - {name: accuracy, value: 0.9}
  - {name: format_accuracy, value: 1, rtol: 0}
"""


def test_a_gate_fails_on_a_fault_and_takes_a_users_file(tmp_path):
    (gate := tmp_path / "gate.yaml").write_text(GATE)
    (tmp_path / "mine.json").write_text(json.dumps([CASE], indent=1))
    with serving(repeats_ids) as server:
        result = invoke("gate", gate, "--engine", server.url, "--out", tmp_path / "all")
        assert result.exit_code == 1 and "an id of their own" in result.output
        assert (tmp_path / "all/junit.xml").read_text().count("<failure") == 1
        mine = ["--data-file", f"test={tmp_path / 'mine.json'}", "--out", tmp_path / "mine"]
        assert invoke("gate", gate, "--engine", server.url, *mine).exit_code == 0
    assert len(server.asked) == 48 + 2 and server.asked[-1]["max_tokens"] == 99
    gate.write_text(GATE.replace("format_", "formt_"))
    with pytest.raises(BadInput, match="did you mean 'format_accuracy'"):
        invoke("gate", gate)
