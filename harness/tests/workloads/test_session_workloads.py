"""What the data sets of sessions build from their files."""

import json
import random
from itertools import combinations

import made_workloads
import numpy as np
import pytest
from made_traces import asking, num_shared, subagent, write_trace
from tokenizers import processors

from paceline_bench.checkpoints.shapes import word_tokenizer
from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.workloads.prefix_reuse import reusable_tokens
from paceline_bench.workloads.sessions import split_sessions


def build(dataset, path, endpoint="completions", **keys):
    return made_workloads.build(endpoint, token_ids=True, dataset=dataset, path=path, **keys)


def shared(one, other):
    length = min(len(one.token_ids), len(other.token_ids))
    return int(np.append(one.token_ids[:length] != other.token_ids[:length], True).argmax())


def traced_requests(entries):
    return [each for entry in entries for each in (entry.get("requests") or [entry])]


def test_the_public_sessions_keep_their_lengths_and_share_exactly_their_blocks(public_data):
    folder = public_data / "traces" / "agent-sessions"
    sessions = split_sessions(build("agent_trace", folder))
    traces = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    assert (len(sessions), sum(map(len, sessions))) == (19, 280)
    for session, trace in zip(sessions, traces, strict=True):
        traced = traced_requests(trace["requests"])
        assert [(len(r.token_ids), r.output_len) for r in session] == [(r["in"], r["out"]) for r in traced]
        for (one, ours), (other, theirs) in combinations(zip(session, traced, strict=True), 2):
            assert shared(one, other) == 64 * num_shared(ours["hash_ids"], theirs["hash_ids"])
    assert not any(shared(one[0], other[0]) for one, other in combinations(sessions, 2))


@pytest.mark.parametrize("has_bos", [False, True])
def test_random_traces_share_exactly_their_blocks(tmp_path, has_bos):
    """The vocabulary is so small that random words alone would often agree."""
    tokenizer = word_tokenizer(300)
    if has_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    rng = random.Random(0)
    ids = [rng.choices([1, 2, "x"], k=rng.randint(0, 4)) for _ in range(30)]
    traced = [asking(each, tail=rng.randint(0 if each else 2, 3)) for each in ids]
    path = write_trace(tmp_path / "t.json", *traced)
    requests = build("agent_trace", path, vocabulary=Vocabulary(tokenizer))
    assert [len(request.token_ids) for request in requests] == [each["in"] for each in traced]
    for (one, ours), (other, theirs) in combinations(zip(requests, ids, strict=True), 2):
        assert shared(one, other) == max(4 * num_shared(ours, theirs), has_bos)


@pytest.mark.parametrize(("scope", "within_a_round"), [("local", 0), ("global", 8)])
def test_ids_are_shared_between_sessions_only_if_global(tmp_path, scope, within_a_round):
    for name in "ab":
        write_trace(tmp_path / f"{name}.json", asking([1, 2]), hash_id_scope=scope)
    a, b, a_again = build("agent_trace", tmp_path, num_prompts=3)
    assert (shared(a, b), shared(a, a_again), a_again.session_name) == (within_a_round, 0, "a")


def test_who_waits_for_whom_and_how_long(tmp_path):
    path = write_trace(
        tmp_path / "t.json",
        asking([1], t=0, think_time=9, api_time=2),
        asking([1, 2], t=7),
        subagent(asking([5]), asking([5, 6], think_time=3), duration_ms=4000),
        subagent(asking([5]), subagent(asking([8])), duration_ms=6000),
        subagent(asking([9]), status="async_launched"),
        subagent(),
        asking([1, 2, 3], think_time=10),
        {"in": 0, "out": 0, "hash_ids": []},
        asking([1, 2, 3], out=0, think_time=500),
    )
    requests = build("agent_trace", path, max_think_s=60, max_output_len=2)
    assert [(r.after, r.at_s, r.turn) for r in requests] == [
        ((), 0, 0),
        ((0,), 5, 1),
        ((1,), 0, 0),
        ((2,), 3, 1),
        ((1,), 0, 0),
        ((4,), 0, 0),
        ((1,), 0, 0),
        ((1, 3, 4, 5), 4, 2),
        ((7,), 60, 3),
    ]
    assert [request.output_len for request in requests] == [2] * 8 + [1]


