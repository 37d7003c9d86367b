"""Metrics, problems and notes, from records whose times the tests spell out."""

import gzip
import heapq
import json
import lzma
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from paceline_bench.accuracy.stored import Questions, read_samples, samples_path
from paceline_bench.errors import BadInput
from paceline_bench.results import records
from paceline_bench.results.rows import read_summary
from paceline_bench.results.summary import build_row, summarize
from paceline_bench.results.validity import note_unequal_work
from paceline_bench.suite.secrets import short_paths
from paceline_bench.suite.timed import CapacityTest


def record(sent, first, end, tokens, cell=None, measured=None, **columns):
    count = len(sent)
    same = {
        "input_tokens": 10,
        "wanted_input": 10,
        "cached_tokens": 0,
        "estimated": False,
        "group": 0,
        "error": "",
    }
    given = {"sent": sent, "first": first, "last": end, "end": end, "output_tokens": tokens}
    given |= {"due": sent, "ready": sent, "taken": sent, "wanted_output": tokens, "gap_counts": 0}
    gaps = np.array(columns.pop("gaps", []), float)
    arrays = {key: np.broadcast_to(value, count) for key, value in (same | given | columns).items()}
    named = {"id": "e/t", "case": "t", "engine": "e", "test_name": "t", "type": "serving", "model": "m"}
    info = records.PassInfo(
        cell=records.CellInfo(**named | {"endpoint": "completions"} | (cell or {})),
        client=records.ClientFacts(forced_length=True),
        measured=measured or {},
    )
    return records.Record(info, records.Requests(gaps=gaps, **arrays))


def row_of(*passes):
    return build_row(passes[0].info.cell, list(passes), len(passes), [99])


def test_a_problem_has_a_code_and_details_beside_its_sentence():
    row = row_of(record([0, 0], 1, 2, 4, error=["timeout", ""]))
    (remark,) = row.model_dump()["remarks"]
    assert (remark["code"], remark["details"]) == ("requests_failed", {"cause": "timeout", "requests": 1})
    assert row.problems == [remark["text"]]


def test_a_version_1_record_opens_with_codes_for_its_sentences(tmp_path):
    stored = record([0], [1], [2], [4]).info.model_dump() | {"version": 1}
    stored |= {"problems": ["The reference has not scored this yet."], "notes": ["Anything else."]}
    (path := tmp_path / "old.xz").write_bytes(lzma.compress(json.dumps(stored).encode()))
    info = records.read_record(path).info
    assert [(each.code, each.text) for each in info.problems + info.notes] == [
        ("not_scored", "The reference has not scored this yet."),
        ("unclassified", "Anything else."),
    ]


def test_each_definition():
    cell = {"slo": {"ttft_ms": 250, "tpot_ms": 150}, "price_per_hour": 36}
    row = row_of(
        record(
            *([0, 1, 1.5, 2], [0.1, 1.3, 1.7, 2.1], [0.3, 1.9, 1.7, 4], [3, 4, 1, 0], cell, {"energy_j": 16}),
            error=["", "", "", "timeout"],
            gap_counts=[2, 3, 0, 1],
            gaps=[0.1, 0.1, 0.1, 0.1, 0.4, 1.5],
        )
    )
    expected = {
        "completed": 3,
        "failed": 1,
        "duration": 4,
        "total_input_tokens": 30,
        "total_output_tokens": 8,
        "output_throughput": 2,
        "total_token_throughput": 9.5,
        "request_throughput": 0.75,
        "request_goodput": 0.5,
        "median_ttft_ms": 200,
        "p99_ttft_ms": 298,
        "std_ttft_ms": 100 * (2 / 3) ** 0.5,
        "mean_tpot_ms": 150,
        "mean_itl_ms": 160,
        "max_itl_ms": 400,
        "median_e2el_ms": 300,
        "max_concurrent_requests": 2,
        "max_output_tokens_per_s": 5,
        "joules_per_token": 2,
        "cost_per_million_tokens": 5000,
    }
    assert {key: row.metrics[key] for key in expected} == pytest.approx(expected)
    assert (row.status, row.metrics["errors"]) == ("invalid", {"timeout": 1})


