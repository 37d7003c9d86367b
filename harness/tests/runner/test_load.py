"""From a suite to its rows, against scripted servers. Times are lower bounds or have wide slack."""

import asyncio
import email
import itertools
import json
import resource
import subprocess
import sys
import wave
from io import BytesIO

import numpy as np
import pytest
from busy_machine import best_of_three
from tokenizers import Tokenizer, models, processors
from wire_server import ending, token

from paceline_bench import load
from paceline_bench.checkpoints.shapes import word_tokenizer
from paceline_bench.client import driver
from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.client.worker import outcome_of
from paceline_bench.report.markdown import report_markdown
from paceline_bench.results.records import read_records


def test_counts_come_from_usage_or_else_are_marked_estimates(wire, run_rows, tmp_path):
    merging = json.loads(word_tokenizer(400).to_str())["model"]
    merges = [*map(tuple, merging["merges"]), ("Ġ", "Ġ")]
    tokenizer = word_tokenizer(400)
    tokenizer.model = models.BPE(merging["vocab"] | {"ĠĠ": 400}, merges)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    Tokenizer.save(tokenizer, str(tmp_path / "tokenizer.json"))

    def spaces(usage):
        async def script(asked):
            asked.send(*[token(" ")] * 24, *ending(usage))

        return wire(script)

    engines = {"counts": spaces(24), "silent": spaces(None)}
    counted, estimated = run_rows(engines, {"workload": {"output_len": 24}}, tokenizer=str(tmp_path))
    assert (counted.metrics["total_output_tokens"], counted.metrics["estimated_counts"]) == (24, 0)
    assert (estimated.metrics["total_output_tokens"], estimated.metrics["estimated_counts"]) == (12, 1)
    assert estimated.valid
    assert "estimates" in estimated.notes[0]


@pytest.mark.slow
def test_prompts_are_fresh_in_every_pass_and_the_same_for_every_engine(wire, run_rows):
    one, other = wire(), wire()
    test = {"qps": [500, "inf"], "client_processes": 2, "warmup": 2, "workload": {"num_prompts": 6}}
    rows = run_rows({"one": one, "other": other}, test, repeats=3)
    prompts = [sorted(asked.body["prompt"] for asked in server.timed) for server in (one, other)]
    assert prompts[0] == prompts[1]
    assert len({tuple(prompt[:4]) for prompt in prompts[0]}) == 2 * 3 * (6 + 2)
    assert {
        (r.metrics["cache_policy"], r.metrics["max_client_processes"], r.metrics["completed"]) for r in rows
    } == {("fresh", 2, 18)}
    run_rows({"one": one}, test)
    assert not any(asked.body["prompt"] in prompts[0] for asked in one.timed[48:])


@pytest.mark.slow
def test_waiting_in_the_client_is_reported_apart(wire, run_rows, tmp_path):
    async def slow(asked):
        await asyncio.sleep(0.4)
        asked.generate()

    test = {"qps": 10, "burstiness": "inf", "concurrency": 1, "workload": {"num_prompts": 5}}
    (row,) = run_rows({"slow": wire(slow)}, test)
    wait, from_due, duration = (
        row.metrics[key] for key in ("max_client_wait_ms", "max_e2el_from_due_ms", "duration")
    )
    assert wait > 1190 and row.metrics["median_e2el_ms"] > 395
    # The last was due at 0.5 s and ended the pass, and latencies from the send cannot overlap.
    assert from_due == pytest.approx(1000 * (duration - 0.5)) and from_due - wait > 395
    assert 5 * row.metrics["mean_e2el_ms"] <= 1000 * (duration - 0.1)
    assert row.metrics["max_concurrent_requests"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 3])
def test_there_is_no_hidden_limit_on_connections(wire, run_rows, processes):
    everyone = asyncio.Barrier(300)

    async def when_all_are_open(asked):
        await everyone.wait()
        asked.generate()

    test = {
        "concurrency": 300,
        "client_processes": processes,
        "timeout_s": 30,
        "workload": {"num_prompts": 300},
    }
    (row,) = run_rows({"gate": wire(when_all_are_open)}, test)
    assert (row.metrics["completed"], row.metrics["max_concurrent_requests"]) == (300, 300)


