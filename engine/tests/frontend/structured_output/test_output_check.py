"""What a scripted model writes is checked against its constraint, and impossible constraints are refused."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from http_client import Server
from scripted import EOS, ScriptedEngine, threaded_server, write_tokenizer

from paceline.frontend.isolation import ResourceLimits
from paceline.frontend.structured_output import compiler, output_check
from paceline.frontend.structured_output.constraints import JsonSchema

OVERLAPPING = {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}
DATE_OR_TIME = {"oneOf": [{"type": "string", "format": name} for name in ("date", "date-time")]}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
LETTER_KEYS = {"patternProperties": {r"^\p{L}$": {"type": "null"}}, "additionalProperties": False}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("checked"), ScriptedEngine(context=1024)
    tokenizer = write_tokenizer(folder, special=["<think>", "</think>"])
    with threaded_server(engine, folder, reasoning_parser="qwen3") as url:
        yield Server(url, engine, tokenizer)


def say(server, text):
    server.say(text)
    server.loop.script.append(EOS)
    server.loop.per_step = 4


def complete(server, text, form, **fields):
    say(server, text)
    return server.complete(structured_outputs=form, max_tokens=200, **fields).choices[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (OVERLAPPING, "4", "6"),
        ({"type": "integer", "maximum": 2**64 - 1}, str(2**64 - 1), str(2**64)),
        ({"type": "object", "minProperties": 2}, '{"a":1,"b":2}', '{"a":1,"a":2}'),
        ({"properties": {"a": {"type": "null"}}}, '{"b":1}', r'{"\u0061":1}'),
        (DATE_OR_TIME, '"2024-02-29"', '"2023-02-29"'),
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"pattern": r"^\p{L}\W$"}, '"éé"', '"1é"'),
        (LETTER_KEYS, '{"é":null}', '{"1":null}'),
        ({"minimum": 0, "exclusiveMinimum": True}, "1", "0"),
        (DRAFT_4 | {"items": {"$ref": "#"}, "minimum": 0, "exclusiveMinimum": True}, "[1]", "[0]"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null,1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_output_that_fits_its_schema_ends_with_stop(server, schema, valid, invalid):
    with pytest.raises(openai.InternalServerError, match="does not fit its constraint"):
        complete(server, invalid, {"json": schema})
    choice = complete(server, valid, {"json": schema})
    assert (choice.text, choice.finish_reason) == (valid, "stop")


def test_a_stream_reports_a_mismatch_and_never_says_stop(server):
    say(server, "123456789")
    body = {"prompt": "hi", "guided_json": OVERLAPPING, "stream": True}
    events = [line[6:] for line in server.fetch("/v1/completions", body)[1].splitlines() if line]
    *chunks, error = map(json.loads, events[:-1])
    assert "oneOf fails" in error["error"]["message"]
    assert "stop" not in [chunk["choices"][0]["finish_reason"] for chunk in chunks]


@pytest.mark.parametrize(
    "form",
    [
        {"json": {"type": "string"}},
        {"regex": '"[a-z ]+"'},
        {"choice": ['"a b"']},
        {"grammar": r'root ::= "\"a b\""'},
    ],
    ids=lambda form: next(iter(form)),
)
def test_a_stop_string_or_token_may_not_cut_a_constrained_output_short(server, form):
    (space,) = server.tokenizer.encode(" ", add_special_tokens=False).ids
    for stop in ({"stop": " b"}, {"stop_token_ids": [space]}):
        with pytest.raises(openai.InternalServerError, match="stop string or stop token ended the output"):
            complete(server, '"a b"', form, **stop)
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    assert complete(server, '"a b"', form, stop='b"', **shown).text == '"a b"'
    assert complete(server, '"a b"', form, **shown).text == '"a b"</s>'


def test_a_stop_string_may_end_an_output_that_fits_already(server):
    choice = complete(server, "ab cd", {"regex": "[a-z ]+"}, stop=" ")
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("ab", "stop", " ")


def test_what_follows_the_reasoning_is_checked(server):
    say(server, "<think>6</think>\n\n4")
    assert server.chat(guided_json=OVERLAPPING).choices[0].message.content == "4"
    say(server, "<think>hm</think>\n yes")
    assert server.chat(guided_choice=[" yes"]).choices[0].message.content == " yes"
    say(server, "<think>4</think>6")
    with pytest.raises(openai.InternalServerError, match="oneOf fails"):
        server.chat(guided_json=OVERLAPPING)


def test_the_arguments_of_a_forced_call_are_checked(server):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": OVERLAPPING}}}}
    say(server, '[{"name": "f", "arguments": {"a": 4}}, {"name": "f", "arguments": {"a": 6}}]')
    with pytest.raises(openai.InternalServerError, match=r"arguments of f, at \$\.a"):
        server.chat(tools=[tool], tool_choice="required")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"enum": [1234567890123456789]}}, "1234567890123456789"),
        ({"guided_json": {"const": {"id": [-(2**53) - 1]}}}, "cannot be enforced exactly"),
        ({"guided_choice": ["yes", "no"], "bad_words": ["no", "yes"]}, "forbids every choice"),
        ({"guided_choice": ["yes", "no"], "min_tokens": 4}, "min_tokens cannot be reached"),
        ({"allowed_token_ids": [72], "bad_words": ["a"]}, "forbids every token"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "min_tokens cannot be reached"),
    ],
)
def test_what_cannot_be_satisfied_is_refused(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.complete(**fields)
    assert not server.loop.added


def test_a_remote_ref_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        with pytest.raises(openai.BadRequestError, match="not present"):
            server.complete(guided_json=remote)
        with pytest.raises(Exception, match="Unresolvable"):  # nor by the check, should one get that far
            JsonSchema(json.dumps(remote)).find_violation("1")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_a_grammar_that_overflows_the_stack_is_refused_and_ends_nothing_else(server):
    rules = "".join(f"r{index}:{'(' * 20}r{index + 1}{')' * 20}\n" for index in range(4500))
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        server.complete(guided_grammar=f'start: r0\n{rules}r4500: "x"')
    assert complete(server, "fine", {"choice": ["fine"]}).text == "fine"


@pytest.mark.slow
def test_work_that_explodes_fails_only_its_own_request(server, monkeypatch):
    complete(server, "1", {"json": {"const": 1}})  # the helpers' imports would count against the short limits
    monkeypatch.setattr(compiler, "COMPILE_LIMITS", ResourceLimits(cpu_seconds=0.5, memory_bytes=2**30))
    monkeypatch.setattr(output_check, "CHECK_LIMITS", ResourceLimits(cpu_seconds=0.5, memory_bytes=2**30))
    levels = {f"l{index}": {"anyOf": [{"$ref": f"#/$defs/l{index + 1}"}] * 2} for index in range(40)}
    slow_to_check = {"$ref": "#/$defs/l0", "$defs": levels | {"l40": {"type": "null"}}}
    doublings = "".join(f"T{index}: T{index + 1} T{index + 1}\n" for index in range(60))
    with ThreadPoolExecutor() as pool:
        checking = pool.submit(complete, server, "1", {"json": slow_to_check})
        compiling = pool.submit(server.complete, guided_grammar=f'start: T0\n{doublings}T60: "x"')
        with pytest.raises(openai.InternalServerError, match=r"cannot be checked.*0\.5 s of CPU time"):
            checking.result()
        with pytest.raises(openai.BadRequestError, match="cannot be compiled: it"):
            compiling.result()
    monkeypatch.undo()
    assert complete(server, "2", {"json": {"const": 2}}).finish_reason == "stop"
