"""The real command and its processes, on the scripted loop."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest
from serving import scripted
from serving.client import Server

pytestmark = pytest.mark.slow


def command(*words):
    return [sys.executable, scripted.__file__, *map(str, words)]


@pytest.fixture
def launch(scripted_folder):
    started = []

    def start(*flags):
        words = command("serve", scripted_folder, "--port", 0, "--served-model-name", "tiny", *flags)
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


def test_several_front_ends_feed_one_loop_without_torch(launch, scripted_folder):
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


def test_a_dead_loop_fails_open_requests_and_the_server(launch):
    process, server = launch("--max-model-len", "100k")
    stream = server.client.completions.create(model="tiny", prompt="hi", max_tokens=90_000, stream=True)
    next(stream)
    with pytest.raises(openai.InternalServerError, match="engine has stopped"):
        server.complete([scripted.CRASH])
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert process.wait() == 1


def test_children_end_with_a_killed_parent(launch):
    process, _ = launch("--api-server-count", 2)
    children = psutil.Process(process.pid).children()
    process.kill()
    scripted.wait_until(lambda: have_ended(children))


def test_a_refusal_at_start_is_one_line(scripted_folder, tmp_path):
    for words, cause in [
        ([scripted_folder, "--max-model-len", 1], "too short"),
        ([tmp_path], "tokenizer.json"),
    ]:
        result = subprocess.run(command("serve", *words, "--port", 0), capture_output=True, text=True)
        assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (2, 1, True)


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
    subprocess.run([*words, "--runner", "pooling"], check=True)
    assert json.loads(target.read_text())["response"]["body"]["data"][0]["embedding"] == [8, 4]
    source.write_text("\n{}")
    refused = subprocess.run(words, capture_output=True, text=True)
    assert (refused.returncode, "in.jsonl, line 2" in refused.stderr) == (2, True)