def test_repeats_sum_counts_pool_latencies_and_rates():
    row = row_of(record([0], [0.1], [1], [10]), record([0, 0, 0], [0.2, 0.3, 0.4], [2, 2, 2], [10] * 3))
    assert [row.metrics[key] for key in ("completed", "median_ttft_ms", "output_throughput")] == [
        4,
        250,
        pytest.approx(40 / 3),
    ]
    assert [each["output_throughput"] for each in row.repeats] == [10, 15]


@pytest.mark.parametrize(("qps", "goodput"), [(10, 1 / 3), ("inf", 1)])
@pytest.mark.parametrize("slo", [{"ttft_ms": 200}, {"e2el_ms": 1100}])
def test_goodput_counts_the_wait_of_a_request_that_was_due(qps, goodput, slo):
    """Three requests share one slot. In a closed loop, none exists before the slot is free."""
    due = [0, 0.1, 0.2] if qps == 10 else 0
    cell = {"slo": slo, "swept": {"qps": qps}}
    row = row_of(record([0, 1, 2], [0.1, 1.1, 2.1], [1, 2, 3], 4, cell, due=due))
    assert row.metrics["request_goodput"] == pytest.approx(goodput)


def test_a_latency_test_times_whole_batches():
    batches = record(
        [0, 0, 2, 2], [0.1, 0.1, 2.1, 2.1], [1, 2, 5, 6], 4, {"type": "latency"}, group=[0, 0, 1, 1]
    )
    assert (row_of(batches).metrics["avg_latency"], row_of(batches).metrics["percentiles"]["50"]) == (3, 3)


@pytest.mark.parametrize(
    ("columns", "problem", "note"),
    [
        ({"wanted_output": 64}, "10 tokens against 64", ""),
        ({"wanted_output": 4}, "longer than asked for", ""),
        ({"input_tokens": 19}, "19 tokens against 10 sent", ""),
        ({"input_tokens": 11}, "", "11 tokens against 10 sent"),
        ({"estimated": True, "wanted_output": 11}, "", "estimates"),
        ({"last": 1.101}, "", "in one piece"),
        ({"cached_tokens": 8}, "", "80% of their tokens cached"),
        ({"due": 0.5, "ready": 0.5}, "limited by the client", ""),
        ({"due": 0.5}, "", ""),
        ({"due": 0.95, "ready": 0.95, "taken": 0.95}, "in opening connections", ""),
    ],
)
def test_problems_and_notes(columns, problem, note):
    row = row_of(record([1], [1.1], [2], [10], **columns))
    assert (row.valid, bool(row.notes)) == (not problem, bool(note))
    assert problem in "".join(row.problems)
    assert note in "".join(row.notes)


@pytest.mark.parametrize(
    ("columns", "name", "within", "past"),
    [
        ({}, "input_tokens", 12, 13),
        ({"wanted_input": 100}, "input_tokens", 90, 89),
        ({"wanted_input": 100, "cell": {"endpoint": "chat"}}, "input_tokens", 366, 367),
        ({"estimated": True, "wanted_output": 100}, "output_tokens", 90, 89),
        ({}, "ready", 0.991, 0.989),
        ({"cell": {"swept": {"qps": "inf"}}}, "ready", 0.51, 0.49),
    ],
)
def test_each_tolerance_ends_where_the_manual_says(columns, name, within, past):
    rows = [row_of(record([1], [1.1], [2], [10], **columns | {name: value})) for value in (within, past)]
    assert [row.valid for row in rows] == [True, False]


def test_the_tail_of_lateness_and_the_clients_cpu_have_limits_of_their_own():
    def is_valid(late_s, cpu_share):
        made = record([1] * 5, 1.1, 2, 10, ready=[1, 1, 1, 1 - late_s, 1 - late_s])
        made.info.client.cpu_share = cpu_share
        return row_of(made).valid

    assert [is_valid(0.049, 0.9), is_valid(0.051, 0.9), is_valid(0.049, 0.91)] == [True, False, False]