@pytest.mark.slow
def test_too_few_open_files_is_said_before_measuring(wire, write_suite, tmp_path):
    server = wire()
    suite = write_suite({"a": server}, {"concurrency": 300, "workload": {"num_prompts": 300}})
    ended = subprocess.run(
        [sys.executable, "-m", "paceline_bench", "run", suite, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, server.timed) == (2, [])
    assert "more open files than the limit of 128" in ended.stderr


@best_of_three
def test_failures_are_counted_by_cause_and_earn_no_tokens(wire, run_rows):
    turns = itertools.count()

    async def misbehave(asked):
        match next(turns):
            case 0:
                asked.send({"error": {"message": "no memory"}}, b"[DONE]")
            case 1:
                asked.send(token(), token())
                asked.writer.close()
            case 2:
                await asyncio.sleep(60)
            case 3:
                while True:
                    asked.write(b": ping\n\n")
                    await asyncio.sleep(0.05)
            case 4:
                asked.answer({"error": "slow down"}, 429)
            case 5:
                asked.writer.write(b"not HTTP at all\r\n")

    (row,) = run_rows({"bad": wire(misbehave)}, {"timeout_s": 1, "workload": {"num_prompts": 6}})
    assert row.metrics["errors"] == {
        "error_event": 1,
        "disconnected": 1,
        "timeout": 2,
        "http_429": 1,
        "malformed": 1,
    }
    assert (row.valid, row.metrics["total_output_tokens"], "mean_ttft_ms" in row.metrics) == (False, 0, False)
    assert 0.99 < row.metrics["duration"] < 3
    assert "no memory" in "".join(row.problems)


def test_a_server_that_stops_answering_is_given_up(wire, run_rows):
    test = {"timeout_s": 0.1, "concurrency": 1, "workload": {"num_prompts": 1000}}
    (row,) = run_rows({"stalled": wire(lambda asked: asyncio.sleep(60))}, test)
    assert row.metrics["errors"]["timeout"] <= 5
    assert row.metrics["failed"] == 1000


@best_of_three
def test_a_server_may_close_its_connection_after_each_reply(wire, run_rows):
    async def then_close(asked):
        asked.generate()
        asked.write(b"")
        await asyncio.sleep(0.005)
        asked.writer.close()

    server = wire(then_close)
    (row,) = run_rows({"closing": server}, {"concurrency": 1, "workload": {"num_prompts": 10}})
    assert (row.metrics["completed"], len(server.timed)) == (10, 10)


def test_replies_that_wait_on_disk_read_the_same(wire, monkeypatch):
    monkeypatch.setattr(driver, "HELD_BYTES", 0)
    target = driver.Target("127.0.0.1", int(wire().url.split(":")[-1]), False, 30)
    bodies = [json.dumps({"prompt": "a", "max_tokens": count}) for count in (3, 5, 7)]
    head = "POST / HTTP/1.1\r\nContent-Type: json\r\nContent-Length: {}\r\n\r\n"
    calls = [driver.Call((head.format(len(body)) + body).encode(), 0, keep_text=True) for body in bodies]

    async def send():
        sending = driver.Driver(target, calls, driver.Pacing())
        await sending.run(driver.monotonic(), lambda finished: None)
        assert not any(each.body for each in sending.exchanges)
        with sending.spill:
            return [
                outcome_of(e, sending.body_of(e), OPENAI_ROUTES["chat"].reader, 0) for e in sending.exchanges
            ]

    assert [outcome.reply.text for outcome in asyncio.run(send())] == [" a" * 3, " a" * 5, " a" * 7]


def test_unequal_work_is_flagged(wire, run_rows):
    async def stops_early(asked):
        asked.generate(10, "stop")

    honest, lazy = wire(), wire(stops_early)
    test = {"sampling": {"temperature": 0.7, "top_p": 0.9}, "workload": {"num_prompts": 3, "output_len": 64}}
    good, bad = run_rows({"honest": honest, "lazy": lazy}, test)
    for asked in (*honest.timed, *lazy.timed):
        assert [asked.body[key] for key in ("max_tokens", "ignore_eos", "temperature", "top_p")] == [
            64,
            True,
            0.7,
            0.9,
        ]
    assert (good.valid, bad.valid) == (True, False)
    assert "10 tokens against 64" in bad.problems[0]
    assert "Unequal work: 64 output tokens a request, against 10 on lazy." in good.notes


def test_a_server_that_takes_neither_ids_nor_ignore_eos_gets_neither(wire, run_rows):
    async def strict(asked):
        if "ignore_eos" in asked.body or not isinstance(asked.body["prompt"], str):
            return asked.answer({"detail": "unexpected"}, 422)
        asked.generate()

    (row,) = run_rows({"strict": wire(strict, probes=strict)})
    assert (row.valid, row.metrics["total_input_tokens"]) == (True, 16)
    assert "sent as text" in row.notes[0]


def test_a_conversation_waits_for_each_reply_and_keeps_its_history(wire, run_rows):
    async def slow(asked):
        await asyncio.sleep(0.05)
        asked.generate()

    server = wire(slow)
    workload = {
        "dataset": "multi_turn",
        "num_prompts": 2,
        "turns": 3,
        "input_len": 8,
        "output_len": 4,
        "prefix_len": 5,
    }
    (row,) = run_rows({"a": server}, {"endpoint": "chat", "concurrency": 1, "workload": workload})
    histories = [asked.body["messages"] for asked in server.timed]
    assert [len(history) for history in histories] == [2, 4, 6, 2, 4, 6]
    assert histories[2][:4] == histories[1]
    assert histories[3][0] == histories[0][0] and histories[3][1] != histories[0][1]
    assert np.diff([asked.arrived for asked in server.timed]).min() > 0.04
    assert (row.valid, row.metrics["total_input_tokens"]) == (True, 2 * (13 + 25 + 37))


def test_priorities_schemas_and_images_reach_the_server(wire, run_rows, tmp_path):
    async def json_for_some(asked):
        asked.send(token("{}" if asked.body["priority"] else "{"), *ending(1, reason="length"))

    server = wire(json_for_some)
    workload = {"num_prompts": 12, "priorities": [0, 5], "json_schema": {"type": "object"}, "images": 2}
    (row,) = run_rows({"a": server}, {"endpoint": "chat", "workload": workload | {"image_size": [32, 24]}})
    bodies = [asked.body for asked in server.timed]
    assert all(body["response_format"]["json_schema"]["schema"] == {"type": "object"} for body in bodies)
    assert (
        len({part["image_url"]["url"] for body in bodies for part in body["messages"][0]["content"][:2]})
        == 24
    )
    assert row.metrics["valid_json_share"] == np.mean([body["priority"] == 5 for body in bodies])
    assert (row.valid, set(row.metrics["by_priority"])) == (True, {"0", "5"})
    assert not any(sample.greedy for sample in read_records(tmp_path / "out")[0].info.samples)


@pytest.mark.parametrize("assignment", ["round-robin", "random"])
def test_every_engine_gets_the_same_adapters_or_is_not_timed(wire, run_rows, tmp_path, assignment):
    names = ["wire", "sql", "poems"]
    one, other = (wire(pages={"/v1/models": {"data": [{"id": name} for name in names]}}) for _ in range(2))
    workload = {"num_prompts": 12, "adapters": [None, *names[1:]], "adapter_assignment": assignment}
    test = {"concurrency": 1, "warmup": 1, "workload": workload}
    rows = run_rows({"one": one, "other": other, "without": wire()}, test)
    sent, again = ([asked.body["model"] for asked in server.timed] for server in (one, other))
    assert sent == again and sent[:3] == names and set(sent[3:]) == set(names)
    assert (sent[3:] == names * 4) == (assignment == "round-robin")
    assert [row.valid for row in rows] == [True, True, False]
    assert "does not list the adapter sql" in rows[2].problems[0]
    kept = read_records(tmp_path / "out")[0].info.samples
    assert [sample.greedy for sample in kept] == [name == "wire" for name in sent[3::3]]


def test_a_running_server_that_lists_another_checkpoint_says_so(wire, run_rows):
    roots = {"same": "/elsewhere/random-tiny", "other": "org/larger", "silent": None}
    servers = {
        name: wire(pages={"/v1/models": {"data": [{"id": "wire", "root": root}]}})
        for name, root in roots.items()
    }
    rows = run_rows(servers, {"workload": {"num_prompts": 2}})
    noted = {row.engine: each.details for row in rows for each in row.remarks if each.code == "another_model"}
    assert noted == {"other": {"model": "org/larger"}}


def test_rates_come_from_what_the_server_counted_while_timed(wire, run_rows, tmp_path):
    from prometheus_client import CollectorRegistry, Counter, generate_latest

    registry, steps = CollectorRegistry(), {"prefix_cache_queries": 16, "prefix_cache_hits": 4}
    steps |= {
        f"spec_decode_num_{name}": n
        for name, n in (("drafts", 2), ("draft_tokens", 8), ("accepted_tokens", 5))
    }
    counters = {Counter(f"vllm:{name}", "", ["engine"], registry=registry): n for name, n in steps.items()}

    async def counting(asked):
        for counter, step in counters.items():
            counter.labels(len(server.timed) % 2).inc(step if len(server.timed) > 1 else 1000)
        server.pages["/metrics"] = generate_latest(registry)
        asked.generate()

    server = wire(counting)
    test = {"warmup": 1, "workload": {"num_prompts": 3}}
    counted, silent = run_rows({"counts": server, "silent": wire()}, test, repeats=2, order="grouped")
    keys = ("drafts", "prefix_cache_hit_rate", "acceptance_rate", "mean_accepted_length")
    assert [counted.metrics[key] for key in keys] == [12, 0.25, 0.625, 3.5]
    assert not set(keys) & set(silent.metrics)
    assert "| 0.250 | 0.625 | 3.50 |" in report_markdown(load(tmp_path / "out"))


def test_embeddings_rerank_and_transcription(wire, run_rows):
    async def pool(asked):
        body = asked.body
        if "input" in body:
            asked.answer({"data": [{}], "usage": {"prompt_tokens": len(" ".join(body["input"]).split())}})
        elif "query" in body:
            pairs = " ".join(body["query"] + document for document in body["documents"])
            asked.answer({"results": [{}], "usage": {"total_tokens": len(pairs.split())}})
        elif not body:
            form = email.message_from_bytes(
                f"Content-Type: {asked.headers['content-type']}\r\n\r\n".encode() + asked.raw
            )
            with wave.open(BytesIO(form.get_payload()[0].get_payload(decode=True))) as sound:
                asked.answer({"text": " a" * (sound.getnframes() // sound.getframerate())})
        else:
            asked.answer({}, 404)

    async def only_generates(asked):
        asked.generate() if "prompt" in asked.body else asked.answer({}, 404)

    rows = run_rows(
        {"pools": wire(pool, probes=pool), "cannot": wire(only_generates, probes=only_generates)},
        {"name": "embed", "endpoint": "embeddings", "workload": {"num_prompts": 2, "documents": 3}},
        {"name": "rank", "endpoint": "rerank", "workload": {"documents": 3}},
        {
            "name": "hear",
            "endpoint": "transcriptions",
            "workload": {"dataset": "audio", "num_prompts": 2, "audio_s": 3},
        },
    )
    assert [row.status for row in rows] == ["ok", "skipped"] * 3
    embed, rank, hear = (row.metrics for row in rows[::2])
    assert (embed["total_input_tokens"], rank["total_input_tokens"], hear["total_output_tokens"]) == (
        96,
        96,
        6,
    )
    assert hear["rtfx"] == pytest.approx(6 / hear["duration"])
    assert "median_e2el_ms" in embed and "median_ttft_ms" not in embed


def test_a_trace_keeps_its_times(wire, run_rows, tmp_path):
    (tmp_path / "trace.csv").write_text(
        'Timestamp,Model,Request tokens,Response tokens\n50,a,9,3\n51,a,7,0\n"58,0",a,5,4\n'
    )
    run_rows({"a": wire()}, {"workload": {"dataset": "burstgpt", "path": "trace.csv", "speedup": 20}})
    requests = read_records(tmp_path / "out")[0].requests
    assert requests.due == pytest.approx([0, 0.4], abs=1e-6)
    assert (requests.sent >= requests.due).all()
    assert (requests.input_tokens.tolist(), requests.output_tokens.tolist()) == ([9, 5], [3, 4])


def test_latency_batches_do_not_overlap(wire, run_rows):
    async def slow(asked):
        await asyncio.sleep(0.05)
        asked.generate()

    server = wire(slow)
    (row,) = run_rows({"a": server}, {"type": "latency", "batch_size": 4, "iterations": 3, "warmup": 1})
    assert (len(server.timed), row.metrics["completed"], row.metrics["max_concurrent_requests"]) == (
        16,
        12,
        4,
    )
    assert len(row.metrics["latencies"]) == 3
    assert min(row.metrics["latencies"]) > 0.045


@pytest.mark.parametrize("test", [{}, {"type": "latency", "batch_size": 2, "iterations": 1}])
def test_a_test_of_a_warm_cache_times_no_cold_pass(wire, run_rows, test):
    seen = set()

    async def caching(asked):
        prompt = tuple(asked.body["prompt"])
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 8}
        usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) * (prompt in seen)}
        seen.add(prompt)
        asked.send(*[token()] * 8, {"choices": [{"finish_reason": "length"}], "usage": usage}, b"[DONE]")

    (row,) = run_rows(
        {"a": wire(caching)}, test | {"workload": {"num_prompts": 2, "fresh": False}}, repeats=2
    )
    assert [repeat["total_cached_tokens"] for repeat in row.repeats] == [2 * 16, 2 * 16]


def test_the_tokens_of_the_first_chunk_do_not_shorten_tpot(wire, run_rows, tmp_path):
    async def in_eights(asked):
        asked.send(token(" a" * 8))
        await asyncio.sleep(0.08)
        asked.send(token(" a" * 8), *ending(16))

    (row,) = run_rows({"a": wire(in_eights)}, {"workload": {"output_len": 16}})
    requests = read_records(tmp_path / "out")[0].requests
    assert row.metrics["mean_tpot_ms"] == pytest.approx(1000 * (requests.last - requests.first)[0] / 8)