def test_a_trace_may_be_indented_listed_or_one_to_a_line(tmp_path):
    traces = [{"block_size": 4, "requests": [asking([1] * count)]} for count in (1, 2)]
    (folder := tmp_path / "folder").mkdir()
    (folder / "a.json").write_text("\ufeff" + json.dumps(traces[0], indent=2), newline="\r\n")
    (folder / "b.JSON").write_text(json.dumps(traces[1]))
    (folder / "._a.json").write_bytes(b"\xff")
    (folder / "README.md").write_text("Traces")
    (tmp_path / "list.json").write_text(json.dumps(traces, indent=1))
    (tmp_path / "lines.json").write_text("\n".join(map(json.dumps, traces)))
    for name in ("folder", "list.json", "lines.json"):
        assert [request.input_len for request in build("agent_trace", tmp_path / name)] == [5, 9]


def test_sessions_past_max_context_len_are_left_out_whole_and_named(tmp_path):
    write_trace(tmp_path / "long.json", asking([1]), asking([1, 2, 3]))
    write_trace(tmp_path / "short.json", asking([1]), asking([1, 2]))
    requests = build("agent_trace", tmp_path, max_context_len=12, notes=(notes := []))
    assert [request.session_name for request in requests] == ["short", "short"]
    assert [(note.code, note.text.endswith(": long.")) for note in notes] == [("sessions_left_out", True)]
    with pytest.raises(BadInput, match="no session within max_context_len 11"):
        build("agent_trace", tmp_path, max_context_len=11)


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ({"rows": []}, "missing required field `requests`"),
        ({"requests": []}, "has no session"),
        ({"requests": [{"in": -1}]}, r"requests\[0\].in"),
        ({"requests": [subagent({"in": 5, "out": 1})]}, r"requests\[0\].requests\[0\] needs in, out and"),
        ({"requests": [asking([1, 2, 3])]}, "3 hash_ids, too many for 13 tokens in blocks of 64"),
        ({"requests": [asking([1], think_time="soon")]}, "think_time"),
        ({"requests": [{"in": 10**7, "out": 1, "hash_ids": []}] * 21}, "lower num_prompts"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, trace, message):
    (path := tmp_path / "bad.json").write_text(json.dumps(trace))
    with pytest.raises(BadInput, match=message):
        build("agent_trace", path)


WEATHER = {"name": "weather", "parameters": {"type": "object"}}


