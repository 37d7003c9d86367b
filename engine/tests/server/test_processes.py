"""The real command and its processes, on the scripted engine."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import openai
import psutil
import pytest
import scripted
from http_client import Server
from prometheus_client.parser import text_string_to_metric_families

from paceline import LLM, SamplingParams
from paceline.config import ConfigError

pytestmark = pytest.mark.slow

REPLICAS = ("--data-parallel-size", 2, "--device", "cpu")


def command(*words):
    return [sys.executable, scripted.__file__, *map(str, words)]


@pytest.fixture
def launch(scripted_folder):
    started = []

    def start(*flags, model=None):
        words = command("serve", model or scripted_folder, "--port", 0, "--served-model-name", "tiny", *flags)
        if model:
            words[1:2] = ["-m", "paceline"]
        started.append(subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True))
        url = next(found[0] for line in started[-1].stderr if (found := re.search(r"http://\S+", line)))
        return started[-1], Server(url)

    yield start
    for process in started:
        if process.poll() is None:
            process.terminate()
        process.communicate()


def have_ended(children):
    with suppress(psutil.NoSuchProcess):
        return all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)


def test_several_front_ends_feed_one_engine_without_torch(launch, scripted_folder):
    process, server = launch("--api-server-count", 3)

    def ask(length):
        return server.fetch("/v1/completions", {"prompt": "hi", "max_tokens": length})[1]["choices"][0][
            "text"
        ]

    with ThreadPoolExecutor(26) as pool:
        assert list(pool.map(ask, range(1, 27))) == ["abcdefghijklmnopqrstuvwxyz"[:n] for n in range(1, 27)]
    server.chat(max_tokens=1)
    children = psutil.Process(process.pid).children()
    assert len(children) == 4
    if sys.platform == "linux":
        assert not any("libtorch" in Path(f"/proc/{child.pid}/maps").read_text() for child in children)
    port = server.url.rpartition(":")[2]
    second = subprocess.run(command("serve", scripted_folder, "--port", port, "-asc", 2), capture_output=True)
    assert (second.returncode, b"cannot listen" in second.stderr) == (2, True)


def test_four_front_ends_share_the_stored_responses(launch):
    _, server = launch("--api-server-count", 4, "--max-model-len", 1024)
    previous, lengths = None, []
    for _ in range(30):  # each on a new connection, which the kernel gives to any of the four
        body = {"input": "hi", "max_output_tokens": 1, "previous_response_id": previous}
        status, response, _ = server.fetch("/v1/responses", body)
        assert status == 200
        previous = response["id"]
        lengths.append(response["usage"]["input_tokens"])
    assert lengths == [len("_u:hi;a:") + turn * len("a;u:hi;a:") for turn in range(30)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_drains(launch, number, send):
    process, server = launch("--api-server-count", 2)
    children = psutil.Process(process.pid).children()
    stream = server.client.completions.create(model="tiny", prompt="hi", max_tokens=100, stream=True)
    first = next(stream)
    send(process.pid, number)
    assert sum(len(chunk.choices[0].text) for chunk in [first, *stream]) == 100
    assert process.wait() == 0
    assert have_ended(children)
    assert "Traceback" not in process.stderr.read()


def test_requests_that_outlast_the_drain_get_an_error(launch):
    process, server = launch("--max-model-len", "100k", "--shutdown-timeout", 0)
    stream = server.client.completions.create(model="tiny", prompt="hi", max_tokens=90_000, stream=True)
    process.terminate()
    with pytest.raises(openai.APIError, match="shut down"):
        list(stream)
    assert process.wait() == 0
    assert "Traceback" not in process.stderr.read()


def test_a_dead_engine_fails_open_requests_and_the_server(launch):
    process, server = launch("--max-model-len", "100k")
    stream = server.client.completions.create(model="tiny", prompt="hi", max_tokens=90_000, stream=True)
    next(stream)
    with pytest.raises(openai.InternalServerError, match="engine has stopped"):
        server.complete([scripted.CRASH])
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert process.wait() == 1


def test_a_dead_engine_ends_the_server_without_waiting_for_a_stalled_client(launch):
    process, server = launch("--shutdown-timeout", 3600)
    children = psutil.Process(process.pid).children()
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert server.fetch("/v1/completions", {"prompt": [scripted.CRASH]})[0] == 500
        assert process.wait(60) == 1
    assert have_ended(children)
    assert "RuntimeError: the step failed" in process.stderr.read()


def samples(server, name):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def test_replicas_give_the_same_tokens_and_keep_their_prefixes(launch, folder):
    flags = ("--kv-cache-memory-bytes", 2**24, "--dtype", "float32", "-asc", 2)
    process, server = launch(*REPLICAS, *flags, model=folder)
    prompts = [[(7 * at + first) % 256 + 8 for at in range(70)] for first in range(6)]
    fields = {"n": 2, "seed": 3, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    llm = LLM(folder, device="cpu", dtype="float32", kv_cache_memory_bytes=2**24)
    results = llm.generate(prompts, SamplingParams(**fields), use_tqdm=False)

    def ask_all():
        replies = [server.complete(prompt, return_token_ids=True, **fields) for prompt in prompts]
        for reply, result in zip(replies, results, strict=True):
            assert [each.token_ids for each in reply.choices] == [each.token_ids for each in result.outputs]
        return [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]

    assert ask_all() == [0] * 6
    assert sorted(samples(server, "paceline:replica_sequences_total")) in ([6, 6], [4, 8])
    prompts.reverse()  # so that taking turns would miss
    results.reverse()
    server.client = Server(server.url).client  # a new connection may reach the other front end
    assert ask_all() == [64] * 6
    assert samples(server, "vllm:prefix_cache_queries_total") == [2 * 6 * 2 * 70]
    assert samples(server, "paceline:replica_open_sequences") == [0, 0]
    assert server.fetch("/reset_prefix_cache", b"")[0] == 200
    assert ask_all() == [0] * 6
    assert server.fetch("/version")[1]["kv_cache_tokens"] == 2 * llm._engine_core.info.kv_cache_tokens
    process.terminate()
    assert process.wait() == 0
    with pytest.raises(ConfigError, match="data_parallel_size"):
        LLM(folder, data_parallel_size=2)


def test_a_dead_replica_is_routed_around(launch, tmp_path):
    flags = ("-asc", 2, "--max-model-len", "100k", "--profiler-config.torch_profiler_dir", tmp_path)
    process, server = launch(*REPLICAS, *flags)
    children = psutil.Process(process.pid).children()
    assert server.fetch("/stop_profile", b"")[0] == 409
    assert [server.fetch(path, b"")[0] for path in ("/start_profile", "/stop_profile")] == [200, 200]
    assert len(list(tmp_path.iterdir())) == 2
    create, streams = server.client.completions.create, []
    for _ in range(2):
        streams.append(create(model="tiny", prompt="hi", max_tokens=90_000, stream=True))
        next(streams[-1])
    assert samples(server, "paceline:replica_open_sequences") == [1, 1]
    assert samples(server, "vllm:num_requests_running") == [2]

    def fails(stream):
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)

    with ThreadPoolExecutor(2) as pool:
        reading = [pool.submit(fails, stream) for stream in streams]
        try:
            with pytest.raises(openai.InternalServerError, match="engine has stopped"):
                server.complete([scripted.CRASH])
            scripted.wait_until(lambda: any(each.done() for each in reading))
            assert [server.complete(max_tokens=2).choices[0].text for _ in range(4)] == ["ab"] * 4
            assert server.fetch("/health")[:2] == (200, "1 of 2 replicas are running.\n")
            assert sorted(samples(server, "paceline:replica_up")) == [0, 1]
            assert samples(server, "vllm:num_requests_running") == [1]
            # By stop, length, abort and error.
            assert samples(server, "vllm:request_success_total") == [0, 4, 0, 2]
            assert sum(each.done() for each in reading) == 1
        finally:
            server.fetch("/v1/completions", {"prompt": [scripted.CRASH]})
    assert [each.exception() for each in reading] == [None, None]
    assert process.wait() == 1
    assert have_ended(children)


def test_children_end_with_a_killed_parent(launch):
    process, _ = launch("--api-server-count", 2, *REPLICAS)
    children = psutil.Process(process.pid).children()
    process.kill()
    scripted.wait_until(lambda: have_ended(children))


def test_the_log_names_the_chat_format(scripted_folder):
    words = command("serve", scripted_folder, "--port", 0, "--tool-call-parser", "hermes")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        log = "".join(takewhile(lambda line: "Serving" not in line, process.stderr))
        process.terminate()
    assert "Chat format: tool calls: hermes, reasoning: " in log


def test_a_refusal_at_start_is_one_line(scripted_folder, tmp_path):
    for words, cause in [
        ([scripted_folder, "--max-model-len", 1], "too short"),
        ([scripted_folder, "--max-model-len", 1, *REPLICAS], "too short"),
        ([tmp_path], str(tmp_path)),
    ]:
        result = subprocess.run(command("serve", *words, "--port", 0), capture_output=True, text=True)
        starting, refusal = result.stderr.splitlines()
        assert (result.returncode, starting.endswith("is starting"), cause in refusal) == (2, True, True)


def test_run_batch(scripted_folder, tmp_path):
    requests = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 30}),
        ("/v1/completions", {"prompt": "hi", "max_tokens": 2}),
        ("/v1/completions", {"prompt": "hi", "n": 0}),
        ("/v1/nothing", {}),
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"custom_id": str(at), "method": "POST", "url": url, "body": body}
        for at, (url, body) in enumerate(requests)
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    words = command("run-batch", "-i", source, "-o", target, "--model", scripted_folder)
    subprocess.run(words, check=True)
    replies = list(map(json.loads, target.read_text().splitlines()))
    statuses = [
        (reply["custom_id"], reply["response"]["status_code"], bool(reply["error"])) for reply in replies
    ]
    assert statuses == [("0", 200, False), ("1", 200, False), ("2", 400, True), ("3", 404, True)]
    assert replies[1]["response"]["body"]["choices"][0]["text"] == "ab"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": [3, 4, 5]}}))
    subprocess.run([*words, "--runner", "pooling", *map(str, REPLICAS)], check=True)
    assert json.loads(target.read_text())["response"]["body"]["data"][0]["embedding"] == [8, 4]
    source.write_text("\n{}")
    refused = subprocess.run(words, capture_output=True, text=True)
    assert (refused.returncode, "in.jsonl, line 2" in refused.stderr) == (2, True)