def test_the_way_to_a_distant_server_is_not_lateness():
    distant = record([1], [1.1], [2], [10], due=0.8, ready=0.8, taken=0.8)
    distant.info.client.connect_s = 0.15
    assert row_of(distant).valid
    assert "200 ms to connect" in row_of(distant).notes[0]


def test_another_precision_is_noted_whatever_its_spelling():
    rows = [row_of(record([0], [1], [2], [4], {"engine": name})) for name in "abc"]
    for row, dtype in zip(rows, ("float16", "FP16", "q8_0"), strict=True):
        row.server.dtype = dtype
    note_unequal_work(rows)
    assert rows[0].notes == ["Another precision: float16, against q8_0 on c."]


def test_a_large_sweep_gets_short_notes_that_miss_no_row():
    one = row_of(record([0], [1], [2], [100]))
    rows = [one.model_copy(update={"engine": f"e{number}"}, deep=True) for number in range(50)]
    for row in rows:
        row.server.dtype = "float16"
    rows[25].server.dtype, rows[25].mean_output_len = "float32", 10
    note_unequal_work(rows)
    assert rows.pop(25).notes == [
        "Another precision: float32, against float16 on e0, e1, e2, e3, e4, e5, and 43 more.",
        "Unequal work: 10 output tokens a request, against 100 on e0, 100 on e1, 100 on e47, 100 on e48, "
        "100 on e49.",
    ]
    assert {row.notes[1] for row in rows} == {"Unequal work: 100 output tokens a request, against 10 on e25."}


def test_a_gap_too_long_for_a_record_is_stored_as_the_longest_and_not_as_zero(tmp_path):
    written = record([0], [1], [5001], [2], gap_counts=[1])
    written.requests.gaps = np.float32([5000])  # as the client gives them
    records.write_record(tmp_path, written)
    assert records.read_record(records.record_path(tmp_path, "e/t", 0)).requests.gaps.tolist() == [
        4294.967295
    ]


def test_a_record_survives_its_file_and_a_damaged_one_is_named(tmp_path):
    written = record([0], [1], [2], [4], gap_counts=[3], gaps=[0.000123, 0.006221, 61.5])
    records.write_record(tmp_path, written)
    read = records.read_record(path := records.record_path(tmp_path, "e/t", 0))
    assert read.info == written.info
    for name, column in vars(written.requests).items():
        assert getattr(read.requests, name).tolist() == column.tolist()
    path.write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(BadInput, match="is damaged"):
        records.read_record(path)


def test_a_newer_format_is_refused_as_such(tmp_path):
    newer = b'{"version": 3, "something": "else"}'
    (tmp_path / "summary.json").write_bytes(newer)
    (tmp_path / "run.json").write_bytes(newer)
    records.write_whole(records.record_path(tmp_path, "e/t", 0), lzma.compress(newer + b"\nnew columns"))
    records.write_whole(samples_path(tmp_path, "e/t"), gzip.compress(newer))
    read_answers = partial(read_samples, cell_id="e/t", kind=Questions)

    def read_pass(folder):
        return records.read_record(records.record_path(folder, "e/t", 0))

    for read in (read_summary, summarize, records.read_records, read_pass, read_answers):
        with pytest.raises(BadInput, match=r"has version 3, and this paceline reads [12]"):
            read(tmp_path)


def test_stored_paths_do_not_name_this_machines_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("CACHES", "/home/ann/caches/")
    monkeypatch.chdir(tmp_path)
    given = [
        sys.executable,
        f"{tmp_path}/a:/home/ann/b",
        "x=/home/ann/caches/c",
        "/home/anna",
        "/x/home/ann",
        3,
    ]
    short = ["python", "./a:~/b", "x=${CACHES}/c", "/home/anna", "/x/home/ann", 3]
    assert short_paths({"words": given}) == {"words": short}


