"""Sessions, from a suite to its rows, against scripted servers."""

import asyncio
import json
import time

import pytest
from made_traces import asking, num_shared, subagent, write_trace
from wire_server import ending, token

from paceline_bench.results.records import read_records


def caching(block_len=1, delay_s=0.0):
    """Script a server with an unlimited prefix cache. It notes when it ended each reply."""
    seen = []

    async def script(asked):
        prompt, count = asked.body["prompt"], asked.body["max_tokens"]
        cached = max((num_shared(prompt, earlier) for earlier in seen), default=0)
        seen.append(prompt)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["prompt_tokens_details"] = {"cached_tokens": cached - cached % block_len}
        await asyncio.sleep(delay_s)
        asked.ended = time.monotonic()
        asked.send(*[token()] * count, {"choices": [{"finish_reason": "length"}], "usage": usage}, b"[DONE]")

    return script


def codes(row):
    return [remark.code for remark in row.remarks]


@pytest.mark.slow
def test_a_replay_keeps_the_order_the_pauses_and_the_reuse(wire, run_rows, tmp_path):
    (folder := tmp_path / "traces").mkdir()
    write_trace(
        folder / "a.json",
        asking([1]),
        asking([1, 2, 3], think_time=0.1),
        subagent(asking([7], tail=2), asking([7, 8], tail=2)),
        subagent(asking([7], tail=3)),
        asking([1, 2, 3, 4], think_time=900),
    )
    write_trace(folder / "b.json", asking([1, 2], tail=3))
    exact, coarse = wire(caching(delay_s=0.03)), wire(caching(block_len=8))
    workload = {"dataset": "agent_trace", "path": "traces", "max_think_s": 0.2}
    rows = run_rows({"exact": exact, "coarse": coarse}, {"concurrency": 1, "warmup": 2, "workload": workload})

    warm_up, timed = exact.timed[:2], {asked.prompt_len: asked for asked in exact.timed[2:]}
    assert [asked.prompt_len for asked in warm_up] == [5, 13] and len(exact.timed) == 9
    waits = {(5, 13): 0.1, (13, 6): 0, (13, 7): 0, (6, 10): 0, (10, 17): 0.2, (7, 17): 0.2, (17, 11): 0}
    for (earlier, later), pause in waits.items():
        assert timed[later].arrived - timed[earlier].ended > max(0, pause - 0.005)
    assert sorted(asked.body["prompt"] for asked in exact.timed) == sorted(
        a.body["prompt"] for a in coarse.timed
    )

    ours, theirs = (row.metrics for row in rows)
    assert [row.problems for row in rows] == [[], []]
    assert (ours["total_input_tokens"], ours["total_cached_tokens"]) == (69, 4 + 4 + 4 + 12)
    assert ours["cache_hit_rate"] == ours["ideal_cache_hit_rate"] == theirs["ideal_cache_hit_rate"] == 24 / 69
    assert (ours["cache_efficiency"], theirs["cache_efficiency"]) == (1, 8 / 24)
    assert (ours["completed_sessions"], ours["max_concurrent_requests"]) == (2, 2)
    assert 440 < ours["max_session_ms"] < 1000 * ours["duration"] - 25
    assert {turn: entry["requests"] for turn, entry in ours["by_turn"].items()} == {"1": 4, "2": 2, "3": 1}
    assert ours["by_turn"]["3"]["cache_hit_rate"] == 12 / 17
    assert ours["median_first_turn_ttft_ms"] > 25 and ours["median_later_turn_ttft_ms"] > 25


def test_a_session_that_is_too_long_is_named_and_never_cut(wire, run_rows, tmp_path):
    async def refuses(asked):
        asked.answer({"error": "too long"}, 400) if asked.prompt_len > 9 else asked.generate()

    def listing(limit):
        return wire(pages={"/v1/models": {"data": [{"id": "wire", "max_model_len": limit}]}})

    (folder := tmp_path / "traces").mkdir()
    write_trace(folder / "long.json", asking([1]), asking([1, 2, 3]))
    write_trace(folder / "short.json", asking([1]), asking([1, 2]))
    servers = {"says": listing(12), "tiny": listing(4), "refuses": wire(refuses), "roomy": listing(16)}
    says, tiny, refusing, roomy = run_rows(
        servers, {"workload": {"dataset": "agent_trace", "path": "traces"}}
    )
    assert [asked.prompt_len for asked in servers["says"].timed] == [5, 9]
    assert "were not sent: long. Raise max_model_len to 16" in says.problems[0]
    assert (codes(tiny), servers["tiny"].timed) == (["sessions_too_long"], [])
    assert "failed: long." in refusing.problems[0]
    assert (refusing.metrics["failed_sessions"], refusing.metrics["completed_sessions"]) == (1, 1)
    assert [row.valid for row in (says, tiny, refusing, roomy)] == [False, False, False, True]


def test_a_server_that_cuts_a_conversation_is_found_out(wire, run_rows, tmp_path):
    def counting(limit):
        async def script(asked):
            count = asked.body["max_tokens"]
            asked.send(*[token()] * count, *ending(count, min(limit, asked.prompt_len)))

        return wire(script)

    turns = [{"role": role, "content": " a" * 10} for role in ["user", "assistant"] * 3]
    tools = [{"type": "function", "function": {"name": "f"}}]
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": turns, "tools": tools}))
    servers = {"whole": counting(99), "cuts": counting(30)}
    whole, cuts = run_rows(servers, {"workload": {"dataset": "conversations", "path": "log.jsonl"}})
    sent = [
        (a.path, len(a.body["messages"]), a.body["tools"], a.body["max_tokens"])
        for a in servers["whole"].timed
    ]
    assert sent == [("/v1/chat/completions", count, tools, 10) for count in (1, 3, 5)]
    assert whole.valid and "cut the prompts of log.jsonl, line 1" in cuts.problems[0]


@pytest.mark.slow
def test_when_time_is_up_a_session_is_neither_finished_nor_failed(wire, run_rows, tmp_path):
    write_trace(
        tmp_path / "t.json", asking([1]), asking([1, 2], think_time=0.1), asking([1, 2], think_time=900)
    )
    server = wire()
    test = {"concurrency": 2, "duration_s": 0.6, "settle_s": 0, "timeout_s": 5}
    (row,) = run_rows({"a": server}, test | {"workload": {"dataset": "agent_trace", "path": "t.json"}})
    assert sorted(asked.prompt_len for asked in server.timed) == [5, 5, 9, 9]
    assert [row.metrics[key] for key in ("completed", "failed", "completed_sessions", "failed_sessions")] == [
        4,
        0,
        0,
        0,
    ]
    assert row.valid and row.metrics["duration"] == pytest.approx(0.6)
    assert read_records(tmp_path / "out")[0].requests.session_cut.all()
