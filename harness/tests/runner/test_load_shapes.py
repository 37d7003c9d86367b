"""Fixed durations, several choices, injected prompts and the server's gauges, against scripted servers."""

import asyncio
import json

import numpy as np
import pytest
from busy_machine import best_of_three
from made_runs import MadeRun
from wire_server import ending, token

from paceline_bench.comparisons.comparable import length_gap, why_not_comparable
from paceline_bench.comparisons.measurement import measurements
from paceline_bench.errors import BadInput
from paceline_bench.results.records import read_records
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite


def taking(seconds):
    async def script(asked):
        await asyncio.sleep(seconds)
        asked.generate()

    return script


@best_of_three
def test_a_closed_loop_is_kept_full_for_its_duration(wire, run_rows, tmp_path):
    server = wire(taking(0.02))
    test = {"concurrency": 4, "duration_s": 1, "client_processes": 2, "workload": {"num_prompts": 1}}
    (row,) = run_rows({"a": server}, test)
    record = read_records(tmp_path / "out")[0]
    assert (row.problems, record.info.window, row.metrics["duration"]) == ([], (0.2, 1), 0.8)
    assert 0.9 < record.requests.ready.max() < 1
    # By Little's law, a full loop completes its concurrency in each request's time.
    busy = row.metrics["request_throughput"] * row.metrics["mean_e2el_ms"] / 1000
    assert busy == pytest.approx(4, rel=0.15)
    assert len({tuple(asked.body["prompt"]) for asked in server.timed}) == len(server.timed)


@pytest.mark.slow
def test_at_a_rate_every_arrival_is_sent_even_after_the_end(wire, run_rows):
    server = wire(taking(0.1))
    test = {"qps": 20, "burstiness": "inf", "concurrency": 1, "duration_s": 0.4, "slo": {"ttft_ms": 60_000}}
    (row,) = run_rows({"a": server}, test)
    assert (len(server.timed), row.metrics["slo_attainment"]) == (8, 1)
    assert row.metrics["request_throughput"] < 10 and row.metrics["max_client_wait_ms"] > 290


@pytest.mark.parametrize("forced", [True, False])
def test_over_a_duration_only_unforced_lengths_make_work_unequal(tmp_path, forced):
    test = {
        "name": "t",
        "type": "serving",
        "concurrency": 1,
        "duration_s": 9,
        "workload": {"ignore_eos": forced},
    }
    made = MadeRun(tmp_path, repeats=1, suite={"tests": [test]})
    made.timed("short", "t", output=11)
    made.timed("long", "t", output=21)
    made.write()
    short, long = measurements(read_summary(tmp_path))
    assert (why_not_comparable(short, long) is None) == forced and length_gap(short, long) > 0.6


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"duration_s": 5}, "needs a rate in qps, or a concurrency"),
        ({"duration_s": 5, "ramp": {"start_qps": 1, "end_qps": 2}}, "needs a steady load"),
        ({"duration_s": 5, "qps": 1, "settle_s": 5}, "less than duration_s"),
        ({"settle_s": 1}, "needs duration_s"),
        ({"duration_s": 5, "qps": 1, "inject": {"at_s": 6, "input_len": 9}}, "in the steady window"),
        ({"sampling": {"n": 2}}, "needs a temperature"),
        ({"sampling": {"n": "2.5", "temperature": 1}}, "whole number"),
        ({"sampling": {"n": 2, "temperature": 1}, "endpoint": "messages"}, "needs endpoint"),
        ({"type": "capacity", "slo": {"itl_ms": 9}, "max_sessions": 8}, 'needs "unit": "sessions"'),
    ],
)
def test_a_load_that_cannot_be_sent_is_refused(write_suite, test, message):
    with pytest.raises(BadInput, match=message):
        read_suite(write_suite({"a": {"kind": "vllm"}}, test))


def test_choices_are_counted_together_and_timed_apart(wire, run_rows, tmp_path):
    async def in_turn(asked):
        for _ in range(asked.body["max_tokens"]):
            asked.send(*(token(index=index) for index in range(asked.body["n"])))
            await asyncio.sleep(0.01)
        usage = {"prompt_tokens": 16, "completion_tokens": 24, "prompt_tokens_details": {"cached_tokens": 15}}
        ends = (token("", index=index, finish_reason="length") for index in range(3))
        asked.send(*ends, {"choices": [], "usage": usage}, b"[DONE]")

    test = {"sampling": {"n": 3, "temperature": 1, "logprobs": 0}}
    honest, single = run_rows({"honest": (server := wire(in_turn)), "single": wire()}, test)
    assert (honest.problems, server.timed[0].body["logprobs"]) == ([], 0)
    assert "fresh_prompts_were_cached" not in [remark.code for remark in honest.remarks]
    assert honest.metrics["total_output_tokens"] == 24
    requests = next(
        each.requests for each in read_records(tmp_path / "out") if each.info.cell.engine == "honest"
    )
    assert len(requests.gaps) == 3 * 7
    assert honest.metrics["mean_tpot_ms"] == pytest.approx(honest.metrics["mean_itl_ms"])
    assert "asks for 3 choices, but 1 replies had 1" in single.problems[0]


