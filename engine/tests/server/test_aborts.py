"""What a client gets when a pause or /abort_requests ends its request, on a scripted engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from http_client import Server
from scripted import ScriptedEngine, abort_after, threaded_server, wait_until

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def server(start_server):
    return start_server(server_dev_mode=True, max_open_sequences=2, reasoning_parser="qwen3")


def test_an_echoed_prompt_that_was_never_scored_has_no_log_probabilities(server):
    body = {"prompt": [8, 9, 10], "echo": True, "logprobs": 1}
    status, reply, _ = abort_after(server, 0, lambda: server.fetch("/v1/completions", body))
    (choice,) = reply["choices"]
    assert (status, choice["finish_reason"], choice["logprobs"]["token_logprobs"]) == (
        200,
        "abort",
        [None] * 3,
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hi", "stop": "<b"}),
        ("/v1/chat/completions", {"messages": HI, "stop": "<b"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 9, "stop_sequences": ["<b"]}),
    ],
)
def test_a_stream_ends_with_the_text_that_it_held_back(server, path, body):
    server.say("a<")
    _, events, _ = abort_after(server, 2, lambda: server.fetch(path, body | {"stream": True}))
    assert '<"' in events


def test_an_embedding_that_was_never_computed_is_a_503(scripted_folder):
    loop = ScriptedEngine(task="embed", vector_size=2)
    with threaded_server(loop, scripted_folder, server_dev_mode=True) as url:
        server = Server(url, loop)
        status, reply, _ = abort_after(server, 0, lambda: server.fetch("/v1/embeddings", {"input": "hi"}))
    assert status == 503 and "aborted" in reply["error"]["message"]


def test_streams_that_ask_the_engine_together_do_not_overfill_the_queue(server):
    server.loop.stall_after, server.loop.step_seconds = 1, 0.1  # so that all ask during one step
    body = {"prompt": "hi", "stream": True}
    with ThreadPoolExecutor(6) as threads:
        replies = [threads.submit(server.fetch, "/v1/completions", body)]
        wait_until(lambda: server.loop.open)
        replies += [threads.submit(server.fetch, "/v1/completions", body) for _ in range(5)]
        wait_until(lambda: sum(each.done() for each in replies) + len(server.loop.open) == 6)
        server.fetch("/abort_requests", b"")
    assert sorted(each.result()[0] for each in replies) == [200, 200, 429, 429, 429, 429]