def test_openais_form_and_sharegpts_give_the_same_turns(tmp_path):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "system", "content": " be kind"},
        {"role": "user", "content": " is it cold"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "000002000", "type": "function", "function": call}],
        },
        {"role": "tool", "content": " ice", "tool_call_id": "000002000"},
        {"role": "assistant", "content": " a b c"},
        {"role": "user", "content": " why"},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    sharegpt = [
        {"from": "human", "value": " is it cold"},
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})},
        {"from": "observation", "value": " ice"},
        {"from": "gpt", "value": " a b c"},
        {"from": "human", "value": " why"},
    ]
    older = [*messages[:2], {"role": "Assistant ", "content": None, "function_call": call}]
    older += [{"role": "function", "content": " ice"}, *messages[4:]]
    rows = [
        {"messages": messages, "tools": tools},
        {"messages": older, "functions": [WEATHER]},
        {"conversations": sharegpt, "system": " be kind", "tools": json.dumps([WEATHER])},
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for session in split_sessions(build("conversations", path, "chat", fresh=False, max_output_len=20)):
        assert [request.messages for request in session] == [messages[:2], messages[:4], messages]
        assert [(request.tools, request.output_len) for request in session] == [
            (tools, length) for length in (20, 3, 20)
        ]
    first, *_, other = build("conversations", path, "chat", think_s=2)
    assert first.messages[0] == other.messages[0] != messages[0]
    assert (other.at_s, other.after) == (2, (1,))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"dialog": []}, "line 1 has no messages or .* its keys are dialog"),
        ({"messages": [{"role": "system", "content": "a"}]}, "a turn that a model could reply to"),
        ({"messages": ["a"], "tools": [{"type": "web_search"}]}, "tools must be a list of functions"),
        ({"messages": [{"from": "function_call", "value": "f()"}]}, "function_call is not valid JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a tool call must have"),
        ({"messages": ["a", {"role": "agent", "content": "b"}]}, "message 2: the role must be .* 'agent'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "Anthropic's form"),
        ({"messages": ["\ud800"]}, "half of a Unicode character"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, row, message):
    (path := tmp_path / "log.jsonl").write_text(json.dumps(row))
    with pytest.raises(BadInput, match=message):
        build("conversations", path, "chat")


def test_reusable_tokens_equal_a_comparison_of_every_pair():
    rng = np.random.default_rng(0)
    prompts = [rng.choice([1, 256, 70_000], rng.integers(1, 7)).tolist() for _ in range(200)]
    expected = [
        max((num_shared(prompt, earlier) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    ]
    assert (
        reusable_tokens(list(map(np.array, prompts)), np.array(list(map(len, prompts)))).tolist() == expected
    )


def test_a_chat_templates_tokens_are_reusable_only_once_they_were_sent():
    """The template adds 20 tokens, and 3 more for each turn."""
    turns = [np.arange(5), np.arange(9), np.array([0, 1, 7])]
    assert reusable_tokens(turns, np.array([28, 35, 26])).tolist() == [0, 28, 25]


def test_an_instruction_between_a_turn_and_its_reply_loses_no_turn(tmp_path):
    roles = ["system", "assistant", "user", "system", "assistant", "system", "assistant", "user", "developer"]
    messages = [{"role": role, "content": " a b"} for role in roles]
    (path := tmp_path / "log.json").write_text(json.dumps({"messages": messages}))
    assert [len(request.messages) for request in build("conversations", path, "chat")] == [4, 9]


ASKED = [{"role": "user", "content": " a"}, {"role": "assistant", "content": " b"}]


def test_a_file_may_be_one_conversations_messages(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ASKED * 2, indent=1))
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, ASKED)))
    sent = [
        (each.session_name, each.messages) for each in build("conversations", tmp_path, "chat", fresh=False)
    ]
    assert sent == [("a.json", ASKED[:1]), ("a.json", [*ASKED, ASKED[0]]), ("b.jsonl", ASKED[:1])]


def test_conversations_with_nothing_to_reply_to_are_left_out_and_named(tmp_path):
    rows = [{"conversations": turns} for turns in ([], [{"from": "gpt", "value": " a"}], ASKED)]
    (path := tmp_path / "log.json").write_text(json.dumps(rows))
    assert len(build("conversations", path, "chat", notes=(notes := []))) == 1
    assert "log.json, entry 1, log.json, entry 2" in notes[0].text


@pytest.mark.parametrize("result", [{"degrees": 3}, [{"degrees": 3}], [], 3, None])
def test_no_part_of_a_log_is_dropped_or_sent_in_a_form_that_servers_refuse(tmp_path, result):
    system, schema = [{"type": "text", "text": " be kind"}], {"type": "object"}
    messages = [*ASKED, {"role": "tool", "content": result}]
    row = {"system": system, "tools": [{"name": "weather", "input_schema": schema}], "messages": messages}
    (path := tmp_path / "log.json").write_text(json.dumps(row))
    *_, last = build("conversations", path, "chat", fresh=False)
    assert (last.messages[0]["content"], json.loads(last.messages[-1]["content"])) == (system, result)
    assert last.tools == [{"type": "function", "function": WEATHER}]
