"""A row is valid only if its server did what was asked. A peer that would not is skipped."""

import pytest
from answering_server import invoke
from wire_server import delta, ending, token

import paceline_bench

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SGLANG_PRIORITY_FLAGS = {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}


def replying(*events):
    async def script(asked):
        asked.send(*events)

    return script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "reason", "fault"),
    [
        ('{"n": 1}', "stop", None),
        ('{"n": 1, "more": "unfinis', "length", None),
        ("Once upon a time", "length", "is not JSON"),
        ('{"n": 1', "stop", "is not JSON"),
        ('{"n": "one"}', "stop", "'one' is not of type 'integer'"),
        ('{"n": 1} and so on', "length", "follows the JSON value"),
    ],
)
def test_a_reply_that_breaks_its_schema_makes_the_row_invalid(wire, run_rows, text, reason, fault):
    server = wire(replying(token(text), *ending(2, reason=reason)))
    (row,) = run_rows({"a": server}, {"workload": {"json_schema": SCHEMA}})
    assert row.valid == (fault is None)
    assert fault is None or fault in row.problems[0]


def test_a_structured_reply_may_be_cut_anywhere(wire, run_rows):
    whole = '{"n": -10, "x": [1.5e-3, true, null, {}], "s": "é \\" \\\\ \\ud83d \\u00e9", "f": false}'
    lengths = iter(range(len(whole) + 1))

    async def cut(asked):
        asked.send(token(whole[: next(lengths)]), *ending(8))

    (row,) = run_rows({"a": wire(cut)}, {"workload": {"json_schema": SCHEMA, "num_prompts": len(whole) + 1}})
    assert (row.problems, next(lengths, None)) == ([], None)


def test_reasoning_before_a_structured_reply_is_no_part_of_it(wire, run_rows):
    server = wire(replying(delta(reasoning="Hm."), delta(content='{"n": 1}'), *ending(2, reason="stop")))
    (row,) = run_rows({"a": server}, {"endpoint": "chat", "workload": {"json_schema": SCHEMA}})
    assert (row.valid, row.metrics["valid_json_share"]) == (True, 1)


@pytest.mark.parametrize("kind", ["lmdeploy", "ollama"])
def test_a_peer_is_skipped_where_it_would_ignore_a_field(wire, run_rows, kind):
    server = wire(replying(token('{"n": 1}'), *ending(2, reason="stop")))
    ignored_field = {"lmdeploy": "presence_penalty", "ollama": "top_k"}[kind]
    rows = run_rows(
        {"e": {"kind": kind, "url": server.url}},
        {"name": "completions", "workload": {"json_schema": SCHEMA}},
        {"name": "chat", "endpoint": "chat", "workload": {"json_schema": SCHEMA}},
        {"name": "sampled", "sampling": {ignored_field: 1}},
        {"name": "neutral", "sampling": {ignored_field: 0}, "workload": {"ignore_eos": False}},
    )
    assert [row.status for row in rows] == ["skipped", "ok", "skipped", "ok"]


def test_llamacpp_gets_each_field_under_the_name_that_it_reads(wire, run_rows):
    server = wire()
    run_rows(
        {"e": {"kind": "llamacpp", "url": server.url}},
        {"workload": {"json_schema": SCHEMA}, "sampling": {"repetition_penalty": 1.1}},
    )
    assert [server.timed[0].body.get(key) for key in ("json_schema", "repeat_penalty")] == [SCHEMA, 1.1]


def test_a_server_that_drops_images_makes_the_row_invalid(wire, run_rows):
    async def blind(asked):
        count = asked.body["max_tokens"]
        asked.send(*[token()] * count, *ending(count, inputs=20))

    rows = run_rows(
        {"sees": wire(), "blind": wire(blind, blind)},
        {"endpoint": "chat", "workload": {"images": 1, "image_size": [8, 8]}},
    )
    assert [row.valid for row in rows] == [True, False]
    assert "ignores images" in rows[1].problems[0]


def test_a_launched_peer_gets_the_flags_for_priorities_and_cached_tokens(write_suite):
    engines = {kind: {"kind": kind} for kind in ("sglang", "vllm")}
    suite = write_suite(engines, {"name": "plain"}, {"name": "ranked", "workload": {"priorities": [0, 1]}})
    commands = [line for line in invoke("check", suite).stdout.splitlines() if "--port" in line]
    assert [command.partition("--port PORT ")[2] for command in commands] == [
        "--enable-cache-report",
        "--enable-cache-report --enable-priority-scheduling --schedule-low-priority-values-first",
        "--enable-prompt-tokens-details",
        "--enable-prompt-tokens-details --scheduling-policy priority",
    ]


def test_a_running_sglang_is_asked_for_its_flags(wire, run_rows, tmp_path):
    def sglang(**flags):
        return {"kind": "sglang", "url": wire(pages={"/server_info": SGLANG_PRIORITY_FLAGS | flags}).url}

    engines = {
        "ready": sglang(enable_cache_report=True),
        "reversed": sglang(schedule_low_priority_values_first=False),
        "unknown": wire(),
    }
    ready, reversed_, unknown = run_rows(engines, {"workload": {"priorities": [0, 1]}})
    assert (ready.valid, ready.notes, ready.metrics["total_cached_tokens"]) == (True, [], 0)
    assert "schedule_low_priority_values_first" in reversed_.problems[0]
    assert "total_cached_tokens" not in reversed_.metrics
    hits = paceline_bench.load(tmp_path / "out").requests.groupby("engine").cached_tokens.count()
    assert hits["ready"] > 0 == hits["reversed"]
    assert unknown.valid and "cannot see whether" in unknown.notes[0]


def test_a_running_server_is_held_to_the_suites_settings(wire, run_rows):
    async def from_cache(asked):
        usage = {"prompt_tokens": 16, "completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 15}}
        asked.send(*[token()] * 8, token("", finish_reason="length"), {"choices": [], "usage": usage})

    engines = {
        "agrees": wire(pages={"/version": {"dtype": "float16"}}),
        "wider": wire(pages={"/version": {"dtype": "float32"}}),
        "caches": wire(from_cache),
    }
    agrees, wider, caches = run_rows(engines, args={"dtype": "half", "enable_prefix_caching": False})
    assert agrees.valid
    assert wider.problems == ["The suite asks for float16, but the server runs in float32."]
    assert "took 15 tokens from its cache" in caches.problems[0]


def test_a_setting_without_a_flag_skips_the_tests_whose_work_it_changes(write_suite):
    ollama = {"kind": "ollama", "program": "true"}
    tests = [{"name": "fresh"}, {"name": "shared", "workload": {"prefix_len": 8}}]

    def skips(engine, test, **args):
        return "which changes the work" in invoke("check", write_suite({"e": engine}, test, args=args)).stdout

    assert [skips(ollama, test, enable_prefix_caching=False) for test in tests] == [False, True]
    assert skips(ollama, tests[0], dtype="float32")
    assert not skips(ollama | {"args": {"dtype": None}}, tests[0], dtype="float32")