@best_of_three
def test_an_injected_prompt_passes_the_cap_and_is_reported_apart(wire, run_rows):
    stalled = asyncio.Event()

    async def stalling(asked):
        if asked.prompt_len == 500:
            await asyncio.sleep(0.2)
            stalled.set()
            return asked.generate()
        asked.send(token())
        await stalled.wait()
        asked.send(*[token()] * 7, *ending(8, 16))

    test = {"concurrency": 2, "timeout_s": 5, "inject": {"at_s": 0.3, "input_len": 500}}
    test |= {"workload": {"num_prompts": 2}, "slo": {"itl_ms": 400, "e2el_ms": 5000}}
    row, missed = run_rows({"stalls": wire(stalling), "quick": wire()}, test)
    assert row.valid and row.metrics["max_itl_ms"] > 400
    assert row.metrics["median_injected_ttft_ms"] > 195 > row.metrics["max_ttft_ms"]
    assert row.metrics["slo_attainment_by_limit"] == {"itl_ms": 0, "e2el_ms": 1}
    assert "when no reply was streaming" in missed.problems[0]


@pytest.mark.slow
def test_the_servers_queue_and_cache_are_sampled_through_a_pass(wire, run_rows, tmp_path):
    page = 'P:num_requests_running{e="0"} 2\nP:num_requests_running{e="1"} 1\nP:num_requests_waiting 5\n'
    page += 'P:num_requests_waiting_by_reason{r="a"} 5\n'
    page += 'P:U_cache_usage_perc{e="0"} 0.2\nP:U_cache_usage_perc 0.6\n'
    loads = {"loads": [{"num_running_reqs": 3, "num_waiting_reqs": 5, "token_usage": 0.4}]}
    pages = {
        "vllm": {"/metrics": page.replace("P", "vllm").replace("U", "kv").encode()},
        "lmdeploy": {"/metrics": page.replace("P", "lmdeploy").replace("U", "gpu").encode()},
        "sglang": {"/v1/loads?include=core": loads},
        "openai": {},
    }
    engines = {kind: {"kind": kind, "url": wire(taking(0.4), pages=pages[kind]).url} for kind in pages}
    *rows, silent = run_rows(engines, {"sample_server_s": 0.03})
    assert [(row.metrics["max_waiting_requests"], row.metrics["peak_kv_cache_usage"]) for row in rows] == [
        (5, 0.4)
    ] * 3
    assert "max_waiting_requests" not in silent.metrics
    for record in read_records(tmp_path / "out"):
        if timeline := record.info.timeline:
            assert len(timeline.time_s) > 1 and set(timeline.running) == {3}
            assert np.diff([0, *timeline.time_s]).min() > 0.025


def test_synthetic_acceptance_is_labelled_and_compared_only_where_that_is_fair(wire, run_rows, tmp_path):
    def showing(length):
        return wire(pages={"/metrics": f"paceline:synthetic_acceptance_length {length}\n".encode()})

    engines = {"fast": showing(3.39), "same": showing(3.39), "wrong": showing(1), "plain": wire()}
    run_rows(engines)
    fast, same, wrong, plain = measurements(read_summary(tmp_path / "out"))
    assert fast.row.server.acceptance_label == "synthetic acceptance 3.39"
    assert [remark.code for remark in fast.row.remarks] == ["synthetic_acceptance"]
    assert why_not_comparable(fast, same) is why_not_comparable(fast, plain) is None
    assert "synthetic acceptance 3.39 against synthetic acceptance 1" in why_not_comparable(fast, wrong).text
    plain.row.model_extra["drafts"] = 7
    assert "real acceptance against synthetic" in why_not_comparable(plain, fast).text


def test_synthetic_acceptance_is_refused_in_a_test_of_quality(wire, tmp_path):
    server = wire(pages={"/metrics": b"paceline:synthetic_acceptance_length 2\n"})
    tests = [
        {"name": "recall", "type": "accuracy", "task": "paceline_recall"},
        {"name": "calls", "type": "tool_calls"},
        {"name": "fidelity", "type": "fidelity"},
    ]
    suite = {
        "model": "random:tiny",
        "engines": {"a": {"kind": "paceline", "url": server.url}},
        "tests": tests,
    }
    (path := tmp_path / "suite.json").write_text(json.dumps(suite))
    rows = run_suite(read_suite(path), tmp_path / "out").rows
    assert [(row.status, row.remarks[0].code) for row in rows] == [("invalid", "output_is_synthetic")] * 3
