"""The server on the real engine, with a tiny random model."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
from http_client import Server
from schema_cases import SCHEMAS
from scripted import EOS, OTHER_EOS, threaded_server, wait_until
from tiny_models import reference_logprobs

from paceline.config import EngineConfig
from paceline.engine import start_engine
from paceline.server.routes import ROUTES

pytestmark = pytest.mark.slow

PROMPT = list(range(20, 60))
# Depth 2 is how a GPU runs: a step is queued before the host has seen the last one's token.
ENGINE = {"dtype": "float32", "block_size": 16, "queue_depth": 2, "kv_cache_memory_bytes": 2**26}
CLOSERS = {9: 6, 19: 3, 68: 4, 100: 4}  # " , ] } so that a random model finishes its JSON


@pytest.fixture(scope="module")
def server(folder):
    loop = start_engine(EngineConfig(model=folder, **ENGINE))
    with threaded_server(loop, folder, reasoning_parser="qwen3") as url:
        yield Server(url, loop)


def test_seeded_choices(server):
    fields = {"n": 4, "seed": 11, "temperature": 1, "max_tokens": 32, "ignore_eos": True}
    first, second = server.complete(PROMPT, **fields), server.complete(PROMPT, **fields)
    streamed = [""] * 4
    for chunk in server.stream(PROMPT, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in first.choices] == [choice.text for choice in second.choices] == streamed
    assert (len(set(streamed)), first.usage.prompt_tokens, first.usage.completion_tokens) == (4, 40, 128)


@pytest.mark.parametrize(("length", "max_tokens"), [(40, 1), (32, 1), (5, 0), (512, 0)])
def test_prompt_logprobs_after_a_prefix_hit(server, reference, length, max_tokens):
    prompt = [(7 * at + length) % 256 + 8 for at in range(length)]
    server.complete(prompt, max_tokens=max_tokens)
    scores = server.complete(prompt, max_tokens=max_tokens, echo=True, logprobs=1).choices[0].logprobs
    expected = reference_logprobs(reference, prompt)[range(length - 1), prompt[1:]].tolist()
    assert scores.token_logprobs[:length] == pytest.approx([None, *expected], abs=1e-4)
    assert len(scores.tokens) == length + max_tokens


def test_cached_tokens_salt_and_reset(server):
    def cached(**fields):
        return server.complete([99] * 40, max_tokens=1, **fields).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="mine")] == [0, 32, 0]
    server.client.post(server.url + "/reset_prefix_cache", cast_to=str)
    assert cached() == 0


def test_a_client_that_leaves_returns_its_blocks(server):
    def counts():
        return re.findall(
            r"vllm:(?:num_requests_\w+|kv_cache_usage_perc)\{.*\} (.*)", server.fetch("/metrics")[1]
        )

    server.complete(max_tokens=1)
    fields = {"max_tokens": 450, "n": 3, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(model="tiny", prompt=PROMPT, stream=True, **fields) as stream:
        next(stream)
    wait_until(lambda: counts() == ["0.0"] * 3)
    assert re.search(r"request_queue_time_seconds_count.* [1-9]", server.fetch("/metrics")[1])
    assert re.search(r'finished_reason="abort".* 3.0', server.fetch("/metrics")[1])


def test_two_hundred_generations_validate(server):
    def answer(schema):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return server.chat(response_format=form, n=10, seed=0, max_tokens=150, logit_bias=CLOSERS).choices

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        replies = list(pool.map(answer, SCHEMAS))
    assert sum(map(len, replies)) == 200
    for schema, choices in zip(SCHEMAS, replies, strict=True):
        ended = [choice.message.content for choice in choices if choice.finish_reason != "length"]
        assert ended, schema
        for text in ended:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"^\d{3}/é\w{4}$"}}, r"(?a)\d{3}/é\w{4}"),
        ({"guided_regex": ""}, ""),
        ({"guided_regex": "<think>[ab]</think>"}, "<think>[ab]</think>"),
        ({"guided_json": {"const": "<end>"}}, '"<end>"'),
        ({"guided_choice": ["\x7f"]}, "\x7f"),
        ({"structured_outputs": {"choice": ['a"b', "猫\n"]}}, 'a"b|猫\n'),
        ({"structured_outputs": {"grammar": 'root ::= "<" [xy] ">"'}}, "<[xy]>"),
        ({"guided_grammar": 'start: "(" /[xy]/ ")"'}, r"\([xy]\)"),
        ({"guided_json": '{"const": [1, 2]}'}, r"\[1,\s*2\]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {100: 100}}, r"\{\}"),
    ],
)
def test_each_kind_of_constraint(server, fields, pattern):
    for choice in server.complete(n=3, seed=0, max_tokens=40, **fields).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_whitespace_in_json_is_bounded(server):
    spaces = server.fetch("/tokenize", {"prompt": " \n\t", "add_special_tokens": False})[1]["tokens"]
    reply = server.complete(guided_json=SCHEMAS[0], logit_bias=dict.fromkeys(spaces, 100), max_tokens=100)
    assert reply.choices[0].finish_reason == "stop"


@pytest.mark.nightly
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = (
        "--checks not_a_server_error --phases fuzzing --max-examples 25 --seed 0 --suppress-health-check all"
    )
    result = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert server.complete(max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_bad_schemas_are_refused(server):
    deep = {"type": "integer"}
    for _ in range(200):
        deep = {"type": "array", "items": deep}
    for schema, cause in [
        ({"type": "strng"}, "strng"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "string", "pattern": "[a-"}, "unclosed"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"description": "x" * 300_000}, "at most"),
        (deep, "recursion"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    for fields in [{"guided_regex": "("}, {"guided_grammar": "start: <none>"}, {"guided_choice": []}]:
        with pytest.raises(openai.BadRequestError):
            server.complete(**fields)
    assert server.complete(guided_choice=["fine"]).choices[0].text == "fine"


def test_forced_calls_follow_their_schemas(server):
    schemas = {"first": SCHEMAS[0], "second": SCHEMAS[2], "third": None}
    tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()]
    (think,) = server.fetch("/tokenize", {"prompt": "<think>", "add_special_tokens": False})[1]["tokens"]
    fields = {"n": 3, "seed": 0, "logit_bias": CLOSERS | {68: 20, think: -100}}
    for tool, choice in [*((tool, tool) for tool in tools), (tools[0], "required")]:
        for reply in server.chat(tools=[tool], tool_choice=choice, **fields).choices:
            (call,) = reply.message.tool_calls
            assert call.function.name == tool["function"]["name"]
            jsonschema.validate(
                json.loads(call.function.arguments), schemas[call.function.name] or {"const": {}}
            )


def test_a_forced_call_invents_no_arguments(server):
    (think,) = server.fetch("/tokenize", {"prompt": "<think>", "add_special_tokens": False})[1]["tokens"]

    def arguments(schema):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        fields = {"seed": 0, "max_tokens": 60, "logit_bias": {9: 50, think: -100}}
        message = server.chat(tools=[tool], tool_choice=tool, **fields).choices[0].message
        return message.tool_calls[0].function.arguments

    assert arguments({"properties": {}}) == "{}"
    assert arguments({"properties": {}, "required": ["a"]}).startswith('{"a":')
    assert arguments({"type": "object"}).startswith('{"')


def test_a_grammar_starts_after_the_reasoning(server):
    start, end = server.fetch("/tokenize", {"prompt": "<think></think>", "add_special_tokens": False})[1][
        "tokens"
    ]
    biases = {start: 7, end: 6, 72: 8, EOS: 5, OTHER_EOS: 5}
    choices = server.chat(guided_choice=["yes", "no"], logit_bias=biases, n=5, seed=0).choices
    assert {choice.message.content for choice in choices} <= {"yes", "no"}
    assert any("aa" in (choice.message.reasoning or "") for choice in choices)


ODD_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    0.5,
    1e30,
    2**64,
    "",
    "a",
    "{",
    "required",
    "auto",
    [],
    [0],
    ["a"],
]
ODD_VALUES += [
    [[]],
    [{}],
    {},
    {"1": 1},
    {"type": "json_object"},
    {"json": {}},
    {"regex": "a*"},
    {"format": {}},
]
ODD_VALUES += [[{"type": "function", "name": "f", "function": {"name": "f"}}], [{"role": "tool", "type": []}]]
GOOD_BODIES = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 3},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3},
    "/v1/responses": {"input": "hi", "max_output_tokens": 3},
    "/v1/messages": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3},
    "/tokenize": {"prompt": "hi"},
}


@pytest.mark.parametrize("path", GOOD_BODIES)
def test_a_valid_request_with_odd_fields_is_never_a_server_error(server, path):
    """Random bodies rarely get past the first check, so these start from a good one."""
    rng, names, good = random.Random(0), ROUTES[path].schema.__struct_fields__, GOOD_BODIES[path]
    assert server.fetch(path, good)[0] == 200
    changes = [{name: value} for name in names for value in ODD_VALUES if "max_" not in name or value]
    accepted = []
    for change in changes:
        status, reply, _ = server.fetch(path, good | change)
        assert status in (200, 400, 404), (change, reply)
        if status == 200 and any(change.values()):
            accepted.append(change)
    for _ in range(100):
        change = {name: value for each in rng.sample(accepted, 4) for name, value in each.items()}
        status, reply, _ = server.fetch(path, good | change)
        if "does not fit its constraint" in str(reply):  # a stop string may cut a constrained output short
            assert change.keys() & {"stop", "stop_token_ids"}
            continue
        assert status in (200, 400) and "server_error" not in str(reply), (change, reply)