@pytest.mark.parametrize("limit", [0.3, 7, 123])
@pytest.mark.parametrize("ttft_ms", [50, 60_000])
def test_capacity_of_a_simulated_queue(limit, ttft_ms):
    """With the lax SLO no probe lasts long enough to break it, and only the growing queue tells."""

    def probe(qps):
        order = np.arange(max(16, int(qps * 10)))
        first = order / min(qps, limit) + 0.02
        return record(order / qps, first, first + 0.1, 4, {"slo": {"ttft_ms": ttft_ms}})

    test = CapacityTest(name="t", type="capacity", slo={"ttft_ms": ttft_ms})
    assert test.measure(SimpleNamespace(send=lambda count, qps: probe(qps))).info.measured[
        "capacity_qps"
    ] == pytest.approx(limit, rel=0.06)


def test_capacity_in_sessions_of_several_turns_is_that_of_the_full_load():
    """One server takes 25 ms a request, so it holds 5 sessions of 8 turns a second. Each lasts 14 seconds."""
    slo = {"ttft_ms": 2000}

    def send(count, qps):
        sent, first, free = np.zeros((count, 8)), np.zeros((count, 8)), 0
        arrivals = [(session / qps, session, 0) for session in range(count)]
        while arrivals:
            at, session, turn = heapq.heappop(arrivals)
            free = max(free, at) + 0.025
            sent[session, turn], first[session, turn] = at, free
            if turn < 7:
                heapq.heappush(arrivals, (free + 2, session, turn + 1))
        made = record(sent.ravel(), first.ravel(), first.ravel() + 0.001, 4, {"slo": slo})
        made.requests.session, made.requests.turn = np.divmod(np.arange(8 * count), 8)
        return made

    workload = {"dataset": "multi_turn", "turns": 8, "input_len": 8, "output_len": 4}
    test = CapacityTest(name="t", type="capacity", slo=slo, workload=workload)
    assert test.measure(SimpleNamespace(send=send)).info.measured["capacity_qps"] == pytest.approx(
        5, rel=0.15
    )


def test_no_capacity_is_a_problem():
    test = CapacityTest(name="t", type="capacity", slo={"ttft_ms": 1})
    found = test.measure(SimpleNamespace(send=lambda *_: record([0], [1], [2], 4, {"slo": {"ttft_ms": 1}})))
    assert "No rate met the SLO" in row_of(found).problems[0]


@pytest.mark.parametrize(("limit", "start"), [(1, 1), (2, 1), (5, 16), (37, 1), (0, 4)])
def test_capacity_in_sessions_is_a_whole_number(limit, start):
    def keep_busy(count, window):
        found = record(
            [0], [0.01 if count <= limit else 1], [2], 4, {"slo": {"ttft_ms": 50}, "type": "capacity"}
        )
        tried.append(count)
        return found

    tried = []
    keys = {"unit": "sessions", "start_sessions": start, "precision": 0.001}
    test = CapacityTest(name="t", type="capacity", slo={"ttft_ms": 50}, **keys)
    row = row_of(test.measure(SimpleNamespace(keep_busy=keep_busy)))
    assert (row.metrics["capacity_sessions"], row.valid) == (limit, limit > 0)
    assert len(set(tried)) == len(tried) and {type(count) for count in tried} == {int}


def test_a_steady_window_counts_what_happened_within_it():
    """Three replies of five tokens, a second apart: one began before the window, and one ends after it."""
    sent = np.array([0.0, 3, 8])
    cell = {"slo": {"itl_ms": 1500}, "swept": {"qps": "inf"}}
    gaps = [1, 1, 1, 1, 0.5, 0.5, 2, 1, 1, 1, 1, 1]
    found = record(
        sent,
        sent + np.array([1, 0.5, 0.25]),
        sent + np.array([5, 4.5, 4.25]),
        5,
        cell,
        gaps=gaps,
        gap_counts=4,
    )
    found.info.window = records.Window(2.5, 10.5)
    metrics = row_of(found).metrics
    assert (metrics["duration"], metrics["completed"], metrics["total_input_tokens"]) == (8, 2, 20)
    assert metrics["output_throughput"] == (3 + 5 + 3) / 8
    assert (metrics["mean_ttft_ms"], metrics["mean_output_len"]) == (375, 5)
    assert (metrics["slo_attainment"], metrics["request_goodput"]) == (0.5, 1 / 8)
    found.info.window = records.Window(4, 7)
    assert "No request began in the steady window" in row_of(found).problems[0]
